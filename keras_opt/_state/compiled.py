"""The compiled steps that hold an optimizer's arguments as constants."""

import warnings
import weakref
from collections.abc import Callable

import keras
import numpy as np

from keras_opt._backend import tensors
from keras_opt._types import Scalar

_TOO_OFTEN = 10


class CompiledSteps:
    def __init__(self) -> None:
        self._models: weakref.WeakSet[keras.Model] = weakref.WeakSet()  # Keras compiled theirs
        self._of_user: list[Callable[[], object]] = []
        self._discards = 0
        # For each callable that such a step has read: the argument's name, and what it returned.
        self.constants: dict[Callable[[], Scalar], tuple[str, float]] = {}
        # Whether a user's step updates the variables themselves, and runs none of our Python.
        self.may_run_unseen = False

    def __bool__(self) -> bool:
        return bool(self._models or self._of_user)

    def note(self, model: keras.Model | None, is_stateless: bool) -> None:
        """Called while a step is traced: that of `model`, or else one that the user compiles."""
        if model is None:
            self._of_user = [*(x for x in self._of_user if x()), tensors.current_trace()]
            self.may_run_unseen |= not is_stateless
        else:
            self._models.add(model)

    def discard_if_stale(self) -> None:
        for read, (name, value) in self.constants.items():
            if np.float32(keras.ops.convert_to_numpy(read())) != np.float32(value):
                return self.discard(name)
        return None

    def discard(self, name: str) -> None:
        """Has them compiled again, since the argument `name` changes. Raises if it cannot."""
        if self._of_user and not tensors.discard_traces(self._of_user):
            raise ValueError(
                f"A `tf.function` of yours has compiled `{name}` into its step, and would ignore "
                "the new value. Use a LearningRateSchedule, or `del` that function before you set "
                "the value and make it again afterwards. A `train_step` needs no such decorator."
            )
        self._discards += bool(self)
        if self and self._discards == _TOO_OFTEN:
            warnings.warn(
                f"Each new value of `{name}` compiles the training step again, which is right but "
                "slow. A LearningRateSchedule in its place compiles nothing.",
                stacklevel=5,
            )
        for model in self._models:
            model.make_train_function(force=True)
        self.constants = {}
        self._models, self._of_user, self.may_run_unseen = weakref.WeakSet(), [], False
