"""Decodes and encodes a rule's state for one variable as NumPy arrays, however it is stored."""

from collections.abc import Iterable, Mapping
from typing import Any

import keras
import numpy as np

from keras_opt import _checks
from keras_opt._backend import tensors
from keras_opt._kernels import formats
from keras_opt._kernels.parameter import Parameter
from keras_opt._state.state import State
from keras_opt._trace.slots import StoredSlot
from keras_opt._types import Tensor

STEPS = "steps"


def _is_in_a_vector(stored: StoredSlot) -> bool:
    """Whether the slot is one scalar per variable, stored as an element of a shared vector."""
    return stored.slot.shape == () and not stored.slot.shared


def _starts_at_first_update(state: State, stored: StoredSlot) -> bool:
    """Whether the slot is stored as zeros, not as its start value, until the first update."""
    return stored.slot.start != state.entries[stored.values.name].initial_value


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


def entries_for(
    state: State, given: Iterable[tuple[Parameter, Mapping[str, object]]]
) -> dict[str, Any]:
    """The stored form of slots that are `given` as `read` returns them, by the entries' names."""
    vectors = (name for name, entry in state.entries.items() if entry.is_per_parameter)
    entries = {name: tensors.fetch(state[name]) for name in vectors}
    for parameter, values in given:
        steps, arrays = _checked(state, parameter, values, entries[STEPS][parameter.index])
        entries[STEPS][parameter.index] = steps
        for name, array in arrays.items():
            stored = parameter.all_slots[name]
            if _is_in_a_vector(stored):
                entries[stored.values.name][parameter.index] = array.item()
            else:
                own = (variable.name for variable in stored.variables)
                entries.update(zip(own, _stored(parameter, stored, array, steps), strict=True))
    return entries


def _checked(
    state: State, parameter: Parameter, given: Mapping[str, object], before: int
) -> tuple[int, dict[str, np.ndarray]]:
    """The count of steps, and the slots to assign. Raises if `given` does not fit."""
    slots, path = parameter.all_slots, parameter.variable.path
    if not isinstance(given, Mapping):
        raise ValueError(f"`state` must be a dict, as from `state_of`. Received: {type(given)}.")
    for name in given:
        _checks.known("slot", name, [*slots, STEPS])
    steps = _checks.integer(STEPS, np.asarray(given.get(STEPS, before)).item(), "[0, inf)")
    arrays = {name: as_array(given[name]) for name in slots if name in given}
    for name, array in arrays.items():
        if array.shape != _shape(slots[name]) or array.dtype.kind not in "biufV":
            raise ValueError(
                f"The slot '{name}' of '{path}' holds numbers in the shape {_shape(slots[name])}. "
                f"Received: {array.dtype} values in the shape {array.shape}."
            )
    for name in (name for name, x in slots.items() if _starts_at_first_update(state, x)):
        if steps and not before:
            arrays.setdefault(name, _start(parameter, slots[name]))
        elif (
            not steps and name in arrays and np.any(arrays[name] != _start(parameter, slots[name]))
        ):
            raise ValueError(
                f"'{path}' has a step count of 0, so its first update would reset '{name}' to its "
                f"start value. Also pass '{STEPS}', with a count above 0."
            )
    return steps, arrays


def _stored(parameter: Parameter, stored: StoredSlot, array: np.ndarray, t: int) -> list[Any]:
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
