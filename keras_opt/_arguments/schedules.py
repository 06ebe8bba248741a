"""Arguments other than the learning rate that may be schedules."""

import dataclasses
import re
from typing import Any

import keras

from keras_opt._arguments.declarations import Check
from keras_opt._backend import ops, tensors
from keras_opt._kernels.formats import wide_dtype
from keras_opt._kernels.scalars import dtype_of, is_known
from keras_opt._types import Scalar

# The decays of the weights, of moments and of averages.
_NAMES = re.compile(r"(\w+_)?(weight_decay|beta_\d)|shampoo_beta|momentum|rho|decay")


def is_schedule(value: object) -> bool:
    return isinstance(value, keras.optimizers.schedules.LearningRateSchedule)


def is_a_decay(name: str) -> bool:
    return bool(_NAMES.fullmatch(name)) and not name.startswith("decoupled_")


@dataclasses.dataclass(frozen=True)
class OrSchedule:
    """A check that also accepts a schedule, if the schedule's value at step 0 passes."""

    of_numbers: Check

    def __call__(self, name: str, value: Any) -> object:
        if not is_schedule(value):
            return self.of_numbers(name, value)
        first = float(value(keras.ops.convert_to_tensor(0)))
        self.of_numbers(f"{name}(0)", first)
        return value


def as_scalar(value: Any) -> Scalar:
    """What a schedule has returned, as a number or as a scalar of 32 bits or more."""
    if is_known(value):
        return value
    value = tensors.as_tensor(value)
    value = ops.reshape(value, ()) if len(value.shape) else value
    return ops.cast(value, wide_dtype(dtype_of(value)))


def serialized(value: Any) -> Any:
    return keras.saving.serialize_keras_object(value) if is_schedule(value) else value
