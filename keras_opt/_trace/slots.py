"""A rule's state for one variable: how the rule declares it, and how it is stored."""

import dataclasses
from collections.abc import Iterable, Mapping
from typing import Literal, NamedTuple

from keras_opt import _checks
from keras_opt._types import Variable

# An int32 count that a rule reads goes back by REWIND when it reaches LAST_COUNT. It cannot just
# stop, since periods and the rounding noise follow it. REWIND is small beside the count, and a
# multiple of the usual periods. Both numbers are exact in float32.
LAST_COUNT, REWIND = 2**31 - 2**7, 2**6 * 3**2 * 5**5 * 7


@dataclasses.dataclass(frozen=True)
class Slot:
    """Declares one piece of a rule's state. By default it has a value for each element.

    >>> state = {"m": ko.Slot(small="signed"), "rows": ko.Slot(shape=(512, 1))}

    Args:
        small: Lets `state_dtype` store the slot in 16 or 8 bits. Use "signed" for a value like
            Adam's first moment: 8-bit storage may flush tiny values to 0. Use "positive" for one
            like the second moment: tiny values may be rounded up instead. With None the slot is
            always float32, or float64 for a float64 variable.
        start: The slot's value before the variable's first update: a number, or "weights".
        shape: The slot's shape, if it is not the variable's. Such a slot is updated with
            `keras.ops`, outside the kernel. With `()` it is one number for each variable.
        shared: Whether all variables share a single number. Requires `shape=()`.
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
                raise ValueError(
                    "A slot that starts at the weights needs full precision. Leave `small` out."
                )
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


class Storage(NamedTuple):
    """How a rule stores the state of one variable."""

    slots: Mapping[str, Slot]
    state_dtype: str = "float32"  # applies to the slots that are declared `small`
    has_master: bool = False  # applies only to a 16-bit variable
    rounds_stochastically: bool = False  # applies only to a 16-bit variable without a master
    is_row_wise: bool = False
    # The slots that a constraint also applies to, each with its share in the weights.
    constrained: tuple[tuple[str, float], ...] = ()


class StoredSlot(NamedTuple):
    """The variables that hold a slot."""

    name: str
    slot: Slot
    values: Variable
    block_scales: Variable | None = None  # for 8-bit storage: the highest level in each block

    @property
    def variables(self) -> tuple[Variable, ...]:
        return (self.values,) if self.block_scales is None else (self.values, self.block_scales)

    @property
    def is_small(self) -> bool:
        return self.values.dtype in ("bfloat16", "int8")
