"""Norms and clipping factors, from the two sums of squares that the measuring pass returns."""

import math
from collections.abc import Sequence
from typing import NamedTuple

from keras_opt._backend import ops
from keras_opt._kernels.scalars import both, entries, select
from keras_opt._kernels.update import SHRINK
from keras_opt._types import Flag, Scalar, Tensor

# Smaller numbers are flushed to zero on some devices, and the gradient would vanish.
_SMALLEST_FACTOR = 2.0**-126


class Squares(NamedTuple):
    """A sum of squares, or one for each variable."""

    plain: Scalar
    shrunk: Scalar  # the same for the gradient times SHRINK, used if `plain` overflows


def total(measurements: Sequence[Tensor | None]) -> Squares:
    sums = [entries(ops.sum(squares, axis=1)) for squares in measurements if squares is not None]
    plain, shrunk = sums[0] if sums else (0.0, 0.0)
    for more_plain, more_shrunk in sums[1:]:
        plain, shrunk = plain + more_plain, shrunk + more_shrunk
    return Squares(plain, shrunk)


def is_finite(squares: Squares) -> Flag:
    """Whether every element of the gradient is finite."""
    return squares.shrunk < math.inf


def norm(squares: Squares) -> Scalar:
    return select(squares.plain < math.inf, squares.plain**0.5, squares.shrunk**0.5 / SHRINK)


def clipped(factor: Scalar, squares: Squares, limit: float) -> Scalar:
    """`factor`, lowered so that the gradient times it has a norm of at most `limit`.

    A factor that is too small for float32 is encoded as a negative number; see `StepInputs`.
    """
    overflows = squares.plain == math.inf
    root = select(overflows, squares.shrunk, squares.plain) ** 0.5
    if isinstance(root, float) and root == 0:
        return factor
    ratio = limit / root
    allowed = select(overflows, ratio * SHRINK, ratio)
    tiny = -select(overflows, ratio, ratio / SHRINK)
    tiny = select(both(factor < 0, factor > tiny), factor, tiny)
    # In this order a NaN norm gives a NaN factor, as in Keras and torch.
    return select(allowed < _SMALLEST_FACTOR, tiny, select(allowed >= factor, factor, allowed))
