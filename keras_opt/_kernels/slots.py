"""A rule's state for one variable: how the rule declares it, and how it is stored."""

import dataclasses
from typing import Literal, NamedTuple

from keras_opt._types import Variable


@dataclasses.dataclass(frozen=True)
class Slot:
    """Declares one piece of state, with a value for each element of the variable.

    Args:
        small: Lets `state_dtype` store it in 16 or 8 bits. "signed" is for a value such as Adam's
            first moment, which 8 bits may flush to 0. "positive" is for one such as the second,
            which they may round up. With None it is always float32, or float64.
        start: Its value before the variable's first update.
    """

    small: Literal["signed", "positive"] | None = None
    start: float = 0.0


@dataclasses.dataclass(frozen=True)
class RowSlot(Slot):
    """Declares state with one value for each row. A count is stored as an integer."""

    is_count: bool = False


class StoredSlot(NamedTuple):
    """The variables that hold a slot."""

    name: str
    slot: Slot
    values: Variable
    tops: Variable | None = None  # in 8 bits: the top level of each block of values

    @property
    def variables(self) -> tuple[Variable, ...]:
        return (self.values,) if self.tops is None else (self.values, self.tops)

    @property
    def is_small(self) -> bool:
        return self.values.dtype in ("bfloat16", "int8")
