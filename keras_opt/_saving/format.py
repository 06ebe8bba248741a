"""One optimizer's entries in a saved file. docs/file-format.md describes the format."""

import dataclasses
import json
from collections.abc import Iterable, Mapping
from typing import Any, Protocol

import keras
import numpy as np

from keras_opt._backend import tensors
from keras_opt._saving.fingerprints import SavedVariable, fingerprint, places_of
from keras_opt._state import chunks
from keras_opt._state.averaging import PARKED
from keras_opt._state.state import Entries, State

FORMAT_VERSION = 2

# Entries of a file that are not variables.
_VERSION, _KIND, _IS_BUILT = HEADER = "format_version", "kind", "is_built"
_INNER, _OWNERS, _PERIOD = _DESCRIPTIONS = "inner", "owners", "accumulation_steps"
_OWNER = "owner_"
# A schedule has no variable, and a run may switch between a schedule and a number, so the file and
# the optimizer need not both have this entry.
RATE = "learning_rate"
# Entries that a file may have or lack. A run may turn `skip_nonfinite` on after a failure.
OPTIONAL = {RATE, "skipped_steps"}


class File(Protocol):
    """The part of a file that Keras hands to one optimizer."""

    def keys(self) -> Iterable[str]: ...

    def __getitem__(self, name: str) -> np.ndarray: ...

    def __setitem__(self, name: str, value: object) -> None: ...


@dataclasses.dataclass(frozen=True)
class Identity:
    """What a file must agree with, besides the names and shapes of the entries."""

    kind: str
    is_built: bool
    # The kinds of the optimizers directly inside, once they are built. A stock one is listed with
    # its number of variables, because Keras itself only warns if that differs.
    inner: str = ""
    accumulation_steps: int | None = None


@dataclasses.dataclass(frozen=True)
class Saved:
    """What a file holds for one optimizer."""

    identity: Identity
    values: Mapping[str, np.ndarray]  # the variables and the parked weights
    owners: list[SavedVariable] | None  # in the order of `State.owners`. Format 1 has none

    @property
    def state_names(self) -> set[str]:
        return {name for name in self.values if not name.startswith(PARKED)}


def check_version(version: int, what: str) -> None:
    if version > FORMAT_VERSION:
        raise ValueError(
            f"This {what} has format version {version}, from a newer keras_opt than this one, "
            f"which reads versions up to {FORMAT_VERSION}. Upgrade keras_opt."
        )


def write(state: State, identity: Identity, file: File) -> None:
    entries: dict[str, object] = {name: entry.variable for name, entry in state.entries.items()}
    if state.pending:
        # State that is waiting for the build is saved again unchanged, except for the learning
        # rate, which the user may have set since.
        rate = {RATE: entries[RATE]} if RATE in entries else {}
        entries = {name: x for name, x in state.pending.entries.items() if name != RATE} | rate
    else:
        entries |= state.average.parked_entries() if state.average else {}
        entries |= _description(state, identity)
    for name, value in entries.items():
        if isinstance(value, keras.Variable):
            chunks.save(file, name, value)
        else:
            file[name] = value


def _description(state: State, identity: Identity) -> dict[str, np.ndarray]:
    entries = {
        _VERSION: np.array(FORMAT_VERSION),
        _KIND: _as_bytes(identity.kind),
        _IS_BUILT: np.array(int(identity.is_built)),
    }
    if identity.inner:
        entries[_INNER] = _as_bytes(identity.inner)
    if identity.accumulation_steps:
        entries[_PERIOD] = np.array(identity.accumulation_steps)
    if identity.is_built and state.is_for_variables:
        entries |= _owner_entries(describe_owners(state))
    return entries


def _owner_entries(owners: str) -> dict[str, np.ndarray]:
    """One entry for each variable, since no entry may be larger than a shard of the file."""
    each = {f"{_OWNER}{i}": _as_bytes(json.dumps(x)) for i, x in enumerate(json.loads(owners))}
    return {_OWNERS: np.array(len(each)), **each}


def describe_owners(state: State) -> str:
    if state.restored_owners:  # no step has matched its state to the variables yet
        return state.restored_owners
    names = state.names_by_owner()
    with tensors.creating_state(None):
        return json.dumps([(fingerprint(v), v.path, names.get(id(v), {})) for v in state.owners])


def has_owners(state: State, owners: str) -> bool:
    """Whether the variables of `state` have the fingerprints in `owners`, in the same order."""
    saved = [SavedVariable(*each).fingerprint for each in json.loads(owners)]
    return saved == [fingerprint(variable) for variable in state.owners]


def by_position_if_none_fits(entries: Entries, state: State) -> Entries:
    """Drops the fingerprints, to load by position, if their number is right but none matches."""
    owners = read(entries).owners
    if not owners or len(owners) != len(state.owners):
        return entries
    if any(place is not None for place in places_of(state.owners, owners)):
        return entries
    return {name: x for name, x in entries.items() if not name.startswith((_OWNERS, _OWNER))}


def as_if_saved_for(owners: str, state: State, identity: Identity) -> Entries:
    file: dict[str, Any] = {}
    write(state, identity, file)
    return {n: keras.ops.convert_to_numpy(x) for n, x in file.items()} | _owner_entries(owners)


def read(entries: Mapping[str, np.ndarray]) -> Saved:
    """`entries` must have the `HEADER`."""
    check_version(int(entries[_VERSION]), "file")
    identity = Identity(
        _as_text(entries[_KIND]),
        bool(entries[_IS_BUILT]),
        _as_text(entries[_INNER]) if _INNER in entries else "",
        int(entries[_PERIOD]) if _PERIOD in entries else None,
    )
    values = {name: x for name, x in entries.items() if name not in (*HEADER, *_DESCRIPTIONS)}
    owners = None
    if _OWNERS in entries:
        texts = (_as_text(values.pop(f"{_OWNER}{i}")) for i in range(int(entries[_OWNERS])))
        owners = [SavedVariable(*json.loads(text)) for text in texts]
    return Saved(identity, values, owners)


def _as_bytes(text: str) -> np.ndarray:
    """Encodes text as an array, because Keras's files hold only numbers."""
    return np.frombuffer(text.encode(), "uint8")


def _as_text(entry: np.ndarray) -> str:
    return bytes(entry).decode()
