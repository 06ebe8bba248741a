"""One optimizer's state in a saved file. docs/saving.md describes the format."""

import dataclasses
import warnings
from collections.abc import Iterable, Mapping
from typing import Protocol

import numpy as np

from keras_opt._backend import tensors
from keras_opt._base.averaging import PARKED
from keras_opt._base.state import State

FORMAT_VERSION = 1

# Entries of a file that are not variables.
_VERSION, _KIND, _IS_BUILT = _HEADER = "format_version", "kind", "is_built"
# Names what a built wrapper holds. A stock optimizer would only warn of state that is not its own.
_INNER = "inner"
# A schedule has no variable, and may have taken the place of a number or given way to one.
_RATE = "learning_rate"


class File(Protocol):
    """The part of a file that Keras hands to one optimizer."""

    def keys(self) -> Iterable[str]: ...

    def __getitem__(self, name: str) -> np.ndarray: ...

    def __setitem__(self, name: str, value: np.ndarray) -> None: ...


@dataclasses.dataclass(frozen=True)
class Identity:
    """What a file must agree with, besides the names and shapes of the entries."""

    name: str
    kind: str
    is_built: bool
    inner: str  # the optimizers directly inside, once they are built


def check_version(version: int, what: str) -> None:
    if version > FORMAT_VERSION:
        raise ValueError(
            f"This {what} has format version {version}, from a newer keras_opt than this one, "
            f"which reads versions up to {FORMAT_VERSION}. Upgrade keras_opt."
        )


def save(state: State, identity: Identity, file: File) -> None:
    variables = {name: entry.variable for name, entry in state.entries.items()}
    entries: dict[str, object]
    if state.pending:
        entries = {name: value for name, value in state.pending.items() if name != _RATE}
        entries |= {_RATE: variables[_RATE]} if _RATE in variables else {}
    else:
        entries = {
            _VERSION: np.array(FORMAT_VERSION),
            _KIND: _as_bytes(identity.kind),
            _IS_BUILT: np.array(int(identity.is_built)),
            **variables,
            **(state.average.parked_entries() if state.average else {}),
            **({_INNER: _as_bytes(identity.inner)} if identity.inner else {}),
        }
    for name, value in entries.items():
        file[name] = value  # type: ignore[assignment]


def load(state: State, identity: Identity, file: File) -> None:
    """Changes nothing unless all of the file fits."""
    names = set(file.keys())
    if not names:
        if identity.is_built:
            warnings.warn(
                f"The file holds no state for the optimizer '{identity.name}', which keeps the "
                "state it has. Compile with a new optimizer for a fresh start.",
                stacklevel=2,
            )
        return
    _check_header(identity, file, names)
    if bool(file[_IS_BUILT]) and not identity.is_built:
        _load_before_build(state, identity, file, names)
    else:
        _load_all(state, identity, file, names)


def load_pending(state: State, identity: Identity) -> None:
    """State that does not fit stays pending, so that a second attempt is refused too."""
    if state.pending is not None:
        # The rate was assigned on loading, and the user may have set it since.
        file = {name: value for name, value in state.pending.items() if name != _RATE}
        with tensors.creating_state(None):
            _load_all(state, identity, file, set(file))


def _load_before_build(state: State, identity: Identity, file: File, names: set[str]) -> None:
    """Scalars now, so that `iterations` and the like read true; the rest when it is built."""
    _assign(state, identity, {name: file[name] for name in names if name in state.entries})
    state.pending = {name: np.array(file[name]) for name in names}
    _set_parked(state, {})


def _load_all(state: State, identity: Identity, file: File, names: set[str]) -> None:
    if _INNER in names and (inner := bytes(file[_INNER]).decode()) != identity.inner:
        raise _misfit(identity, f"it holds {identity.inner}, and the file's held {inner}")
    parked = {name for name in names if name.startswith(PARKED)}
    saved = names - {*_HEADER, _INNER} - parked
    missing = set(state.entries) - saved - {_RATE}
    # A file from before the first step lacks all that the build adds.
    if missing and bool(file[_IS_BUILT]):
        raise _misfit(identity, f"the file lacks {_describe(state, missing)}")
    if extra := saved - set(state.entries) - {_RATE}:
        raise _misfit(identity, f"the file has extra {_describe(state, extra)}")

    _assign(state, identity, {name: file[name] for name in saved if name in state.entries})
    for entry in (state.entries[name] for name in missing):
        tensors.assign(entry.variable, np.full(entry.variable.shape, entry.initial_value))
    _set_parked(state, {name: file[name] for name in parked})
    state.pending = None


def _set_parked(state: State, parked: Mapping[str, np.ndarray]) -> None:
    if state.average:
        with tensors.creating_state(None):
            state.average.load_parked(parked)


def _check_header(identity: Identity, file: File, names: set[str]) -> None:
    if not names.issuperset(_HEADER):
        raise _misfit(identity, "the file's was not written by keras_opt")
    check_version(int(file[_VERSION]), "file")
    if (kind := bytes(file[_KIND]).decode()) != identity.kind:
        raise _misfit(identity, f"the file's is that of a {kind}")


def _assign(state: State, identity: Identity, values: Mapping[str, np.ndarray]) -> None:
    for name, value in sorted(values.items()):
        variable = state[name]
        if value.shape != tuple(variable.shape):
            shapes = f"{value.shape} in the file and {tuple(variable.shape)} here"
            raise _misfit(identity, f"{_describe(state, {name})} has shape {shapes}")
        if (value.dtype.name == "int8") != (variable.dtype == "int8"):
            raise _misfit(identity, f"{_describe(state, {name})} is {value.dtype.name} in the file")
    for name, value in values.items():
        tensors.assign(state[name], value)


def _describe(state: State, names: set[str]) -> str:
    first = min(names)
    owner = state.entries[first].owner if first in state.entries else None
    whose = "" if owner is None else f" (of '{owner.path}')"
    return f"'{first}'{whose}" + (f" and {len(names) - 1} more" if len(names) > 1 else "")


def _misfit(identity: Identity, problem: str) -> ValueError:
    return ValueError(
        f"The saved optimizer state does not fit this {identity.kind}: {problem}. Use the same "
        "optimizer, arguments and trainable variables as when it was saved. To load the "
        "weights alone, call `load_weights` before `compile`, or `load_model` with "
        "`compile=False`."
    )


def _as_bytes(text: str) -> np.ndarray:
    """Keras's files hold only numbers."""
    return np.frombuffer(text.encode(), "uint8")
