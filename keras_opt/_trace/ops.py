"""The functions that a rule's `update` may call, in addition to Python's operators.

They take and return placeholders, not tensors: each call records an operation in the rule's trace.
"""

import math
import traceback
from collections.abc import Callable, Sequence
from typing import Any

from keras_opt._trace.trace import WholeCall
from keras_opt._trace.values import (
    NO_DECAY,
    Condition,
    Op,
    Operand,
    Source,
    Value,
    as_value,
    computed,
    is_dropped,
)


def sqrt(x: Operand) -> Value:
    """The element-wise square root."""
    return computed(Op.SQRT, x)


def abs(x: Operand) -> Value:
    """The element-wise absolute value. Python's built-in `abs` works too."""
    return computed(Op.ABS, x)


def exp(x: Operand) -> Value:
    """`e` to the power `x`."""
    return computed(Op.EXP, x)


def log(x: Operand) -> Value:
    """The natural logarithm."""
    return computed(Op.LOG, x)


def sign(x: Operand) -> Value:
    """The element-wise sign: -1, 0 or 1. The sign of NaN is NaN."""
    return computed(Op.SIGN, x)


def expm1(x: Operand) -> Value:
    """`exp(x) - 1`, computed without loss of precision for `x` near 0."""
    return computed(Op.EXPM1, x)


def maximum(a: Operand, b: Operand) -> Value:
    """The element-wise maximum. It is NaN where either input is NaN."""
    return computed(Op.MAXIMUM, a, b)


def minimum(a: Operand, b: Operand) -> Value:
    """The element-wise minimum. It is NaN where either input is NaN."""
    return computed(Op.MINIMUM, a, b)


def clip(x: Operand, lowest: Operand, highest: Operand) -> Value:
    """`x`, clipped to the range from `lowest` to `highest`."""
    return minimum(maximum(x, lowest), highest)


def where(condition: Condition | bool, yes: Operand, no: Operand) -> Value:
    """`yes` where the comparison `condition` holds, and `no` elsewhere."""
    if isinstance(condition, bool):
        return as_value(yes if condition else no)
    if not isinstance(condition, Condition):
        raise TypeError("The first argument of `ops.where` must be a comparison, such as `x > 0`.")
    return Value(Op.WHERE, condition, as_value(yes), as_value(no))


def sum(x: Operand, axis: int | Sequence[int] | None = None) -> Value:
    """The sum of `x` over the whole variable, or along `axis`.

    Without `axis` the result is one number. With it, each summed axis is kept with length 1.
    """
    x = as_value(x)
    if axis is None:
        return x if x.is_number else _dropped_like(x, Value(Source.SUM, x))
    shape, axes = x.tensor_shape or (), _axes(x, axis)
    kept = tuple(1 if i in axes else length for i, length in enumerate(shape))
    return _dropped_like(x, Value(Source.AXIS_SUM, x, detail=axes, shape=kept)) if axes else x


def _dropped_like(x: Value, result: Value) -> Value:
    """The sum or mean of a dropped decay term is dropped too."""
    return NO_DECAY * result if is_dropped(x) else result


def _axes(x: Value, axis: int | Sequence[int]) -> tuple[int, ...]:
    shape, axes = x.tensor_shape or (), axis if isinstance(axis, Sequence) else [axis]
    if any(each not in range(-len(shape), len(shape)) for each in axes):
        raise ValueError(f"A value of shape {shape} has no axis {axis}. Test `len(h.shape)` first.")
    return tuple(sorted({int(each) % len(shape) for each in axes}))


def mean(x: Operand, axis: int | Sequence[int] | None = None) -> Value:
    """The mean of `x` over the whole variable, or along `axis`. Shapes are as for `sum`."""
    x = as_value(x)
    # The size is an input and not a constant, so variables of all shapes share one trace.
    if axis is None and x.is_elementwise:
        return _dropped_like(x, sum(x) / Value(Source.SIZE))
    shape = x.tensor_shape or ()
    lengths = shape if axis is None else [shape[i] for i in _axes(x, axis)]
    return _dropped_like(x, sum(x, axis) / math.prod(lengths))


def norm(x: Operand, axis: int | Sequence[int] | None = None) -> Value:
    """The L2 norm of `x` over the whole variable, or along `axis`. Shapes are as for `sum`."""
    return sqrt(sum(as_value(x) ** 2, axis))


def total(x: Operand) -> Value:
    """The sum of `sum(x)` over all variables that this step updates, in all groups.

    The rule must call it for every variable, so keep it outside any `if`. To leave a variable out
    of the total, pass 0 as `x`.
    """
    return Value(Source.TOTAL, sum(x))


def cautious(u: Operand, g: Operand) -> Value:
    """Zeroes the update `u` where its sign differs from the gradient's, and rescales the rest.

    The result is divided by the fraction of elements that were kept. From Liang et al., "Cautious
    Optimizers" (2024), with timm's limit of 1000 on the scale.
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
    """Calls `function` on real tensors, for operations that this module lacks. It is not fused.

    Args:
        function: The function to call. It may use `keras.ops` or the framework's own ops, and must
            not modify its arguments.
        *arguments: Passed to `function`. Placeholders such as `w` and `g` arrive as tensors, and
            other arguments arrive unchanged.
        like: A value with the result's shape; by default the first argument. If it is a list or a
            tuple, `function` and `whole` both return one result for each of its items.
        when: A comparison of single numbers, such as `h.t % 10 == 0`. In a step where it is false,
            the result is `like` itself.
        batched: Whether `function` handles several variables of the same shape in one call. Its
            tensors then have an extra leading batch axis. This saves calls and keeps a GPU busy.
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
        raise TypeError(
            "`ops.whole` cannot take the rule's values in a list. Pass each one by itself."
        )
    if when is False:
        return like
    likes = [as_value(x) for x in likes]
    values = [as_value(x) for x in arguments if isinstance(x, Value)]
    caller = traceback.extract_stack(limit=2)[0]
    call = WholeCall(
        function,
        tuple(WholeCall.TENSOR if isinstance(x, Value) else x for x in arguments),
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
