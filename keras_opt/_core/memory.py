"""What the dense formulas on keras.ops read and write: one variable, or several small ones."""

import collections
from collections.abc import Iterable, Sequence

from keras_opt._backend import joining, tensors
from keras_opt._core import formats
from keras_opt._core.passes import Member, Pass
from keras_opt._core.scalars import Scalar, is_known
from keras_opt._keras import Tensor, Variable

# Below this size an eager op costs more to call than its values cost to copy.
_SMALL = 1 << 13


class Memory:
    """Whole variables. A Pallas kernel has a subclass for one block of each."""

    def __init__(self, member: Member) -> None:
        self._shape = member.shape

    def read(self, variable: Variable) -> Tensor:
        return tensors.read(variable)

    def write(self, variable: Variable, value: Tensor) -> None:
        tensors.write(variable, value)

    def positions(self, like: Tensor) -> Tensor:
        return formats.positions(self._shape, like)


class Batch(Memory):
    """Each of the first member's variables stands for those of all members, joined end to end."""

    def __init__(self, work: Pass, members: Sequence[Member]) -> None:
        self._gradients = [work.gradients[member.index] for member in members]
        state = ((*m.weights, *m.slots, *work.copies_of(m)) for m in members)
        self._alike = {id(variables[0]): variables for variables in zip(*state, strict=True)}

    def gradient(self) -> Tensor | None:
        return None if self._gradients[0] is None else joining.joined(self._gradients)

    def read(self, variable: Variable) -> Tensor:
        return joining.read(self._alike[id(variable)])

    def write(self, variable: Variable, value: Tensor) -> None:
        joining.write(self._alike[id(variable)], value)


def in_batches(
    work: Pass, turns: Sequence[Scalar], factors: Sequence[Scalar]
) -> Iterable[list[Member]]:
    """The members, with those together that one call of the formula can serve."""
    if work.formula.is_row_wise or not (joining and turns and is_known(turns[0])):
        return ([member] for member in work.members)
    batches: dict[object, list[Member]] = collections.defaultdict(list)
    for member in work.members:
        i, gradient_dtype = member.index, getattr(work.gradients[member.index], "dtype", None)
        joins = (
            0 < member.rows * member.width < _SMALL
            and joining.is_possible(member.variable)
            and not work.formula.goes_by_position(member)
        )
        needs = (
            member.dtype,
            member.master is None,
            member.setting,
            turns[i],
            factors[i],
            gradient_dtype,
        )
        batches[needs if joins else i].append(member)
    return batches.values()
