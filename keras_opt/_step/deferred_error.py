"""How a compiled step stops a run without losing its weights.

A compiled step cannot raise safely: on JAX an error would leave the donated weights deleted. So it
records the error in a variable, and every later step is skipped. Python raises the error when it
next sees that variable.
"""

from collections.abc import Sequence

import keras

from keras_opt import _keras
from keras_opt._backend import storage, tensors
from keras_opt._kernels.scalars import always, both, negated, never, select, value_of
from keras_opt._types import Flag, Tensor, Variable

_CLEAR, _FORBIDDEN, _FAILED = 0, 1, 2


class DeferredError:
    def __init__(self, owner: str, name: str, error_type: type[Exception], message: str) -> None:
        self.error_type, self.message = error_type, message
        self.forbids_steps = False
        self._last_raised_for: Tensor | None = None
        # JAX's trainer assigns all of `optimizer.variables` after each epoch, which is our first
        # chance to raise there. This variable comes last among them, so no other is left unset.
        with keras.name_scope(owner):
            self.status: Variable = _keras.ObservedVariable(name, self._after_assign)

    def move_beside(self, variable: Variable) -> None:
        storage.move_beside(self.status, variable, _CLEAR)

    def error(self) -> Exception:
        return self.error_type(self.message)

    def _after_assign(self, value: Tensor) -> None:
        status = tensors.known(tensors.as_tensor(value))
        if always(status == _FORBIDDEN) and not self.forbids_steps:
            self.reset()  # the status was saved inside `averaged()` and is restored outside it
        if not always(status == _FAILED):
            return
        self.reset()
        # The trainer assigns the same values again on its way out, and that must succeed.
        if value is not self._last_raised_for:
            self._last_raised_for = value
            raise self.error()

    def _resting_status(self) -> int:
        return _FORBIDDEN if self.forbids_steps else _CLEAR

    def reset(self) -> None:
        tensors.assign(self.status, self._resting_status())

    def forbid_steps(self, forbids: bool) -> None:
        """Sets whether taking a step is an error. Raises if a failure is already recorded."""
        self.forbids_steps = forbids
        self.raise_if_failed()
        self.reset()

    def raise_if_failed(self) -> None:
        # The status has no value if JAX's `fit` failed in its first step. Reading it would then
        # raise and hide the original error.
        if _keras.storage(self.status) is not None and tensors.fetch(self.status) == _FAILED:
            self.reset()
            raise self.error()

    def admits_step(self) -> Flag:
        return value_of(self.status) == _CLEAR

    def finish_step(self, fails: Flag, written: Sequence[Variable]) -> None:
        """Raises, as soon as it can, if `fails` is set or this step was not admitted.

        If the backend can raise from inside a graph, it does so only after `written` is stored.
        """
        is_fine = both(self.admits_step(), negated(fails))
        if always(is_fine):
            return
        if never(is_fine):
            tensors.write(self.status, self._resting_status())
            raise self.error()
        if not tensors.fail_if(negated(is_fine), self.message, written):
            tensors.write(self.status, select(is_fine, tensors.read(self.status), _FAILED))
            if tensors.poll(self.status) == _FAILED:
                self.raise_if_failed()
