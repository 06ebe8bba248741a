"""The two actions that a wrapper can take on its copies of the weights: `Blend` and `Sum`.

In each step a wrapper sets the three fields of its action, and the update pass carries it out.
custom_ops/core/actions.h has the C++ versions.
"""

import dataclasses
from collections.abc import Sequence
from typing import ClassVar, NamedTuple, Self, TypeAlias

from keras_opt._backend import ops
from keras_opt._kernels.scalars import any_of, either, is_known, never, real, select
from keras_opt._types import Flag, Scalar, Tensor


class Access(NamedTuple):
    """Whether an action reads, and whether it writes, one of its copies in this step."""

    reads: Flag
    writes: Flag


@dataclasses.dataclass(frozen=True)
class Blend:
    """Moves one copy toward the weights, as Lookahead and the running averages do."""

    NUMBER: ClassVar[int] = 0  # its value in the core's `Action`

    seed: Flag = False  # first, set the copy to the weights before the rule's update
    weight: Scalar = 0.0  # copy += weight * (w - copy)
    write_back: Flag = False  # last, set the weights to the copy

    @classmethod
    def from_controls(cls, seed: Tensor, weight: Tensor, write_back: Tensor) -> Self:
        return cls(seed != 0, weight, write_back != 0)

    @property
    def controls(self) -> tuple[Scalar, ...]:
        return self.seed, self.weight, self.write_back

    @property
    def accesses(self) -> tuple[Access, ...]:
        blends = self.weight != 0
        return (Access(reads=either(blends, self.write_back), writes=either(self.seed, blends)),)

    def apply(
        self, w: Tensor, old_w: Tensor, copies: Sequence[Tensor], dtype: str
    ) -> tuple[Tensor, tuple[Tensor, ...]]:
        """Returns the new weights and copies. A copy known to be unchanged is returned as is."""
        copy, weight = select(self.seed, old_w, copies[0]), real(self.weight, dtype)
        if not never(weight != 0):
            # A weight of 1 selects `w` exactly, even if the old copy holds NaN or infinity.
            copy = select(weight == 0, copy, select(weight == 1, w, copy + weight * (w - copy)))
        return select(self.write_back, copy, w), (copy,)


@dataclasses.dataclass(frozen=True)
class Sum:
    """Adds the weights up in three copies, `recent`, `banked` and `closed`, for ModelAverage."""

    NUMBER: ClassVar[int] = 1
    write_back: ClassVar[bool] = False

    add: Flag = False  # recent += w
    bank: Flag = False  # banked += recent, then recent = 0
    close: Flag = False  # closed = recent + banked, then both are set to 0

    @classmethod
    def from_controls(cls, add: Tensor, bank: Tensor, close: Tensor) -> Self:
        return cls(add != 0, bank != 0, close != 0)

    @property
    def controls(self) -> tuple[Scalar, ...]:
        return self.add, self.bank, self.close

    @property
    def accesses(self) -> tuple[Access, ...]:
        moves_banked = either(self.bank, self.close)
        moves_recent = either(self.add, moves_banked)
        return (
            Access(reads=moves_recent, writes=moves_recent),
            Access(reads=moves_banked, writes=moves_banked),
            Access(reads=False, writes=self.close),
        )

    def apply(
        self, w: Tensor, old_w: Tensor, copies: Sequence[Tensor], dtype: str
    ) -> tuple[Tensor, tuple[Tensor, ...]]:
        recent, banked, closed = copies
        if not never(self.add):
            recent = select(self.add, recent + w, recent)
        if not never(self.bank):
            banked = select(self.bank, banked + recent, banked)
            recent = select(self.bank, 0.0, recent)
        if not never(self.close):
            closed = select(self.close, recent + banked, closed)
            banked, recent = select(self.close, 0.0, banked), select(self.close, 0.0, recent)
        return w, tuple(ops.zeros_like(w) if is_known(x) else x for x in (recent, banked, closed))


Action: TypeAlias = Blend | Sum


def is_busy(actions: Sequence[Action]) -> Flag:
    """Whether any of `actions` reads or writes a copy in this step."""
    return any_of([flag for action in actions for access in action.accesses for flag in access])
