"""The counts, and the other state that a step changes outside its kernels."""

from keras_opt._backend import ops, tensors
from keras_opt._kernels.scalars import dtype_of, select, value_of
from keras_opt._trace.slots import LAST_COUNT, REWIND
from keras_opt._types import Flag, Scalar, Tensor, Variable


class Counters:
    """Holds new values back until the weights and their copies are updated.

    That way an interrupted step never leaves a counter that includes work which was not done.
    """

    def __init__(self) -> None:
        self._new: dict[int, tuple[Variable, Scalar]] = {}

    def get(self, counter: Variable) -> Scalar:
        """The counter's value, including any change that this step has not written yet."""
        return self._new[id(counter)][1] if id(counter) in self._new else value_of(counter)

    def set(self, counter: Variable, value: Scalar) -> None:
        # Every step sets a counter before it changes a weight, so this check guards those too.
        tensors.check_writable(counter)
        self._new[id(counter)] = counter, value

    def advance(self, counter: Variable, flag: Flag, period: int = 1) -> Scalar:
        """Adds 1 to the counter if `flag` is set, and returns the new count.

        An int32 counter repeats its last whole `period` for good, and so never overflows:
        `count % period` goes on as before, and `count // period` stays at its largest value.
        """
        count = before = self.get(counter)
        if not (type(count) is int and count < 2**30) and counter.dtype == "int32":
            period = min(period, 2**31 - 1)
            count = select(count < 2**31 // period * period - 1, count, count - period)
        count = select(flag, count + 1, before)
        self.set(counter, count)
        return count

    def write(self, only_vectors: bool = False) -> None:
        """A vector has an entry for each variable."""
        for counter, value in self._new.values():
            if not only_vectors or counter.ndim:
                tensors.write(counter, value)


def with_room(steps: Tensor) -> Tensor:
    """The variables' step counts, with any that is about to overflow moved back by REWIND."""
    known = tensors.known(steps)
    if (type(known) is list and known and max(known) < LAST_COUNT) or dtype_of(steps) != "int32":
        return steps
    return ops.where(steps < LAST_COUNT, steps, steps - REWIND)
