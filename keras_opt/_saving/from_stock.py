"""The state of one of Keras's optimizers, live or in a file, as a snapshot for its twin."""

import dataclasses
import re
from collections.abc import Callable, Mapping
from typing import Any

import keras
import numpy as np

from keras_opt import _keras
from keras_opt._keras import slots as stock_slots
from keras_opt._kernels.parameter import Parameter
from keras_opt._saving.format import Mismatch
from keras_opt._saving.restore import RATE
from keras_opt._saving.snapshot import Snapshot
from keras_opt._state import slot_values
from keras_opt._state.state import State
from keras_opt._types import KerasOptimizer, Variable

Entries = Mapping[str, np.ndarray]  # a stock optimizer's variables, by their position as text
# The value of a stock optimizer's variable, given the model's variable that it is for, if any.
Reader = Callable[[Variable, Variable | None], np.ndarray]


def of_live(twin: State, stock: KerasOptimizer) -> Snapshot:
    """Both are built, for the same variables."""
    return _snapshot(twin, stock, twin.owners, lambda slot, _: keras.ops.convert_to_numpy(slot))


def _snapshot(twin: State, stock: Any, trained: list[Variable], read: Reader) -> Snapshot:
    """`trained` has the stock optimizer's variable for each of the twin's owners."""
    calls = int(read(_keras.call_counter(stock), None))
    period, theirs = stock.gradient_accumulation_steps or None, stock_slots.slots_of(stock)
    updates = calls // (period or 1)
    keys = {id(owner): id(v) for owner, v in zip(twin.owners, trained, strict=True)}

    def slots_of(p: Parameter) -> dict[str, Any]:
        slots = {name: x[keys[id(p.variable)]] for name, x in theirs.items() if name in p.all_slots}
        values = {name: read(slot, p.variable) for name, slot in slots.items()}
        for name in (name for name in values if p.all_slots[name].slot.shape):
            values[name] = values[name].reshape(p.all_slots[name].values.shape)
        if "vmax" in p.all_slots:
            values.setdefault("vmax", values["v"])
        return {**values, "steps": updates}

    entries = slot_values.entries_for(twin, ((p, slots_of(p)) for p in twin.parameters if updates))
    if not updates:
        entries.clear()  # or the twin would keep its own counts
    entries["iterations"] = updates * (twin.period or 1)
    copied = {"ema": _keras.EMA} if stock.use_ema and calls else {}
    if period and period == twin.period:
        copied |= {"sum": _keras.SUMS, "peak": _keras.SUMS}
        entries["iterations"] = calls
        entries["accumulated_calls"] = [calls % period] * len(twin.parameters)
    owners = {id(owner): owner for owner in twin.owners}
    for role, attribute in copied.items():
        sources = _keras.stock_slots(stock, attribute)
        for key, own in twin.owned(role).items():
            entries[own.name] = read(sources[keys[key]], owners[key]).astype(own.dtype)
    return Snapshot(entries, period=twin.period, is_partial=True)


def is_of_stock(entries: Entries) -> bool:
    return "0" in entries and "format_version" not in entries


def unread(twin: State, entries: Entries, name: str | None) -> Snapshot:
    """What is known before the build: the count and the rate. `name` is the saved optimizer's."""
    _check_name(twin, name)
    if entries["0"].shape or entries["0"].dtype.kind not in "iu":
        raise Mismatch(twin.kind, "the file's state does not start with a count of steps")
    values, second = {"iterations": entries["0"]}, entries.get("1", np.zeros(1))
    if not second.shape and second:
        values[RATE] = second
    is_built = len(entries) > 2 or bool(entries["0"] or (second.any() and second.shape))
    return Snapshot(values, kind=twin.kind, is_built=is_built, period=twin.period, numbered=entries)


def _check_name(twin: State, name: str | None) -> None:
    """A file does not name the class, and one's slots often have the shapes of another's."""

    def stem(name: str) -> str:
        return re.sub(r"_\d+$|_", "", name).lower().replace("adamw", "adam")

    if name is None or stem(name) in map(stem, (twin.kind, twin.optimizer.name)):
        return
    # Keras itself gives the state of any name to an optimizer that is built, and to no other.
    if not twin.optimizer.built or stem(name) in map(stem, dir(keras.optimizers)):
        raise Mismatch(twin.kind, f"the file holds the state of an optimizer named {name!r:.100}")


def of_file(twin: State, unread: Snapshot) -> Snapshot:
    """Reads the entries by their place in a stock optimizer for tiny variables."""
    entries = unread.numbered
    stand_ins = {id(v): _stand_in(v) for v in _keras.built_variables(twin.optimizer)}
    stock = _stock_like(twin)
    stock.build(list(stand_ins.values()))
    count, *slots = stock.variables
    has_rate = len(entries) - len(slots) - 1
    if has_rate not in (0, 1) or entries.keys() != set(map(str, range(len(entries)))):
        problem = f"the file has {len(entries)} variables, and it would have {len(slots) + 2}"
        raise Mismatch(twin.kind, problem)
    saved = {id(v): entries[str(i)] for i, v in enumerate(slots, 1 + has_rate)}
    saved[id(count)] = entries["0"]

    def read(slot: Variable, owner: Variable | None) -> np.ndarray:
        value = saved[id(slot)]
        if value.shape != (shape := _full_shape(slot, owner)):
            whose = f"'{owner.path}'" if owner is not None else "the count"
            raise Mismatch(twin.kind, f"the state of {whose} has shape {value.shape}, not {shape}")
        return value

    snapshot = _snapshot(twin, stock, [stand_ins[id(v)] for v in twin.owners], read)
    rate = {RATE: unread.values[RATE]} if has_rate and RATE in unread.values else {}
    return dataclasses.replace(snapshot, values={**snapshot.values, **rate})


def _stock_like(twin: State) -> KerasOptimizer:
    """It has the twin's kinds of slot, and no variable for a rate."""
    given = vars(twin.optimizer)
    optional = {x: float(bool(given[x])) for x in stock_slots.ARGUMENT_FOR.values() if x in given}
    return getattr(keras.optimizers, twin.kind)(
        lambda: 0.0,
        use_ema=given["use_ema"],
        gradient_accumulation_steps=twin.period,
        name=given["name"],
        **optional,
    )


def _stand_in(variable: Variable) -> Variable:
    """Its last axis has length 2, which shows in a slot's shape whether the slot has that axis."""
    stand_in = keras.Variable(
        np.zeros((1,) * (variable.ndim - 1) + (2,) * bool(variable.ndim), "float32")
    )
    stand_in.overwrite_with_gradient = variable.overwrite_with_gradient
    return stand_in


def _full_shape(slot: Variable, owner: Variable | None) -> tuple[int, ...]:
    """A slot has its owner's shape, or none, or lacks one of the last two axes."""
    if owner is None or not slot.ndim:
        return ()
    shape = tuple(owner.shape)
    return (*shape[: slot.ndim - 1], shape[-1]) if slot.shape[-1] == 2 else shape[:-1]
