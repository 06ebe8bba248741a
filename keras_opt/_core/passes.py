"""One sweep over memory, described so that either path can run it."""

import dataclasses
import enum
import math
from collections.abc import Callable, Sequence
from typing import Any, Literal, Protocol

from keras_opt._backend import ops
from keras_opt._core.formats import NARROW, wide_dtype
from keras_opt._core.scalars import Flag, Scalar, entries
from keras_opt._keras import Tensor, Variable

# The second row of a measurement is that of the gradient times this. It cannot overflow, so it is
# finite exactly when all elements are.
SHRINK = 2.0**-80


@dataclasses.dataclass(frozen=True)
class Slot:
    """One piece of a rule's state for each variable. Its name is part of the saved format."""

    name: str
    per: Literal["element", "row"] = "element"
    dtype: Literal["wide", "bfloat16", "int8", "int"] = "wide"
    is_signed: bool = True
    initial_value: float = 0.0


@dataclasses.dataclass(frozen=True)
class Setting:
    """What groups and exclusions decide for a variable."""

    rate_scale: float = 1.0
    decay: float = 0.0
    is_split: bool = False


class Member:
    """A variable with the state that its rule keeps for it."""

    def __init__(
        self,
        index: int,
        variable: Variable,
        master: Variable | None = None,
        slots: Sequence[Variable] = (),
        setting: int = 0,
    ) -> None:
        self.index = index  # in the vectors that have an entry per variable
        self.variable = variable
        self.master = master
        self.slots = tuple(slots)  # an 8-bit slot is two variables: codes, then block levels
        self.setting = setting
        self.weights = (variable,) if master is None else (variable, master)
        self.shape: tuple[int, ...] = tuple(variable.shape)
        self.dtype: str = variable.dtype
        self.wide = wide_dtype(self.dtype)
        self.rows = self.shape[0] if self.shape else 1
        self.width = math.prod(self.shape[1:])


@dataclasses.dataclass
class Hyper:
    """What one variable's update depends on, for a formula on keras.ops."""

    t: Scalar
    rate: Scalar
    decay: float
    is_split: bool
    dtype: str
    index: Scalar  # the variable's
    width: int  # of its rows
    bias_correction: Callable[[float], Scalar]  # 1 - beta^t

    def row_mean(self, x: Tensor) -> Tensor:
        """Not `ops.mean`: a Pallas kernel pads its rows with zeros."""
        return ops.sum(x, axis=1, keepdims=True) / self.width


def bias_correction(turns: Tensor, dtype: str, beta: float) -> Tensor:
    # Through expm1, as 1 - 0.999**t would keep only four digits in float32.
    t = ops.cast(ops.maximum(turns, 1), dtype)
    return -ops.expm1(t * (math.log(beta) if beta else -1e4))


class Corrections:
    """Works the bias corrections out for all variables at once."""

    def __init__(self, turns: Tensor) -> None:
        self._turns = turns
        self._done: dict[tuple[float, str], list[Scalar]] = {}

    def of(self, index: int, dtype: str, beta: float) -> Scalar:
        if (beta, dtype) not in self._done:
            self._done[beta, dtype] = entries(bias_correction(self._turns, dtype, beta))
        return self._done[beta, dtype][index]


State = tuple[Tensor, ...]


@dataclasses.dataclass(frozen=True)
class Sweep:
    """What a row-wise rule does to a whole table when `is_due`."""

    is_due: Callable[[Hyper], Flag]
    apply: Callable[[Tensor, State, Hyper], tuple[Tensor, State]]
    # If set, `apply` changes each row's second half, and gets the first as its only state.
    is_on_halves: bool = False


@dataclasses.dataclass(frozen=True)
class Formula:
    """A rule's arithmetic: `update` on keras.ops, and the name and arguments of its C++ twin."""

    kernel: str
    update: Callable[[Tensor, Tensor, State, Hyper], tuple[Tensor, State]]
    arguments: Sequence[float] = ()
    slots: Sequence[Slot] = ()
    is_row_wise: bool = False
    dithers: bool = False  # whether 16-bit weights with no master are rounded stochastically
    before: Sweep | None = None
    after: Sweep | None = None

    def goes_by_position(self, member: Member) -> bool:
        """Rounding noise and 8-bit blocks depend on an element's place in the whole variable."""
        dithers = self.dithers and member.dtype in NARROW and member.master is None
        return dithers or any(slot.dtype in ("bfloat16", "int8") for slot in self.slots)


KEEP = Formula("keep", lambda w, g, state, h: (w, state))


class Action(enum.IntEnum):
    """What a wrapper does to each element. Three numbers steer it in each step."""

    BLEND = 0  # seeds, c, writes back
    SUM = 1  # adds, banks, closes


Controls = tuple[Any, Any, Any]


class Clock(Protocol):
    """The side of a wrapper that decides."""

    def _seed_is_due(self) -> Flag:
        """Whether the copy must take the weights from before the coming update."""

    def _tick(self, updates: Flag, dtype: str) -> Controls:
        """Counts the call if it `updates`, and steers the action. Leaves seeding False."""


@dataclasses.dataclass(frozen=True)
class Stage:
    action: Action
    clock: Clock
    copies: Sequence[tuple[Variable, ...]]  # by the member's index


class MasterUse(enum.IntEnum):
    NONE = 0
    CHECKED = 1  # a variable that differs from its rounded master was written from outside
    TRUSTED = 2  # a stock optimizer has just moved the master


Outline = tuple[list[float], list[Variable]]


@dataclasses.dataclass(frozen=True)
class Pass:
    formula: Formula
    members: Sequence[Member]
    gradients: Sequence[Any]  # by the member's index: a tensor, Rows or None
    turns: Tensor  # each variable's step count after this update, or 0 if it sits out
    is_certain: bool  # no gradient sits out
    dtype: str  # of the scalars
    masters: MasterUse = MasterUse.NONE
    rate: Scalar = 0.0
    factors: Scalar = 1.0  # what gradients are multiplied by: one for each, or one for all
    clip_value: float | None = None
    settings: Sequence[Setting] = (Setting(),)
    stages: Sequence[tuple[Stage, Controls]] = ()
    # If given: every gradient has its turn where this is set, and else the pass changes nothing.
    goes: Flag | None = None
    # For the kernels, if this is the usual pass: a whole chain, with dense gradients for all.
    dense_outline: Outline | None = None

    def copies_of(self, member: Member) -> list[Variable]:
        """What all stages keep for `member`, in their order."""
        return [copy for stage, _ in self.stages for copy in stage.copies[member.index]]
