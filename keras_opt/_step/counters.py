"""The counts, and the other state that a step changes outside its kernels."""

from keras_opt._backend import tensors
from keras_opt._kernels.scalars import select, value_of
from keras_opt._types import Flag, Scalar, Variable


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

    def advance(self, counter: Variable, flag: Flag) -> Scalar:
        """Adds 1 to the counter if `flag` is set, and returns the new count."""
        count = self.get(counter)
        count = select(flag, count + 1, count)
        self.set(counter, count)
        return count

    def write(self) -> None:
        for counter, value in self._new.values():
            tensors.write(counter, value)
