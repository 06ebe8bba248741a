"""Linear algebra for `ops.whole`, using the framework's matrix products.

The first axis of every tensor is a batch axis over variables. `axis` arguments do not count it.
"""

import math
from collections.abc import Sequence

from keras_opt._backend import ops, tensors
from keras_opt._kernels.scalars import dtype_of
from keras_opt._types import Tensor

# If a matrix's shorter side is below this, bfloat16 does not make its products faster.
_SMALLEST_IN_BFLOAT16 = 128
# Rounding errors grow with each step on the Gram matrix, so it is recomputed after this many. With
# a third step in bfloat16, some singular values would grow past 1.4.
_STEPS_ON_ONE_GRAM = {"bfloat16": 2, "float32": 3, "float64": 3}


def transposed(x: Tensor) -> Tensor:
    return ops.swapaxes(x, -1, -2)


def orthogonalized(
    x: Tensor, rows: int, steps: int, coefficients: tuple[float, float, float], epsilon: float
) -> Tensor:
    """Reshapes `x` to a matrix of `rows` rows, normalizes it, and runs Newton-Schulz steps."""
    shape, dtype = tuple(x.shape), dtype_of(x)
    x = ops.reshape(x, (shape[0], rows, -1))
    short, long = sorted(x.shape[1:])
    if dtype == "float32" and short >= _SMALLEST_IN_BFLOAT16 and tensors.has_fast_bfloat16(x):
        x = ops.cast(x, "bfloat16")
    at_once = _STEPS_ON_ONE_GRAM[dtype_of(x)] if long >= 2 * short else 1
    for done in range(0, max(steps, 1), at_once):
        least_norm = None if done else tensors.constant(epsilon, dtype, x)
        x = _newton_schulz(x, min(at_once, steps - done), least_norm, *coefficients)
    return ops.reshape(ops.cast(x, dtype), shape)


def _newton_schulz(
    x: Tensor, steps: int, least_norm: Tensor | None, a: float, b: float, c: float
) -> Tensor:
    """Runs `steps` iterations, each of which multiplies `x` by a polynomial of its Gram matrix.

    All of them run on the small Gram matrix alone, and their product is applied to `x` once. With a
    `least_norm`, that product also normalizes `x`.
    """
    is_tall, dtype = x.shape[1] > x.shape[2], dtype_of(x)
    gram = ops.product(x, x, is_tall, not is_tall)
    product = one = tensors.identity(gram)
    if least_norm is not None:
        squares = ops.sum(ops.cast(ops.diagonals(gram), dtype_of(least_norm)), axis=1)
        scale = ops.cast(1 / ops.maximum(ops.sqrt(squares), least_norm), dtype)[:, None, None]
        gram = ops.where(
            scale == 0, ops.zeros_like(scale), gram * scale * scale
        )  # if it overflowed
    for step in range(steps):
        factor = ops.add_product(gram, b, gram, gram, c)  # all of the polynomial but `a`
        product = ops.add_product(product, a, factor, product, 1.0) if step else factor + a * one
        if step < steps - 1:
            gram = ops.add_product(gram, a, factor, gram, 1.0)
            gram = ops.add_product(gram, a, gram, factor, 1.0)
    if least_norm is not None:
        product = product * scale
    return ops.product(x, product, False, True) if is_tall else product @ x


def _around(x: Tensor, axis: int) -> Tensor:
    """Reshapes `x` to [batch, the earlier axes, `axis`, the later axes]."""
    batch, *shape = x.shape
    return ops.reshape(x, (batch, math.prod(shape[:axis]), shape[axis], -1))


def gram(x: Tensor, axis: int) -> Tensor:
    """The inner products of the slices of `x` along `axis`."""
    y = _around(x, axis)
    batch, before, length, after = y.shape
    if after == 1:
        y = transposed(ops.reshape(y, (batch, before, length)))
    else:
        y = ops.reshape(ops.swapaxes(y, 1, 2), (batch, length, before * after))
    return y @ transposed(y)


def rotated(x: Tensor, axes: Sequence[int], *bases: Tensor) -> Tensor:
    """Changes the basis of `x` along each of `axes`. The basis vectors are columns of `bases`."""
    shape = tuple(x.shape)
    for axis, basis in zip(axes, bases, strict=True):
        y = _around(x, axis)
        if y.shape[3] == 1:
            y = ops.reshape(y, tuple(y.shape[:3])) @ basis
        else:
            y = transposed(basis)[:, None] @ y
        x = ops.reshape(y, shape)
    return x


def rotated_back(x: Tensor, axes: Sequence[int], *bases: Tensor) -> Tensor:
    return rotated(x, axes, *map(transposed, bases))


def eigenvectors(symmetric: Tensor) -> Tensor:
    return ops.eigh(_well_scaled(symmetric))[1]


def refined(symmetric: Tensor, basis: Tensor) -> tuple[Tensor, Tensor]:
    """Sorts `basis` by its estimated eigenvalues, and runs one step of power iteration.

    Returns the new basis and the sort order.
    """
    images = _well_scaled(symmetric) @ basis
    order = ops.argsort(-ops.sum(basis * images, axis=1))
    return ops.qr(reordered(images, 1, order))[0], order


def reordered(x: Tensor, axis: int, order: Tensor) -> Tensor:
    y = _around(x, axis)
    places = ops.broadcast_to(order[:, None, :, None], tuple(y.shape))
    return ops.reshape(ops.take_along_axis(y, places, 2), tuple(x.shape))


def _well_scaled(x: Tensor) -> Tensor:
    """Scales each matrix to a largest magnitude of 1, and replaces NaN with 0.

    A solver may raise on NaN, and underflows on the squares of tiny gradients.
    """
    x = x / ops.max(abs(x), axis=(1, 2), keepdims=True)
    return ops.where(x == x, x, ops.zeros_like(x))
