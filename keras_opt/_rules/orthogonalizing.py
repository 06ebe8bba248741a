"""Muon's direction, for `ops.whole`. The first axis of every tensor counts variables."""

from collections.abc import Sequence
from typing import NamedTuple, TypeAlias

from keras_opt._backend import ops, tensors
from keras_opt._kernels.scalars import dtype_of
from keras_opt._rules.folding import Folding
from keras_opt._types import Tensor

Coefficients: TypeAlias = tuple[float, float, float]

POLAR_EXPRESS = (
    (8.156554524902461, -22.48329292557795, 15.878769915207462),
    (4.042929935166739, -2.808917465908714, 0.5000178451051316),
    (3.8916678022926607, -2.772484153217685, 0.5060648178503393),
    (3.285753657755655, -2.3681294933425376, 0.46449024233003106),
    (2.3465413258596377, -1.7097828382687081, 0.42323551169305323),
)
_NEW_SHARE = 0.05  # of a running mean of squares
# If a matrix's shorter side is below this, bfloat16 does not make its products faster.
_SMALLEST_IN_BFLOAT16 = 128
# Rounding errors grow with each step on the Gram matrix, so it is recomputed after this many. With
# a third step in bfloat16, some singular values would grow past 1.4.
_STEPS_ON_ONE_GRAM = {"bfloat16": 2, "float32": 3, "float64": 3}


class Iteration(NamedTuple):
    steps: tuple[Coefficients, ...]
    least_norm: float
    margin: float = 1.0  # a factor on the norm, so that rounding leaves no singular value above 1


def direction(x: Tensor, folding: Folding, iteration: Iteration) -> Tensor:
    return folding.unfolded(_orthogonalized(folding.folded(x), iteration), like=x)


def evened_direction(
    x: Tensor,
    g: Tensor,
    squares: Tensor,
    folding: Folding,
    iteration: Iteration,
    balances: bool,
    is_normuon: bool,
) -> tuple[Tensor, Tensor]:
    """Also returns the new running means of `squares`."""
    y, old = folding.folded(x), ops.reshape(squares, (-1, squares.shape[-1]))
    new: list[Tensor] = []

    def running_mean(values: Tensor, axis: int) -> Tensor:
        start, means = sum(each.shape[1] for each in new), ops.sum(values, axis=axis)
        before = old[:, start : start + means.shape[1]]
        new.append((1 - _NEW_SHARE) * before + _NEW_SHARE / values.shape[axis] * means)
        return new[-1]

    if balances:
        of_gradient = folding.folded(g * g)
        by_input, by_output = (_relative_root(running_mean(of_gradient, axis)) for axis in (2, 1))
        y = y / (by_input[:, :, None] * by_output[:, None])
    y = _orthogonalized(y, iteration)
    if is_normuon:
        by_output = ops.sum(of_result := y * y, axis=1)
        factors = 1 / (ops.sqrt(running_mean(of_result, 1)) + 1e-10)
        before, after = (
            ops.sqrt(ops.sum(each, axis=1, keepdims=True))
            for each in (by_output, by_output * factors * factors)
        )
        y = y * (factors * (before / (after + 1e-10)))[:, None]
    return folding.unfolded(y, like=x), ops.reshape(ops.concatenate(new, 1), tuple(squares.shape))


def _relative_root(means: Tensor) -> Tensor:
    """The fourth root of each, as a share of their mean. The floor bounds it at a tenth."""
    mean = ops.sum(means, axis=1, keepdims=True) / means.shape[1]
    return ops.sqrt(ops.sqrt(means / (mean + 1e-30) + 1e-4))


def _orthogonalized(x: Tensor, iteration: Iteration) -> Tensor:
    dtype, steps, (short, long) = dtype_of(x), iteration.steps, sorted(x.shape[1:])
    if dtype == "float32" and short >= _SMALLEST_IN_BFLOAT16 and tensors.has_fast_bfloat16(x):
        x = ops.cast(x, "bfloat16")
    at_once = _STEPS_ON_ONE_GRAM[dtype_of(x)] if long >= 2 * short else 1
    if dtype_of(x) == "bfloat16" and iteration.margin > 1:
        at_once = 1  # Polar Express grows a rounding error 66 times in its first step
    for done in range(0, max(len(steps), 1), at_once):
        least_norm = None if done else tensors.constant(iteration.least_norm, dtype, x)
        x = _newton_schulz(x, steps[done : done + at_once], least_norm, iteration.margin)
    return ops.cast(x, dtype)


def _newton_schulz(
    x: Tensor, steps: Sequence[Coefficients], least_norm: Tensor | None, margin: float
) -> Tensor:
    """Runs the `steps`, each of which multiplies `x` by a polynomial of its Gram matrix.

    All of them run on the small Gram matrix alone, and their product is applied to `x` once. With a
    `least_norm`, that product also normalizes `x`.
    """
    is_tall, dtype = x.shape[1] > x.shape[2], dtype_of(x)
    gram = ops.product(x, x, is_tall, not is_tall)
    product = one = tensors.identity(gram)
    if least_norm is not None:
        squares = ops.sum(ops.cast(ops.diagonals(gram), dtype_of(least_norm)), axis=1)
        scale = ops.cast(1 / margin / ops.maximum(ops.sqrt(squares), least_norm), dtype)[
            :, None, None
        ]
        has_overflowed = scale == 0
        gram = ops.where(has_overflowed, ops.zeros_like(scale), gram * scale * scale)
    for step, (a, b, c) in enumerate(steps):
        factor = ops.add_product(gram, b, gram, gram, c)  # all of the polynomial but `a`
        product = ops.add_product(product, a, factor, product, 1.0) if step else factor + a * one
        if step < len(steps) - 1:
            gram = ops.add_product(gram, a, factor, gram, 1.0)
            gram = ops.add_product(gram, a, gram, factor, 1.0)
    if least_norm is not None:
        product = product * scale
    return ops.product(x, product, False, True) if is_tall else product @ x
