"""Marks the tables of our layers, so that optimizers can tell them from other variables."""

import dataclasses
import warnings
from collections.abc import Sequence

from keras_opt._backend.common import TABLE_MARK, Rows
from keras_opt._kernels.update import Gradient
from keras_opt._types import Variable


@dataclasses.dataclass
class _Mark:
    is_split: bool
    masks_zero: bool
    has_warned: bool = False


def mark(variable: Variable, is_split: bool, masks_zero: bool) -> None:
    setattr(variable, TABLE_MARK, _Mark(is_split, masks_zero))


def _mark_of(variable: Variable) -> _Mark | None:
    return getattr(variable, TABLE_MARK, None)


def is_table(variable: Variable) -> bool:
    return _mark_of(variable) is not None


def is_split(variable: Variable) -> bool:
    """Whether it has a fast and a slow half."""
    found = _mark_of(variable)
    return found is not None and found.is_split


def warn_of_dense_gradients(variables: Sequence[Variable], gradients: Sequence[Gradient]) -> None:
    for variable, gradient in zip(variables, gradients, strict=True):
        if gradient is None or type(gradient) is Rows:
            continue
        found = _mark_of(variable)
        if found and not found.has_warned:
            found.has_warned = True
            warnings.warn(
                f"The gradient of the table '{variable.path}' is dense, so each step costs the "
                "whole table; the numbers are still right. This happens if the table is tied to "
                "another layer or regularized, if the lookup is inside remat, scan, cond, vmap or "
                "another jit than the step's, or if something changes the gradient first. Under "
                "mixed_float16 that is Keras's loss scaler: use keras_opt.FP16Optimizer instead.",
                stacklevel=2,
            )
