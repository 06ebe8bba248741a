"""SOAP's linear algebra for `ops.whole`, using the framework's matrix products.

The first axis of every tensor is a batch axis over variables. `axis` arguments do not count it.
"""

import math
from collections.abc import Sequence

from keras_opt._backend import ops
from keras_opt._types import Tensor


def transposed(x: Tensor) -> Tensor:
    return ops.swapaxes(x, -1, -2)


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
