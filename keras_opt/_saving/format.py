"""Writes a snapshot to a file, and reads one back. docs/file-format.md describes the format."""

import json
from collections.abc import Sequence

import keras
import numpy as np

from keras_opt._arguments.layouts import Layout
from keras_opt._saving import adapters
from keras_opt._saving.snapshot import Owner, Snapshot
from keras_opt._state import chunks
from keras_opt._types import Store

FORMAT_VERSION = 3
BACKUP = "parked_"  # the prefix of an entry with training weights; the owner's position follows
_OWNER = "owner_"


class Mismatch(ValueError):
    def __init__(self, kind: str, problem: str) -> None:
        super().__init__(
            f"The saved optimizer state does not fit this {kind}: {problem}. Use the same "
            "optimizer and arguments as when it was saved. To load the weights alone, call "
            "`load_weights` before `compile`, or `load_model` with `compile=False`."
        )

    def __reduce__(self) -> tuple[type, tuple[str]]:
        return ValueError, (str(self),)


class Damaged(Mismatch):
    pass


def check_version(version: int, what: str) -> None:
    if version > FORMAT_VERSION:
        raise ValueError(
            f"This {what} has format version {version}, from a newer keras_opt than this one, "
            f"which reads versions up to {FORMAT_VERSION}. Upgrade keras_opt."
        )


def write(snapshot: Snapshot, store: Store) -> None:
    entries = {**snapshot.values, **{f"{BACKUP}{i}": x for i, x in snapshot.backups.items()}}
    entries |= {
        **snapshot.adapters,
        "format_version": np.array(FORMAT_VERSION),
        "kind": _as_bytes(snapshot.kind),
        "is_built": np.array(int(snapshot.is_built)),
    }
    if snapshot.inner:
        entries["inner"] = _as_bytes(snapshot.inner)
    if snapshot.period:
        entries["accumulation_steps"] = np.array(snapshot.period)
    if snapshot.owners is not None:
        entries["owners"] = np.array(len(snapshot.owners))
        # One entry for each, since no entry may be larger than a shard of the file.
        for i, owner in enumerate(with_fingerprints(snapshot.owners)):
            entries[f"{_OWNER}{i}"] = _as_bytes(json.dumps(owner if owner.layout else owner[:-1]))
    for name, value in entries.items():
        if isinstance(value, keras.Variable):
            chunks.save(store, name, value)
        else:
            store[name] = value


def with_fingerprints(owners: Sequence[Owner]) -> list[Owner]:
    return [
        x if isinstance(x.key, str) else x._replace(key=chunks.fingerprint(x.key)) for x in owners
    ]


def read(entries: dict[str, np.ndarray], kind: str) -> Snapshot:
    """Takes `entries` apart. Raises unless an optimizer of this `kind` wrote them."""
    if not entries.keys() >= {"format_version", "kind", "is_built"}:
        problem = (
            "the file's optimizer state was not written by keras_opt. To continue a run of a stock "
            "Keras optimizer, use its twin in `keras_opt.optimizers`. If `compile` had put "
            "Keras's loss scaler around a keras_opt optimizer, call "
            "`keras.config.set_dtype_policy('mixed_float16')` before you load"
        )
        raise Mismatch(kind, problem)
    try:
        return _read(entries, kind)
    except (KeyError, TypeError, RecursionError, UnicodeError, json.JSONDecodeError) as error:
        raise Damaged(kind, f"the file is damaged ({error!r:.100})") from None


def _read(entries: dict[str, np.ndarray], kind: str) -> Snapshot:
    check_version(_as_count(entries.pop("format_version")), "file")
    if (saved_kind := _as_text(entries.pop("kind"))) != kind:
        raise Mismatch(kind, f"the file holds the state of a {saved_kind:.100}")
    is_built = bool(_as_count(entries.pop("is_built")))
    period = _as_count(entries.pop("accumulation_steps", np.array(0)))
    inner = _as_text(entries.pop("inner", _as_bytes("")))
    owners = None  # format 1 has none
    if "owners" in entries:
        count = _as_count(entries.pop("owners"))
        owners = [_as_owner(entries.pop(f"{_OWNER}{i}")) for i in range(count)]
    names = [name for name in entries if name.startswith(BACKUP)]
    backups = {int(name.removeprefix(BACKUP)): entries.pop(name) for name in names}
    lora = {name: entries.pop(name) for name in [*entries] if name.startswith(adapters.PREFIX)}
    return Snapshot(
        entries,
        owners,
        backups,
        adapters=lora,
        kind=kind,
        is_built=is_built,
        inner=inner,
        period=period or None,
    )


def _as_bytes(text: str) -> np.ndarray:
    """Encodes text as an array, because Keras's files hold only numbers."""
    return np.frombuffer(text.encode(), "uint8")


def _as_text(entry: np.ndarray) -> str:
    if entry.dtype != "uint8" or entry.ndim != 1:
        raise TypeError(f"{entry.dtype} values of shape {entry.shape} in place of text")
    return entry.tobytes().decode()


def _as_count(entry: np.ndarray) -> int:
    if entry.dtype.kind not in "iu" or entry.ndim or entry < 0:
        raise TypeError(f"{entry.dtype} values of shape {entry.shape} in place of a count")
    return int(entry)


def _as_owner(entry: np.ndarray) -> Owner:
    owner = Owner(*json.loads(_as_text(entry)))
    names = dict.values(owner.entries)
    is_text = all(isinstance(x, str) for x in (owner.key, owner.path, *names))
    has_layout = isinstance(owner.layout, list) and len(owner.layout) == len(Layout._fields)
    if not (
        is_text and isinstance(owner.position, int | None) and (has_layout or not owner.layout)
    ):
        raise TypeError("another text in place of a variable's description")
    return owner
