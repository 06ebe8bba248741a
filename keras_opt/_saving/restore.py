"""The one way in for state. It checks everything, assigns, and restarts what found no match."""

import contextlib
import enum
import itertools
import re
from collections.abc import Callable, Collection, Iterable, Sequence
from typing import Any

import keras
import numpy as np

from keras_opt import _keras
from keras_opt._arguments.schedules import is_schedule
from keras_opt._backend import tensors
from keras_opt._saving import layouts
from keras_opt._saving.format import BACKUP, Mismatch
from keras_opt._saving.matching import Match, by_identity
from keras_opt._saving.snapshot import Snapshot, describe_inner, owners_of
from keras_opt._state import relayout, rows, stock
from keras_opt._state.state import State
from keras_opt._state.watch import own_writes
from keras_opt._step.interrupts import uninterrupted
from keras_opt._types import KerasOptimizer

RATE = "learning_rate"
# A run may switch between a schedule and a number, and turn on skipping after a failure.
_OPTIONAL = {RATE, "skipped_steps"}
_OF_ACCUMULATION = {"accumulated_calls", "sum", "touches", "peak"}  # roles


class Lacking(enum.Enum):
    """What becomes of an entry that the snapshot does not have."""

    REFUSE = enum.auto()  # unless its variable is new to the snapshot. Extra entries are too
    RESET = enum.auto()
    KEEP = enum.auto()


def restore(
    pairs: Iterable[tuple[State, Snapshot]],
    match: Match = by_identity,
    lacking: Lacking = Lacking.REFUSE,
    review: Callable[[Sequence["Change"]], None] = lambda changes: None,
) -> None:
    """Changes every state or none. `review` sees the changes before they are made."""
    with tensors.creating_state(None), contextlib.ExitStack() as undo:
        changes = [Change(state, snapshot, match, lacking, undo) for state, snapshot in pairs]
        review(changes)
        with uninterrupted(), own_writes:
            for change in changes:
                change.apply()


def _stock_in(optimizer: KerasOptimizer, snapshot: Snapshot) -> list[KerasOptimizer]:
    """`optimizer` and the stock optimizers inside it, as far as the snapshot has their state."""
    inside = (x for inner in _keras.held_by(optimizer) for x in _stock_in(inner, snapshot))
    return [optimizer, *inside] if id(optimizer) in snapshot.stock else []


class Change:
    """What a snapshot will do to one state. The constructor raises if it does not fit.

    A matrix rule takes the saved layouts at once, and `undo` gives it back its own after an error.
    """

    def __init__(
        self,
        state: State,
        snapshot: Snapshot,
        match: Match,
        lacking: Lacking,
        undo: contextlib.ExitStack,
    ) -> None:
        lacking = Lacking.RESET if snapshot.is_partial else lacking
        self.state, self.snapshot, self._lacking = state, snapshot, lacking
        # Before the build there are only numbers, so that `iterations` is right at once.
        self._is_whole = state.optimizer.built and snapshot.is_built
        has_owners = self._is_whole and snapshot.owners is not None
        own = owners_of(state)
        self.owners = snapshot.owners if has_owners and snapshot.owners is not None else own
        self.positions = match(state, self.owners) if has_owners else list(range(len(own)))
        if has_owners and (saved := layouts.saved_for(state, self.owners, self.positions)):
            undo.enter_context(relayout.changed_to(state, saved))
            own = owners_of(state)
        pairs = list(zip(state.parameters, self.positions, strict=False))
        self.new = [parameter for parameter, k in pairs if k is None]
        # Format 1 does not record the period.
        was_accumulating = snapshot.period or "accumulated_calls" in snapshot.values
        self._period = snapshot.period or (state.period if was_accumulating else None)
        has_new_period = self._period != state.period and lacking is not Lacking.KEEP

        # Each entry's name in the snapshot. Those that belong to no variable keep theirs.
        sources = {name: name for name, entry in state.entries.items() if entry.owner is None}
        unused = set(snapshot.values) - {n for x in self.owners for n in x.entries.values()}
        for ours, k in zip(own, self.positions, strict=True):
            if k is not None:
                theirs = self.owners[k].entries
                sources |= {name: theirs.get(role, "") for role, name in ours.entries.items()}
                unused.update(theirs.values())
        unused = (unused - set(sources.values())) & snapshot.values.keys()
        if has_new_period:  # the update under way starts anew
            sources = {n: x for n, x in sources.items() if _role(n) not in _OF_ACCUMULATION}
            unused = {name for name in unused if _role(name) not in _OF_ACCUMULATION}
        found = {name: source for name, source in sources.items() if source in snapshot.values}
        if lacking is Lacking.REFUSE and self._is_whole:
            self._check_inner()
            self._refuse("lacks {}", sources.keys() - found.keys() - _OPTIONAL)
            self._refuse("has extra {}", unused - _OPTIONAL)
        self._values = {name: self._value(name, source) for name, source in found.items()}
        if has_new_period:
            if lacking is Lacking.REFUSE and self._has_schedule_of_calls():
                raise ValueError(
                    f"The run was saved with gradient_accumulation_steps={self._period}, and a "
                    f"schedule that counts calls would jump with {state.period}. Keep the saved "
                    'value, or write the schedule in updates and pass schedule_counts="updates".'
                )
            updates = _as_numpy(self._values["iterations"]) // (self._period or 1)
            self._values["iterations"] = updates * (state.period or 1)
        at = {k: i for i, (_, k) in enumerate(pairs)}
        self._backups = {at[k]: backup for k, backup in snapshot.backups.items() if k in at}
        for i, backup in self._backups.items():
            if lacking is Lacking.REFUSE and tuple(backup.shape) != state.parameters[i].shape:
                self._refuse("has {} in another shape", [f"{BACKUP}{pairs[i][1]}"])
        # A stock optimizer saves by position, so it needs the same variables in the same order.
        where = {id(parameter): k for parameter, k in pairs}
        self.reordered = [
            each.optimizer
            for each in state.stock.values()
            if not _are_consecutive([where[id(parameter)] for parameter in each.parameters])
        ]
        for each in (
            x.optimizer for x in state.stock.values() if x.optimizer not in self.reordered
        ):
            self._check_stock(each)

    def _has_schedule_of_calls(self) -> bool:
        arguments = vars(self.state.optimizer)
        groups = (x.options for x in self.state.matcher.groups) if self.state.matcher else ()
        values = (value for each in (arguments, *groups) for value in each.values())
        counts_calls = arguments.get("schedule_counts") == "calls"
        has_steps = bool(_as_numpy(self._values["iterations"]))
        return has_steps and counts_calls and any(map(is_schedule, values))

    def _refuse(self, problem: str, names: Collection[str]) -> None:
        if names:
            entry = self.state.entries.get(first := min(names))
            whose = f" (of '{entry.owner.path}')" if entry and entry.owner is not None else ""
            which = f"'{first}'{whose}" + (f" and {len(names) - 1} more" if len(names) > 1 else "")
            raise Mismatch(self.state.kind, "the file " + problem.format(which))

    def _check_inner(self) -> None:
        kinds = ours, theirs = describe_inner(self.state), self.snapshot.inner
        # A twin may stand where its stock optimizer stood.
        if self.positions != list(range(len(self.owners))) or not (theirs and self.state.stock):
            kinds = re.sub(r"\(\d+ variables\)", "", ours), re.sub(r"\(\d+ variables\)", "", theirs)
        if theirs and kinds[0] != kinds[1]:
            raise Mismatch(self.state.kind, f"it wraps {ours}, but the saved one wrapped {theirs}")

    def _check_stock(self, outermost: KerasOptimizer) -> None:
        """Its own loading would fail halfway."""
        for optimizer in (x for x in _stock_in(outermost, self.snapshot) if not _keras.held_by(x)):
            entries, variables = self.snapshot.stock[id(optimizer)], optimizer.variables
            for i, variable in enumerate(variables):
                shape = entries[str(i)].shape if str(i) in entries else None
                if len(entries) == len(variables) and shape not in (None, tuple(variable.shape)):
                    problem = f"'{variable.path}' has shape {shape} in the file"
                    raise Mismatch(self.state.kind, problem)

    def _value(self, name: str, source: str) -> Any:
        entry, value = self.state.entries[name], self.snapshot.values[source]
        shape, dtype = tuple(entry.variable.shape), entry.variable.dtype
        if entry.is_per_parameter and self.snapshot.owners is not None:
            vector, positions = _as_numpy(value), self.positions[: len(self.state.parameters)]
            if vector.ndim != 1 or any(k is not None and k >= len(vector) for k in positions):
                self._refuse(f"has {{}} in the shape {vector.shape}", [name])
            value = np.array([0 if k is None else vector[k] for k in positions], vector.dtype)
        if not isinstance(value, np.ndarray):  # from an optimizer of this process
            is_live = hasattr(value, "path")
            is_grown = is_live and tuple(value.shape) != shape
            return rows.grown(self.state, entry, value) if is_grown else _read(value)
        if value.shape != shape:
            self._refuse(f"has {{}} in the shape {value.shape} and not {shape}", [name])
        if (value.dtype.name == "int8") != (dtype == "int8"):
            self._refuse(f"has {{}} as {value.dtype.name}", [name])
        if dtype == "int32" and value.size and value.max() >= 2**31:
            self._refuse("has {} past 2^31, which only TensorFlow's counts can hold", [name])
        return value

    def apply(self) -> None:
        state = self.state
        for name, value in self._values.items():
            state.entries[name].assign(value)
        assigned = (state.entries[name] for name in self._values)
        for key in {id(entry.owner) for entry in assigned if entry.role in state.copies}:
            state.writes.note_copies_assigned(key)
        if self._lacking is Lacking.KEEP:
            return
        parameters = {id(parameter.variable): parameter for parameter in state.parameters}
        lacking = [x for name, x in state.entries.items() if name not in self._values]
        for entry in (each for each in lacking if each.role != RATE):
            entry.reset()
        for entry in (each for each in lacking if each.role in state.copies):
            state.restart([parameters[id(entry.owner)]], [entry.role])
        if state.average:
            state.average.set_backups(self._backups)
        if state.matcher and state.matcher.saved and self._is_whole and self.snapshot.owners:
            before = list(state.matcher.memberships)
            state.matcher.correct(self.positions)
            for holder in state.with_holders() if state.matcher.memberships != before else ():
                holder.plan = None
        for inner in (each for each in state.inner.values() if not isinstance(each, State)):
            for each in _stock_in(inner, self.snapshot):
                whole = bool(state.stock) and inner not in self.reordered
                stock.load_own(each, self.snapshot.stock[id(each)], whole)
        state.needs_settling()


def _role(name: str) -> str:
    return re.sub(r"_\d+$", "", name)


def _read(value: Any) -> Any:
    return tensors.read(value) if hasattr(value, "path") else value


def _as_numpy(value: Any) -> np.ndarray:
    return value if isinstance(value, np.ndarray) else keras.ops.convert_to_numpy(_read(value))


def _are_consecutive(positions: Sequence[int | None]) -> bool:
    known = [k for k in positions if k is not None]
    return len(known) == len(positions) and all(b == a + 1 for a, b in itertools.pairwise(known))
