"""Loads a file into all optimizers of a nesting, or into none of them if any part does not fit.

Keras hands each optimizer its part of a file in turn, and may do so before it has loaded the
weights. So a load is pending at first, and the next use of the optimizer applies it. When Keras
closes the file, that only hurries it, so that an error comes from the call that loads.
"""

import dataclasses
import functools
import warnings
from collections.abc import Sequence
from typing import Any

import numpy as np

from keras_opt import _checks, _keras
from keras_opt._backend import tensors
from keras_opt._keras import callers, files
from keras_opt._saving import adapters, format, from_stock, layouts
from keras_opt._saving.matching import Match, Positions, by_fingerprint
from keras_opt._saving.restore import RATE, Change, restore
from keras_opt._saving.snapshot import Owner, Snapshot
from keras_opt._state import relayout
from keras_opt._state.state import State
from keras_opt._state.watch import own_writes
from keras_opt._types import KerasOptimizer, Store


def save(state: State, store: Store) -> None:
    snapshot, load = Snapshot.of(state), state.pending
    if isinstance(load, Load) and (waiting := load.snapshots.get(state)):
        # It is saved again unchanged, but for the rate, which the user may have set since.
        rate = {RATE: state[RATE]} if RATE in state else {}
        snapshot = dataclasses.replace(waiting, values={**waiting.values, **rate})
    if snapshot.numbered:
        rate = (
            {"1": state[RATE]}
            if RATE in state and not snapshot.numbered.get("1", np.zeros(1)).shape
            else {}
        )
        for name, value in {**snapshot.numbered, **rate}.items():
            store[name] = value
        return
    with tensors.creating_state(None):
        format.write(dataclasses.replace(snapshot, adapters=adapters.entries_of(state)), store)


def receive(states: Sequence[State], stock: Sequence[KerasOptimizer], store: Store) -> None:
    """Takes the first state's part of a file. The other `states`, and `stock`, are inside it."""
    keras_load, load = callers.file_load(is_expected=True), states[0].pending
    if keras_load is None:  # a direct call, which is for this optimizer alone
        load = Load(states[:1], match=_by_fingerprint_or_position)
        load.take(states[0], store)
        load.finish()
        return
    if not (isinstance(load, Load) and load.file is keras_load.store):
        load = Load(states, keras_load.skips_mismatches)
        load.expect(keras_load, stock)
    load.take(states[0], store)


class Load:
    def __init__(
        self,
        states: Sequence[State],
        skips_mismatches: bool = False,
        match: Match = by_fingerprint,
    ) -> None:
        self._skips_mismatches, self._match = skips_mismatches, match
        self.snapshots: dict[State, Snapshot | None] = {}  # None if the file has no state for it
        self._stock_entries: dict[int, dict[str, Any]] = {}
        self._diverted: Sequence[KerasOptimizer] = ()
        self._error: ValueError | None = None
        self._is_finishing = False
        # A rate before the load and after it, since the rest may turn out not to fit at the build.
        self._rates: dict[State, tuple[float, float]] = {}
        self.file: object = None  # Keras's store, as long as Keras may hand over more of it
        # What was pending before. It comes back if this load is refused.
        self._earlier = {state: state.pending for state in states}
        for state in states:
            state.pending, state.writes.are_from_a_load = self, True
            state.needs_settling()

    def expect(self, keras_load: callers.FileLoad, stock: Sequence[KerasOptimizer]) -> None:
        self.file, self._diverted = keras_load.store, stock
        for optimizer in stock:
            _keras.divert_loading(optimizer, functools.partial(self._take_stock, optimizer))
        keras_load.when_done(self._hurry)

    def take(self, state: State, store: Store) -> None:
        snapshot: Snapshot | None
        try:
            entries = entries_of(store)
            if state.is_twin and from_stock.is_of_stock(entries):
                snapshot = from_stock.unread(state, entries, files.saved_name(store))
            else:
                snapshot = format.read(entries, state.kind) if entries else None
        except ValueError as error:
            self._error = self._error or error
        else:
            stock = self._stock_entries
            self.snapshots[state] = snapshot and dataclasses.replace(snapshot, stock=stock)

    def _take_stock(self, optimizer: KerasOptimizer, store: Store) -> None:
        _keras.divert_loading(optimizer, None)
        self._stock_entries[id(optimizer)] = entries_of(store)

    def _hurry(self, has_succeeded: bool) -> None:
        if has_succeeded:
            self.finish()
        else:
            self._end_reading(is_refused=True)

    def _end_reading(self, is_refused: bool) -> None:
        for optimizer in self._diverted:
            _keras.divert_loading(optimizer, None)
        for state, earlier in self._earlier.items():
            if state.pending is self and (is_refused or state not in self.snapshots):
                state.pending = earlier
        self.file, self._earlier = None, {}

    def finish(self) -> None:
        """Applies what it can. State for an optimizer that is not built stays pending.

        If that turns out not to fit, it still does, so every later use raises the same error.
        """
        # Keras reads every property on its way through a file, and so do we of a stock wrapper.
        if self._is_finishing or (self.file is not None and callers.file_load()):
            return
        is_new, self._is_finishing = bool(self._earlier), True
        pending = (state for state in self.snapshots if state.pending is self)
        due = [state for state in pending if is_new or state.optimizer.built]
        try:
            if self._error:
                raise self._error
            if due:
                self._restore(due)
        except ValueError as error:
            states, self._error = list(self._earlier) or due, None
            self._end_reading(is_refused=True)
            # Keras's own optimizers go on without a state that does not fit, and so do their twins.
            is_lenient = type(error) is format.Mismatch and all(x.is_twin for x in states)
            if not (self._skips_mismatches or is_lenient):
                raise
            outcome = "keeps its moments" if is_new else "starts afresh"
            warnings.warn(f"{error} The optimizer {outcome}.", stacklevel=2)
            for state in states:
                _go_on_without(state, resets=state.pending is not None)
                own, loaded = self._rates.get(state, (None, None))
                if loaded is not None and RATE in state and tensors.fetch(state[RATE]) == loaded:
                    state.entries[RATE].assign(own)
        finally:
            self._is_finishing = False
        self._end_reading(is_refused=False)

    def _restore(self, states: Sequence[State]) -> None:
        pairs = [(state, _read(state, x)) for state in states if (x := self.snapshots[state])]
        rates = _rates_that_change(pairs)
        stateless = {x: bool(self._earlier[x]) for x in states if not self.snapshots[x]}
        if self._match is by_fingerprint:
            with tensors.creating_state(None), own_writes:
                for state, snapshot in pairs:
                    adapters.restore(state, snapshot.adapters)
                for state in states:
                    adapters.revive(state.owners)
        restore(pairs, self._match, review=functools.partial(_warn_of_gaps, stateless, rates))
        self._rates |= rates
        for state, had_pending in stateless.items():
            _go_on_without(state, resets=had_pending)
        for state, snapshot in pairs:
            if self._match is by_fingerprint:
                state.take_weights_as_they_are()
            if state.optimizer.built or not snapshot.is_built:
                state.pending = None
            else:  # the rest must not undo a rate that the user sets before the build
                self.snapshots[state] = dataclasses.replace(snapshot.without(RATE), adapters={})
        for optimizer in (each for each in self._diverted if not each.built):
            own = enumerate(_keras.tracked_variables(optimizer))
            self._stock_entries.get(id(optimizer), {}).update((str(i), v) for i, v in own)


@dataclasses.dataclass
class RestoredCheckpoint:
    """State that a framework's checkpoint has assigned by position, and whose it was."""

    state: State
    owners: list[Owner]

    def finish(self) -> None:
        state, in_order = self.state, list(range(len(self.owners)))
        with tensors.creating_state(None):
            is_right = by_fingerprint(state, self.owners) == in_order
            state.pending = None
            if is_right:  # the framework fills a new slot as it is made
                relayout.change(state, layouts.saved_for(state, self.owners, in_order))
            else:
                snapshot = dataclasses.replace(Snapshot.of(state), owners=self.owners)
                restore([(state, snapshot)], by_fingerprint, review=self._review)
            state.take_weights_as_they_are()

    def _review(self, changes: Sequence[Change]) -> None:
        if stock := changes[0].reordered:
            self.state.pending = self  # so that no later step uses those moments
            raise ValueError(
                f"The checkpoint has given the stock optimizer '{stock[0].name}' the state of "
                "other variables. Freeze the same layers as when it was saved, or use a keras_opt "
                "rule. To go on from the weights alone, make a new optimizer."
            )
        _warn_of_gaps({}, {}, changes)


def _read(state: State, snapshot: Snapshot) -> Snapshot:
    if not (snapshot.numbered and snapshot.is_built and state.optimizer.built):
        return snapshot
    with tensors.creating_state(None):
        return from_stock.of_file(state, snapshot)


def _rates_that_change(pairs: Sequence[tuple[State, Snapshot]]) -> dict[State, tuple[float, float]]:
    """The own rate and the file's, of each optimizer that is to resume and is not built."""
    waiting = [(x, saved) for x, saved in pairs if saved.is_built and not x.optimizer.built]
    found = {
        state: (tensors.fetch(state[RATE]), saved.values[RATE].item())
        for state, saved in waiting
        if RATE in state and RATE in saved.values and saved.values[RATE].size == 1
    }
    return {state: rates for state, rates in found.items() if rates[0] != rates[1]}


def entries_of(store: Store) -> dict[str, np.ndarray]:
    names = list(store.keys())
    for name in (name for name in names if files.is_hollow(files.saved_array(store, name))):
        raise ValueError(f"The file is damaged: its entry '{name}' has a size but no values.")
    return {name: np.asarray(store[name]) for name in names}


def _by_fingerprint_or_position(state: State, owners: Sequence[Owner]) -> Positions:
    """By position if nothing matches, since a direct call may come before the weights are set."""
    positions = by_fingerprint(state, owners)
    return list(range(len(owners))) if positions == [None] * len(owners) else positions


def _go_on_without(state: State, resets: bool) -> None:
    """The weights have changed and no state came with them, so copies of the old ones are stale."""
    state.pending = None
    with tensors.creating_state(None):
        if resets:  # the counters were loaded from a file whose other state is now dropped
            for entry in (each for each in state.entries.values() if each.role != RATE):
                entry.reset()
        if state.average:
            state.average.set_backups({})
        state.restart(state.parameters)
        state.take_weights_as_they_are()


def _warn_of_gaps(
    stateless: dict[State, bool], rates: dict[State, tuple[float, float]], changes: Sequence[Change]
) -> None:
    """Warns before anything changes, in case the program turns warnings into errors."""
    notes = []
    if used := [x for x, had_pending in stateless.items() if had_pending or tensors.fetch(x.calls)]:
        notes.append(
            f"The file holds no state for the optimizer '{used[0].optimizer.name}'. Its slow "
            "weights and averages start afresh, and it keeps the moments that it has. Compile with "
            "a new optimizer for a fresh start."
        )
    if new := [p.variable.path for change in changes for p in change.new]:
        notes.append(
            "The file has no optimizer state that matches the current values of "
            f"{_checks.listed(new)}, so their state starts afresh. This happens to variables that "
            "were frozen or absent when the file was saved, and to those that were not loaded or "
            "have changed since. They will be trained; if they should not be, freeze their layers."
        )
    notes += (
        f"The stock optimizer '{each.name}' was saved for other variables, so only its step count "
        "and learning rate are known to be right. For a clean start, compile with a new optimizer."
        for change in changes
        for each in change.reordered
    )
    notes += (
        f"'{state.optimizer.name}' resumes the file's run, at its rate of {loaded:g} and not at "
        f"{own:g}. To start a new run from these weights, call `load_weights` before `compile`."
        for state, (own, loaded) in rates.items()
        if state.is_twin  # its stock optimizer would load nothing before the build
    )
    if notes:
        warnings.warn(" ".join(notes), stacklevel=2)
