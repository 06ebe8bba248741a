"""Arguments other than the learning rate that may be schedules."""

import dataclasses
from collections.abc import Callable, Iterable
from typing import Any, TypeAlias

import keras

from keras_opt._backend import ops, tensors
from keras_opt._kernels.formats import wide_dtype
from keras_opt._kernels.scalars import dtype_of, is_known
from keras_opt._types import Scalar, Tensor, Variable

Check: TypeAlias = Callable[[str, Any], object]  # (name, value) -> the value to store


def is_schedule(value: object) -> bool:
    return isinstance(value, keras.optimizers.schedules.LearningRateSchedule)


def first_value(value: Any) -> float:
    return float(value(keras.ops.convert_to_tensor(0))) if is_schedule(value) else value


class Following(keras.optimizers.schedules.LearningRateSchedule):
    """An argument that was given as a variable, so that assigning to it takes effect."""

    def __init__(self, variable: Variable) -> None:
        self.variable = variable

    def __call__(self, step: Tensor | None = None) -> Tensor:
        return keras.ops.stop_gradient(self.variable.value)


@dataclasses.dataclass(frozen=True)
class OrSchedule:
    """A check that also accepts a schedule, if the schedule's value at step 0 passes."""

    of_numbers: Check

    def __call__(self, name: str, value: Any) -> object:
        value = Following(value) if isinstance(value, keras.Variable) else value
        if not is_schedule(value):
            return self.of_numbers(name, value)
        self.of_numbers(f"{name}(0)", first_value(value))
        return value


def as_scalar(value: Any) -> Scalar:
    """What a schedule has returned, as a number or as a scalar of 32 bits or more."""
    if is_known(value):
        return value
    value = tensors.as_tensor(value)
    value = ops.reshape(value, ()) if len(value.shape) else value
    return ops.cast(value, wide_dtype(dtype_of(value)))


def serialized(value: Any) -> Any:
    if isinstance(value, Following):
        return first_value(value)
    return keras.saving.serialize_keras_object(value) if is_schedule(value) else value


class Schedules:
    """The distinct schedules among some values. A trace refers to each by its index."""

    def __init__(self, values: Iterable[object]) -> None:
        self._all: list[Any] = list({id(x): x for x in values if is_schedule(x)}.values())
        self.indices = {id(schedule): i for i, schedule in enumerate(self._all)}
        self.following = [each for each in self._all if isinstance(each, Following)]

    def at(self, count: Callable[[], Tensor]) -> list[Scalar]:
        return [tensors.known(as_scalar(schedule(count()))) for schedule in self._all]
