"""The functions that a rule's `update` may call, beside Python's operators."""

import math
import traceback
from collections.abc import Callable, Sequence
from typing import Any

from keras_opt._kernels.trace import Call
from keras_opt._kernels.values import (
    NO_DECAY,
    Condition,
    Op,
    Operand,
    Source,
    Value,
    as_value,
    computed,
)


def sqrt(x: Operand) -> Value:
    """The square root."""
    return computed(Op.SQRT, x)


def abs(x: Operand) -> Value:
    """The magnitude. Python's own `abs` does the same."""
    return computed(Op.ABS, x)


def exp(x: Operand) -> Value:
    """`e` to the power `x`."""
    return computed(Op.EXP, x)


def log(x: Operand) -> Value:
    """The natural logarithm."""
    return computed(Op.LOG, x)


def sign(x: Operand) -> Value:
    """-1, 0 or 1. A NaN stays one."""
    return computed(Op.SIGN, x)


def expm1(x: Operand) -> Value:
    """`exp(x) - 1`, which keeps its digits where `x` is near 0."""
    return computed(Op.EXPM1, x)


def maximum(a: Operand, b: Operand) -> Value:
    """The larger one, or NaN if either is."""
    return computed(Op.MAXIMUM, a, b)


def minimum(a: Operand, b: Operand) -> Value:
    """The smaller one, or NaN if either is."""
    return computed(Op.MINIMUM, a, b)


def clip(x: Operand, lowest: Operand, highest: Operand) -> Value:
    """`x`, brought within the two limits."""
    return minimum(maximum(x, lowest), highest)


def where(condition: Condition | bool, yes: Operand, no: Operand) -> Value:
    """`yes` where the comparison `condition` holds, and `no` elsewhere."""
    if isinstance(condition, bool):
        return as_value(yes if condition else no)
    if not isinstance(condition, Condition):
        raise TypeError("The first argument of `ops.where` must be a comparison, such as `x > 0`.")
    return Value(Op.WHERE, condition, as_value(yes), as_value(no))


def sum(x: Operand, axis: int | Sequence[int] | None = None) -> Value:
    """The sum over the whole variable, as one number. Along `axis`, that axis keeps length 1."""
    x = as_value(x)
    if axis is None or x is NO_DECAY:
        return x if x.is_number else Value(Source.SUM, x)
    shape, axes = x.tensor_shape or (), _axes(x, axis)
    kept = tuple(1 if i in axes else length for i, length in enumerate(shape))
    return Value(Source.AXIS_SUM, x, detail=axes, shape=kept) if axes else x


def _axes(x: Value, axis: int | Sequence[int]) -> tuple[int, ...]:
    shape, axes = x.tensor_shape or (), axis if isinstance(axis, Sequence) else [axis]
    if any(each not in range(-len(shape), len(shape)) for each in axes):
        raise ValueError(f"A value of shape {shape} has no axis {axis}. Test `len(h.shape)` first.")
    return tuple(sorted({int(each) % len(shape) for each in axes}))


def mean(x: Operand, axis: int | Sequence[int] | None = None) -> Value:
    """The mean, with the shape that `sum` gives."""
    x = as_value(x)
    if x is NO_DECAY:
        return x
    if axis is None and x.is_elementwise:  # no constant, so that all shapes share the trace
        return sum(x) / Value(Source.SIZE)
    shape = x.tensor_shape or ()
    return sum(x, axis) / math.prod(shape if axis is None else [shape[i] for i in _axes(x, axis)])


def norm(x: Operand, axis: int | Sequence[int] | None = None) -> Value:
    """The root of the sum of squares, with the shape that `sum` gives."""
    return sqrt(sum(as_value(x) ** 2, axis))


def total(x: Operand) -> Value:
    """The sum of `sum(x)` over all variables that this step updates, in all groups.

    Call it for every variable, outside any `if`. An `x` of 0 leaves one out.
    """
    return Value(Source.TOTAL, sum(x))


def cautious(u: Operand, g: Operand) -> Value:
    """The direction `u` where its sign is that of `g`, and else 0, scaled up to make up for it.

    From Liang et al., "Cautious Optimizers" (2024), with timm's limit of 1000 on the scale.
    """
    agrees = as_value(as_value(u) * g > 0)
    return agrees * u * (1 / maximum(mean(agrees), 1e-3))


def whole(
    function: Callable[..., Any],
    *arguments: Any,
    like: Value | Sequence[Value] | None = None,
    when: Condition | bool = True,
    batched: bool = False,
) -> Any:
    """Calls `function` on real tensors, for what the other functions cannot say. It is not fused.

    Args:
        function: It may use `keras.ops` or the framework, and must not change its arguments.
        *arguments: A rule's values arrive as tensors, and anything else as it is.
        like: A value with the result's shape; by default the first argument. If it is a list or a
            tuple, `function` returns as many results, and so does this.
        when: A comparison of single numbers. Where it does not hold, the result is `like` itself.
        batched: Whether each tensor has one more first axis, which runs over some variables of one
            shape. That spares calls, and keeps a GPU busy.
    """
    like = arguments[0] if like is None and arguments else like
    likes: list[Any] = list(like) if isinstance(like, Sequence) else [like]
    if not (callable(function) and likes and all(isinstance(x, Value) for x in likes)):
        raise TypeError(
            "Write `ops.whole(function, x, ...)`, where `x` or `like` is one of the rule's values."
        )
    if not (isinstance(when, bool) or (isinstance(when, Condition) and when.is_number)):
        raise TypeError("`when` must compare single numbers, as in `when=h.t % 10 == 0`.")
    if any(isinstance(y, Value) for x in arguments if isinstance(x, list | tuple) for y in x):
        raise TypeError("`ops.whole` takes no list of the rule's values. Pass each one by itself.")
    if when is False:
        return like
    likes = [as_value(x) for x in likes]
    values = [as_value(x) for x in arguments if isinstance(x, Value)]
    caller = traceback.extract_stack(limit=2)[0]
    call = Call(
        function,
        tuple(Call.TENSOR if isinstance(x, Value) else x for x in arguments),
        len(likes),
        isinstance(like, Sequence),
        batched,
        f'"{caller.filename}", line {caller.lineno}',
    )
    conditions = [when] if isinstance(when, Condition) else []
    node = Value(Source.CALL, *values, *likes, *conditions, detail=call, shape=())
    results = [
        Value(Source.RESULT, node, detail=k, shape=x.tensor_shape, is_elementwise=x.is_elementwise)
        for k, x in enumerate(likes)
    ]
    return results if isinstance(like, Sequence) else results[0]
