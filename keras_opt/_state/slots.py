"""Makes the variables that hold a rule's slots."""

import math
from collections.abc import Mapping, Sequence

from keras_opt._kernels import formats
from keras_opt._kernels.sharded.state import Sharding
from keras_opt._state.copies import Copy
from keras_opt._state.state import State
from keras_opt._trace.slots import RowSlot, Slot, StoredSlot
from keras_opt._types import Variable

# A file's entries are named <slot>_<i>, and the format reserves these names.
_TAKEN = ("master", "ema", "sum", "touches", "peak", "steps", "iterations", "learning_rate")
_TAKEN_PREFIXES = ("parked", "owner", "accumulated_calls", "gradient_norm")
_SCALES, _EACH, _SHARED = "_tops", "_each", "_shared"


def checked_slots(slots: object) -> Mapping[str, Slot]:
    if not (isinstance(slots, Mapping) and all(isinstance(x, Slot) for x in slots.values())):
        raise TypeError(
            f"`slots` must return a dict such as {{'m': keras_opt.Slot()}}. Received: {slots!r}."
        )
    for name in slots:
        if not (isinstance(name, str) and name.isascii() and name.isidentifier()) or name[0] == "_":
            raise ValueError(
                "A slot's name must start with a letter, and contain only letters, digits or "
                f"underscores. Received: {name!r}."
            )
        if (
            name in _TAKEN
            or f"{name}_".startswith(tuple(f"{prefix}_" for prefix in _TAKEN_PREFIXES))
            or name.endswith((_SCALES, _EACH, _SHARED))
        ):
            raise ValueError(
                f"Saved files use the name '{name}' for other state. Give the slot another name."
            )
    return slots


def add_slot(
    state: State,
    variables: Sequence[Variable],
    i: int,
    name: str,
    slot: Slot,
    state_dtype: str,
    sharding: Sharding | None,
) -> StoredSlot:
    """Creates a slot of a dense rule for the `i`th of its `variables`.

    It is filled with zeros. The trace substitutes the slot's start value in the first update.
    """
    if slot.shape == ():
        return _number_slot(state, variables, name, slot)
    if slot.start == "weights":
        state.copies[name] = Copy("moments", pulls_weights=True)
    owner, category = variables[i], "moments"
    dtype = formats.wide_dtype(owner.dtype)
    if slot.small and state_dtype != "float32":
        dtype = state_dtype
    if sharding and slot.shape:
        sharding = Sharding.of(sharding.devices, math.prod(slot.shape))
    values = state.add_for(owner, name, i, category, dtype, shape=slot.shape, sharding=sharding)
    if dtype != "int8":
        return StoredSlot(name, slot, values)
    blocks = (-(-math.prod(owner.shape) // formats.INT8_BLOCK),)
    sharding = (
        sharding._replace(chunk_size=sharding.chunk_size // formats.INT8_BLOCK)
        if sharding
        else None
    )
    block_scales = state.add_for(
        owner, f"{name}{_SCALES}", i, category, "int16", shape=blocks, sharding=sharding
    )
    return StoredSlot(name, slot, values, block_scales)


def add_table_slot(state: State, owner: Variable, i: int, name: str, slot: Slot) -> StoredSlot:
    """Creates a slot of a row-wise rule, filled with its start value."""
    assert not isinstance(slot.start, str)
    per_row = isinstance(slot, RowSlot)
    is_count = isinstance(slot, RowSlot) and slot.is_count
    dtype = "int" if is_count else formats.wide_dtype(owner.dtype)
    category = state.copies[name].category if name in state.copies else "moments"
    category = "row clocks" if is_count else category
    return StoredSlot(
        name, slot, state.add_for(owner, name, i, category, dtype, slot.start, per_row)
    )


def _number_slot(state: State, variables: Sequence[Variable], name: str, slot: Slot) -> StoredSlot:
    """A scalar slot. One Keras variable, created on first use, holds it for all of `variables`."""
    assert not isinstance(slot.start, str)
    entry = name + (_SHARED if slot.shared else _EACH)
    if entry not in state:
        dtype = "float64" if any(v.dtype == "float64" for v in variables) else "float32"
        if slot.shared:
            state.add_number(entry, dtype, slot.start)
        else:
            state.add_vector(entry, variables, dtype)
    return StoredSlot(name, slot, state[entry])
