"""Norms and clipping factors, from the two sums of squares that measuring gives."""

import math
from collections.abc import Sequence

from keras_opt._backend import ops
from keras_opt._core.passes import SHRINK
from keras_opt._core.scalars import Flag, Scalar, entries, select
from keras_opt._keras import Tensor

Squares = tuple[Scalar, Scalar]  # the sum of squares, and that of the shrunk gradient

# Smaller numbers are flushed to zero on some devices, and the gradient would vanish.
_SMALLEST_FACTOR = 2.0**-126


def total(measurements: Sequence[Tensor | None]) -> Squares:
    sums = [entries(ops.sum(squares, axis=1)) for squares in measurements if squares is not None]
    plain, shrunk = sums[0] if sums else (0.0, 0.0)
    for more_plain, more_shrunk in sums[1:]:
        plain, shrunk = plain + more_plain, shrunk + more_shrunk
    return plain, shrunk


def is_finite(squares: Squares) -> Flag:
    return squares[1] < math.inf


def norm(squares: Squares) -> Scalar:
    plain, shrunk = squares
    return select(plain < math.inf, plain**0.5, shrunk**0.5 / SHRINK)


def clipped(factor: Scalar, squares: Squares, limit: float) -> Scalar:
    """`factor`, lowered so that the gradient times it has a norm of at most `limit`."""
    plain, shrunk = squares
    overflows = plain == math.inf
    root = select(overflows, shrunk, plain) ** 0.5
    if isinstance(root, float) and root == 0:
        return factor
    allowed = limit / root
    allowed = select(overflows, allowed * SHRINK, allowed)
    allowed = select(allowed < _SMALLEST_FACTOR, _SMALLEST_FACTOR, allowed)
    # In this order a NaN norm gives a NaN factor, as in Keras and torch.
    return select(allowed >= factor, factor, allowed)
