"""A row-wise rule's arithmetic. It is not traced: it runs on keras.ops, and has a twin in C++."""

import dataclasses
from collections.abc import Callable, Mapping
from typing import ClassVar, NamedTuple, TypeAlias

from keras_opt._kernels.slots import Slot
from keras_opt._kernels.step_values import StepValues
from keras_opt._types import Flag, Tensor

# The slots of some rows, in the order of their declaration. Each is a (rows, width) matrix.
RowState: TypeAlias = tuple[Tensor, ...]


class HandwrittenKernel(NamedTuple):
    """A rule that is written out in row_rules.h, by its name there and its arguments in order."""

    name: str
    arguments: tuple[float, ...] = ()


@dataclasses.dataclass(frozen=True)
class Sweep:
    """What a row-wise rule does to a whole table when `is_due`."""

    is_due: Callable[[StepValues], Flag]
    apply: Callable[[Tensor, RowState, StepValues], tuple[Tensor, RowState]]
    # If set, `apply` changes each row's second half, and gets the first as its only state.
    is_on_halves: bool = False


@dataclasses.dataclass(frozen=True)
class RowFormula:
    """Two of these are equal if they name the same kernel with the same arguments."""

    is_row_wise: ClassVar[bool] = True

    kernel: HandwrittenKernel
    update: Callable[[Tensor, Tensor, RowState, StepValues], tuple[Tensor, RowState]] = (
        dataclasses.field(compare=False)
    )
    slots: Mapping[str, Slot] = dataclasses.field(compare=False)
    before: Sweep | None = dataclasses.field(default=None, compare=False)
    after: Sweep | None = dataclasses.field(default=None, compare=False)
    # The steps between its rare events, so that the check on first use can reach them.
    periods: tuple[int, ...] = ()

    @property
    def structure(self) -> object:
        """What two formulas share if they differ only in their numbers."""
        return self.kernel.name
