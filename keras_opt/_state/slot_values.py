"""Reads and writes a rule's state for one variable as NumPy arrays, however it is stored."""

from collections.abc import Mapping
from typing import Any

import keras
import numpy as np

from keras_opt import _checks
from keras_opt._backend import tensors
from keras_opt._kernels import formats
from keras_opt._kernels.parameter import Parameter
from keras_opt._state.state import State
from keras_opt._step.interrupts import uninterrupted
from keras_opt._trace.slots import StoredSlot
from keras_opt._types import Tensor, Variable

STEPS = "steps"


def _is_in_a_vector(stored: StoredSlot) -> bool:
    """Whether the slot is one scalar per variable, stored as an element of a shared vector."""
    return stored.slot.shape == () and not stored.slot.shared


def _starts_at_first_update(state: State, stored: StoredSlot) -> bool:
    """Whether the slot is stored as zeros, not as its start value, until the first update."""
    entry = next(each for each in state.entries.values() if each.variable is stored.values)
    return stored.slot.start != entry.initial_value


def _shape(stored: StoredSlot) -> tuple[int, ...]:
    return () if _is_in_a_vector(stored) else tuple(stored.values.shape)


def _start(parameter: Parameter, stored: StoredSlot) -> np.ndarray:
    if stored.slot.start == "weights":
        return keras.ops.convert_to_numpy(parameter.current()).astype("float32")
    return np.full(_shape(stored), stored.slot.start, "float32")


def read(state: State, parameter: Parameter) -> dict[str, Any]:
    steps = tensors.fetch(state[STEPS])[parameter.index]
    found: dict[str, Any] = {}
    for name, stored in parameter.all_slots.items():
        is_count = stored.values.dtype in ("int32", "int64")
        dtype = stored.values.dtype if is_count else "float32"
        if steps or not _starts_at_first_update(state, stored):
            value = keras.ops.convert_to_numpy(formats.read_slot(stored, dtype))
            found[name] = np.array(value[parameter.index]) if _is_in_a_vector(stored) else value
        else:
            found[name] = _start(parameter, stored)
    return {**found, STEPS: steps}


def write(state: State, parameter: Parameter, given: Mapping[str, Any]) -> None:
    writes = _new_values(state, parameter, given)
    with uninterrupted():
        for variable, value in writes:
            tensors.assign(variable, value)


def _new_values(
    state: State, parameter: Parameter, given: Mapping[str, Any]
) -> list[tuple[Variable, Any]]:
    """The (variable, value) pairs that `write` assigns. Raises if `given` does not fit."""
    slots, path = parameter.all_slots, parameter.variable.path
    if not isinstance(given, Mapping):
        raise ValueError(f"`state` must be a dict, as from `state_of`. Received: {type(given)}.")
    for name in given:
        _checks.known("slot", name, [*slots, STEPS])
    counts = tensors.fetch(state[STEPS])
    before = counts[parameter.index]
    steps = _checks.integer(STEPS, np.asarray(given.get(STEPS, before)).item(), "[0, inf)")
    counts[parameter.index] = steps
    late = [name for name, stored in slots.items() if _starts_at_first_update(state, stored)]
    for name in () if steps else filter(given.__contains__, late):
        if np.any(as_array(given[name]) != _start(parameter, slots[name])):
            raise ValueError(
                f"'{path}' has a step count of 0, so its first update would reset '{name}' to its "
                f"start value. Also pass '{STEPS}', with a count above 0."
            )
    if steps and not before and late:
        given = {**read(state, parameter), **given}
    writes: list[tuple[Variable, Any]] = [(state[STEPS], counts)]
    for name in (name for name in slots if name in given):
        stored, array = slots[name], as_array(given[name])
        if array.shape != _shape(stored) or array.dtype.kind not in "biufV":
            raise ValueError(
                f"The slot '{name}' of '{path}' holds numbers in the shape {_shape(stored)}. "
                f"Received: {array.dtype} values in the shape {array.shape}."
            )
        writes += zip(stored.variables, _stored(parameter, stored, array, steps), strict=True)
    return writes


def _stored(parameter: Parameter, stored: StoredSlot, array: np.ndarray, t: int) -> list[Any]:
    if _is_in_a_vector(stored):
        numbers = tensors.fetch(stored.values)
        numbers[parameter.index] = array.item()
        return [numbers]
    if not stored.is_small:
        return [array.astype(stored.values.dtype)]
    value: Tensor = tensors.as_tensor(array.astype(parameter.wide_dtype))
    k = next(k for k, each in enumerate(parameter.slots) if each is stored)
    noise = formats.moment_noise(parameter.index, t, k, formats.positions(parameter.shape, value))
    return list(formats.encode_small_slot(stored, value, noise))


def as_array(value: Any) -> np.ndarray:
    if hasattr(value, "detach"):  # a torch tensor, on whatever backend we run
        value = value.detach().cpu()
        value = (value.float() if value.element_size() < 4 else value).numpy()
    return np.asarray(value)
