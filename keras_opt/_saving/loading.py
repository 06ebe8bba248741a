"""Loads a file into all optimizers of a nesting, or into none of them if any part does not fit.

Keras hands each optimizer its part of a file in turn, and may do so before it has loaded the
weights. So the parts are collected, and nothing changes until Keras is done and all of them fit.
"""

import dataclasses
import functools
import warnings
from collections.abc import Iterable, Sequence
from typing import Protocol

import numpy as np

from keras_opt import _checks, _keras
from keras_opt._backend import tensors
from keras_opt._keras import callers
from keras_opt._kernels.parameter import Parameter
from keras_opt._saving import format as saving
from keras_opt._saving.format import File, Identity
from keras_opt._saving.restore import Fit, Misfit, fit, fit_before_build
from keras_opt._state import stock
from keras_opt._state.state import Entries, Pending, State
from keras_opt._step.interrupts import uninterrupted
from keras_opt._types import KerasOptimizer


class Loadable(Protocol):
    """One of our optimizers."""

    name: str
    _state: State

    def _identity(self) -> Identity: ...

    def _inner(self) -> Sequence[KerasOptimizer]: ...

    def _start_afresh(self, parameters: Sequence[Parameter]) -> None: ...

    def _note_places_in_file(self, places: Sequence[int | None]) -> None: ...


def receive(optimizer: Loadable, nesting: Sequence[KerasOptimizer], file: File) -> None:
    """Receives the part of a file that Keras passes to `optimizer`, the first in `nesting`."""
    if load := _loads.get(id(optimizer)):
        load.take(optimizer, file)
    elif keras_load := callers.file_load():
        load = _Load(nesting, keras_load.skips_mismatches)
        keras_load.when_done(load.finish)
        load.take(optimizer, file)
    else:  # a direct call, which is for this optimizer alone
        entries = _checked_entries(optimizer, file)
        if entries and optimizer._identity().is_built:  # the caller may set the weights after it
            entries = saving.by_position_if_none_fits(entries, optimizer._state)
        _apply([_Part(optimizer, entries)])


def finish_pending(optimizers: Sequence[Loadable]) -> None:
    """Applies state that was loaded before the build.

    State that does not fit stays pending, so every later attempt raises the same error.
    """
    for each in optimizers:
        _check_restored(each)
    waiting = [(each, each._state.pending) for each in optimizers if each._state.pending]
    parts = [
        # The rate was assigned on loading, and the user may have set it since.
        _Part(each, {n: x for n, x in pending.entries.items() if n != saving.RATE}, pending.stock)
        for each, pending in waiting
    ]
    try:
        if parts:
            _apply(parts)
    except Misfit as error:
        if not all(pending.may_skip for _, pending in waiting):
            raise
        warnings.warn(f"{error} The optimizer starts afresh.", stacklevel=2)
        with tensors.creating_state(None):
            for optimizer, _ in waiting:
                optimizer._state.discard_pending()


def _check_restored(optimizer: Loadable) -> None:
    """Checks state that a framework's checkpoint restored by position.

    If its fingerprints do not match the variables, it is queued to be loaded again by fingerprint.
    """
    state = optimizer._state
    owners, state.restored_owners = state.restored_owners, None
    if owners is not None:
        with tensors.creating_state(None):
            if not saving.has_owners(state, owners):
                entries = saving.as_if_saved_for(owners, state, optimizer._identity())
                state.pending = Pending(entries, {}, may_skip=True)


@dataclasses.dataclass
class _Part:
    """What a file holds for one of our optimizers, and for the stock ones directly inside."""

    optimizer: Loadable
    entries: Entries  # empty if the file has no state for it
    stock: dict[int, Entries] = dataclasses.field(default_factory=dict)  # by the optimizer's id


# The loads that are under way, by the id of each optimizer that they are for.
_loads: dict[int, "_Load"] = {}


class _Load:
    def __init__(self, nesting: Sequence[KerasOptimizer], skips_mismatches: bool) -> None:
        self._members = [each for optimizer in nesting for each in stock.with_inner(optimizer)]
        self._skips_mismatches, self._is_refused = skips_mismatches, False
        self._parts: list[_Part] = []
        self._stock_entries: dict[int, Entries] = {}
        for member in self._members:
            _loads[id(member)] = self
            if not stock.is_ours(member):
                _keras.divert_loading(member, functools.partial(self._take_stock, member))

    def take(self, optimizer: Loadable, file: File) -> None:
        if self._is_refused:
            return
        try:
            entries = _checked_entries(optimizer, file)
        except Exception:  # Keras records the error and continues with the other objects
            self._is_refused = True
            raise
        self._parts.append(_Part(optimizer, entries, self._stock_entries))

    def _take_stock(self, optimizer: KerasOptimizer, file: File) -> None:
        self._stock_entries[id(optimizer)] = _entries_of(file)

    def finish(self, stands: bool) -> None:
        for member in self._members:
            _loads.pop(id(member), None)
            _keras.divert_loading(member, None)
        try:
            if stands and not self._is_refused:
                _apply(self._parts, self._skips_mismatches)
        except Misfit as error:
            if not self._skips_mismatches:
                raise
            self._is_refused = True
            warnings.warn(f"{error} The optimizer keeps its moments.", stacklevel=2)
        # The weights have changed, so slow weights and averages of the old ones are stale.
        if stands and self._is_refused:
            restart_copies(filter(stock.is_ours, self._members))


def _entries_of(file: File) -> Entries:
    return {name: np.asarray(file[name]) for name in list(file.keys())}


def _checked_entries(optimizer: Loadable, file: File) -> Entries:
    entries, kind = _entries_of(file), optimizer._identity().kind
    if entries and not entries.keys() >= set(saving.HEADER):
        problem = (
            "the file's optimizer state was not written by keras_opt. To continue a run of a stock "
            "Keras optimizer, load the file with that optimizer, and then call "
            "`keras_opt.adopt(model)`. If `compile` had put Keras's loss scaler around a keras_opt "
            "optimizer, call `keras.config.set_dtype_policy('mixed_float16')` before you load"
        )
        raise Misfit(kind, problem)
    if entries and (saved_kind := saving.read(entries).identity.kind) != kind:
        raise Misfit(kind, f"the file holds the state of a {saved_kind}")
    return entries


def restart_copies(optimizers: Iterable[Loadable]) -> None:
    with tensors.creating_state(None):
        for optimizer in optimizers:
            optimizer._start_afresh(optimizer._state.parameters)


def _apply(parts: Sequence[_Part], may_skip: bool = False) -> None:
    with tensors.creating_state(None):
        changes = [_Change(part, may_skip) for part in parts if part.entries]
        # Warn first, so that nothing has changed if the program turns warnings into errors.
        _warn_of_gaps(parts, changes)
        with uninterrupted():
            for change in changes:
                change.apply()
            for part in (part for part in parts if not part.entries):
                part.optimizer._state.discard_pending()
                restart_copies([part.optimizer])


class _Change:
    """The assignments that one part will make. The constructor raises if the part does not fit."""

    def __init__(self, part: _Part, may_skip: bool) -> None:
        self.part, self.may_skip = part, may_skip
        self.state, self.identity = part.optimizer._state, part.optimizer._identity()
        self.saved = saving.read(part.entries)
        self.waits = self.saved.identity.is_built and not self.identity.is_built
        self.fit: Fit = (fit_before_build if self.waits else fit)(
            self.state, self.identity, self.saved
        )
        places = dict(zip(map(id, self.state.owners), self.fit.places, strict=False))
        self.new = [p for p in self.state.parameters if places[id(p.variable)] is None]
        # A stock optimizer saves by position, so it needs the same variables in the same order.
        self.stock = [each for each in self.state.stock.values() if each.has_order(places)]
        for each in self.stock:
            if problem := each.misfit(part.stock):
                raise Misfit(self.identity.kind, problem)

    def apply(self) -> None:
        state, optimizer = self.state, self.part.optimizer
        state.pending = None
        for name, entry in state.entries.items():
            if name in self.fit.values:
                tensors.assign(entry.variable, self.fit.values[name])
            elif name != saving.RATE:
                entry.reset()
        if self.waits:
            state.pending = Pending(self.part.entries, self.part.stock, self.may_skip)
        elif self.saved.owners is not None:
            optimizer._note_places_in_file(self.fit.places)
        optimizer._start_afresh(self.new)
        if state.average:
            state.average.load_parked(self.fit.parked)
        for each in state.stock.values():
            stock.load_count_and_rate(each.optimizer, self.part.stock)  # so that a schedule goes on
            if each in self.stock:
                each.load(self.part.stock)
        for inner in optimizer._inner() if not self.identity.is_built else ():
            if not stock.is_ours(inner):
                stock.load_count_and_rate(inner, self.part.stock)


def _warn_of_gaps(parts: Sequence[_Part], changes: Sequence[_Change]) -> None:
    notes = []
    stateless = [p.optimizer for p in parts if not p.entries]
    if any(each._identity().is_built or each._state.pending for each in stateless):
        notes.append(
            f"The file holds no state for the optimizer '{stateless[0].name}'. Its slow weights "
            "and averages start afresh, and it keeps the moments that it has. Compile with a new "
            "optimizer for a fresh start."
        )
    if new := [p.variable.path for change in changes for p in change.new]:
        notes.append(
            "The file has no optimizer state that matches the current values of "
            f"{_checks.listed(new)}, so their state starts afresh. This happens to variables that "
            "were frozen or absent when the file was saved, to variables that were not loaded or "
            "have changed since, and to LoRA's adapters, which Keras merges when it saves. These "
            "variables will be trained; if they should be frozen, freeze their layers again."
        )
    elif unused := [path for change in changes for path in change.fit.unused]:
        paths = _checks.listed(unused)
        notes.append(
            f"The file's optimizer state for {paths} is dropped, because this optimizer does not "
            "train those variables."
        )
    for change in changes:
        notes += (
            f"The stock optimizer '{each.optimizer.name}' was saved for other variables, so only "
            "its step count and learning rate are known to be right. For a clean start, compile "
            "with a new optimizer."
            for each in change.state.stock.values()
            if each not in change.stock
        )
        then, now = change.saved.identity.accumulation_steps, change.identity.accumulation_steps
        if then and now and then != now:
            notes.append(
                f"The file was saved with gradient_accumulation_steps={then}, but the optimizer "
                f"has {now}, so `iterations` and the next update will be wrong. Create the "
                "optimizer with the same value as the file."
            )
    if notes:
        warnings.warn(" ".join(notes), stacklevel=2)
