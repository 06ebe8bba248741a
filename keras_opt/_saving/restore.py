"""Checks that saved state fits an optimizer, and works out what to assign. Assigns nothing."""

import dataclasses
import re
from collections.abc import Collection, Mapping, Sequence

import numpy as np

from keras_opt._saving.fingerprints import places_of
from keras_opt._saving.format import OPTIONAL, Identity, Saved
from keras_opt._state.averaging import PARKED
from keras_opt._state.state import State


class Misfit(ValueError):
    def __init__(self, kind: str, problem: str) -> None:
        super().__init__(
            f"The saved optimizer state does not fit this {kind}: {problem}. Use the same "
            "optimizer and arguments as when it was saved. To load the weights alone, call "
            "`load_weights` before `compile`, or `load_model` with `compile=False`."
        )

    def __reduce__(self) -> tuple[type, tuple[str]]:
        return ValueError, (str(self),)


@dataclasses.dataclass(frozen=True)
class Fit:
    values: Mapping[str, np.ndarray]  # by the optimizer's entry name; other entries are reset
    # For each of `State.owners`, its index in the file, or None if the file has no state for it.
    places: Sequence[int | None]
    parked: Sequence[np.ndarray | None] = ()  # for each parameter, if an average was shown
    unused: Sequence[str] = ()  # paths of saved variables that the optimizer does not have


def fit_before_build(state: State, identity: Identity, saved: Saved) -> Fit:
    """Fits only the scalars that exist before the build, so that `iterations` is already right."""
    return Fit(_checked(state, identity, {n: x for n, x in saved.values.items() if n in state}), ())


def fit(state: State, identity: Identity, saved: Saved) -> Fit:
    if saved.owners is None:
        return _fit_by_position(state, identity, saved)
    places = places_of(state.owners, saved.owners)
    _check_inner(identity, saved, places == list(range(len(saved.owners))))

    # Entries that belong to no variable have the same name in the file.
    sources = {name: name for name, entry in state.entries.items() if entry.owner is None}
    owned = {name for owner in saved.owners for name in owner.entries.values()}
    _check_names(state, identity, set(sources), saved.state_names - owned)
    names = state.names_by_owner()
    for variable, place in zip(state.owners, places, strict=True):
        if place is not None:
            ours, theirs = names.get(id(variable), {}), saved.owners[place].entries
            renamed = {ours.get(role, name) for role, name in theirs.items()}
            _check_names(state, identity, set(ours.values()), renamed)
            sources |= {name: theirs[role] for role, name in ours.items()}
    if absent := {name for name in sources if sources[name] not in saved.values} - OPTIONAL:
        raise Misfit(identity.kind, f"the file lacks {_describe(state, absent)}")

    values = {
        name: saved.values[source] for name, source in sources.items() if source in saved.values
    }
    of_parameters = places[: len(state.parameters)]
    for name in (name for name in values if state.entries[name].is_per_parameter):
        vector = values[name]
        values[name] = np.array(
            [0 if p is None else vector[p] for p in of_parameters], vector.dtype
        )
    used = set(places)
    unused = [each.path for place, each in enumerate(saved.owners) if place not in used]
    return Fit(_checked(state, identity, values), places, _parked(saved, of_parameters), unused)


def _fit_by_position(state: State, identity: Identity, saved: Saved) -> Fit:
    """Matches entries by position, for a file that has no fingerprints.

    That is a file in format 1, one saved before the build, or one of an optimizer whose state is
    only scalars.
    """
    _check_inner(identity, saved, has_same_variables=True)
    # A file from before the build lacks all that the build adds.
    expected = set(state.entries)
    if not saved.identity.is_built:
        expected &= saved.state_names
    _check_names(state, identity, expected, saved.state_names)
    values = {name: saved.values[name] for name in saved.state_names if name in state}
    places = range(len(state.owners))
    return Fit(
        _checked(state, identity, values), places, _parked(saved, places[: len(state.parameters)])
    )


def _parked(saved: Saved, places: Sequence[int | None]) -> list[np.ndarray | None]:
    if len(saved.state_names) == len(saved.values):
        return []
    return [saved.values.get(f"{PARKED}{place}") for place in places]


def _check_inner(identity: Identity, saved: Saved, has_same_variables: bool) -> None:
    ours, theirs = identity.inner, saved.identity.inner
    kinds = [
        each if has_same_variables else re.sub(r"\(\d+ variables\)", "", each)
        for each in (ours, theirs)
    ]
    if theirs and kinds[0] != kinds[1]:
        raise Misfit(identity.kind, f"it wraps {ours}, but the saved one wrapped {theirs}")


def _check_names(state: State, identity: Identity, ours: set[str], theirs: set[str]) -> None:
    if missing := ours - theirs - OPTIONAL:
        raise Misfit(identity.kind, f"the file lacks {_describe(state, missing)}")
    if extra := theirs - ours - OPTIONAL:
        raise Misfit(identity.kind, f"the file has extra {_describe(state, extra)}")


def _checked(
    state: State, identity: Identity, values: Mapping[str, np.ndarray]
) -> Mapping[str, np.ndarray]:
    for name, value in sorted(values.items()):
        variable, which = state[name], _describe(state, [name])
        if value.shape != tuple(variable.shape):
            shapes = f"{value.shape} in the file and {tuple(variable.shape)} here"
            raise Misfit(identity.kind, f"{which} has shape {shapes}")
        if (value.dtype.name == "int8") != (variable.dtype == "int8"):
            raise Misfit(identity.kind, f"{which} is {value.dtype.name} in the file")
    return values


def _describe(state: State, names: Collection[str]) -> str:
    first = min(names)
    owner = state.entries[first].owner if first in state else None
    whose = "" if owner is None else f" (of '{owner.path}')"
    return f"'{first}'{whose}" + (f" and {len(names) - 1} more" if len(names) > 1 else "")
