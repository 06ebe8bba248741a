"""How a compiled step, which cannot raise, stops a run without losing its weights."""

from collections.abc import Sequence
from typing import Any

import keras

from keras_opt import _keras
from keras_opt._backend import tensors
from keras_opt._core.scalars import Flag, both, negated, select, value_of
from keras_opt._keras import Tensor, Variable

_CLEAR, _ARMED, _TRIPPED = 0, 1, 2


class Latch(keras.Variable):
    """While it is not clear, every step is skipped. It raises as soon as Python sees it tripped.

    JAX's trainer assigns all variables after each epoch. That is where it raises there, and so
    latches come last in `optimizer.variables`. They are never saved.
    """

    def __init__(self, name: str, error: type[Exception], message: str) -> None:
        super().__init__("zeros", shape=(), dtype="int", trainable=False, name=name)
        self.error, self.message = error, message
        self.is_armed = False
        self._reported: Tensor = None

    def assign(self, value: Any) -> Tensor:
        is_tripped = (tensors.known(value) == _TRIPPED) is True
        stored = super().assign(self._at_rest() if is_tripped else value)
        # The trainer assigns the same values again on its way out, and that must succeed.
        if is_tripped and value is not self._reported:
            self._reported = value
            raise self.error(self.message)
        return stored

    def _at_rest(self) -> int:
        return _ARMED if self.is_armed else _CLEAR

    def arm(self, is_armed: bool) -> None:
        """An armed latch trips on any step. Raises if one has tripped it."""
        self.is_armed = is_armed
        self.check()
        self.reset()

    def reset(self) -> None:
        tensors.assign(self, self._at_rest())

    def check(self) -> None:
        """Raises what a compiled step could not."""
        # It holds nothing if JAX's `fit` failed in its first step, and that error must get out.
        if _keras.storage(self) is not None and tensors.fetch(self) == _TRIPPED:
            self.reset()
            raise self.error(self.message)

    def admits(self) -> Flag:
        return value_of(self) == _CLEAR

    def finish_step(self, trips: Flag, written: Sequence[Variable]) -> None:
        """Trips if `trips` is set or this step was not admitted."""
        holds = both(self.admits(), negated(trips))
        if holds is True:
            return
        if holds is False:
            tensors.write(self, self._at_rest())
            raise self.error(self.message)
        if not tensors.fail_if(~holds, self.message, written):
            tensors.write(self, select(holds, tensors.read(self), _TRIPPED))
            if tensors.glance(self) == _TRIPPED:
                self.check()
