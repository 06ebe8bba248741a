"""A rule's state for one variable: how the rule declares it, and how it is stored."""

import dataclasses
from collections.abc import Iterable
from typing import Literal, NamedTuple

from keras_opt import _checks
from keras_opt._types import Variable


@dataclasses.dataclass(frozen=True)
class Slot:
    """Declares one piece of a rule's state. By default it has a value for each element.

    >>> state = {"m": ko.Slot(small="signed"), "rows": ko.Slot(shape=(512, 1))}

    Args:
        small: Lets `state_dtype` store it in 16 or 8 bits. "signed" is for a value such as Adam's
            first moment, which 8 bits may flush to 0. "positive" is for one such as the second,
            which they may round up. With None it is always float32, or float64.
        start: Its value before the variable's first update: a number, or "weights".
        shape: A shape of its own, in which `keras.ops` updates it. With `()` it is one number.
        shared: Whether all variables have one such number between them.
    """

    small: Literal["signed", "positive"] | None = None
    start: float | Literal["weights"] = 0.0
    _: dataclasses.KW_ONLY
    shape: tuple[int, ...] | None = None
    shared: bool = False

    def __post_init__(self) -> None:
        _checks.choice("small", self.small, (None, "signed", "positive"))
        if isinstance(self.start, str):
            _checks.choice("start", self.start, ("weights",))
            if self.small:
                raise ValueError("A copy of the weights needs all its digits. Leave `small` out.")
        else:
            object.__setattr__(self, "start", _checks.number("start", self.start, "[-inf, inf]"))
        if self.shape is not None:
            lengths = self.shape if isinstance(self.shape, Iterable) else [self.shape]
            shape = tuple(_checks.integer("shape", length, "[0, inf)") for length in lengths)
            object.__setattr__(self, "shape", shape)
            if self.small or self.start == "weights":
                raise ValueError(
                    "Only a slot of the variable's shape can be `small` or start at the weights. "
                    "Leave `shape` out."
                )
        if _checks.flag("shared", self.shared) and self.shape != ():
            raise ValueError("A shared slot is one number. Write `Slot(shape=(), shared=True)`.")

    @property
    def is_elementwise(self) -> bool:
        return self.shape is None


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
