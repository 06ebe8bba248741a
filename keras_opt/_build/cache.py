"""Reads and writes small cache files: GPU kernels, and markers of checks that have passed."""

import contextlib
import hashlib
import tempfile
from pathlib import Path

from keras_opt._build.compiler import (
    HASH_LENGTH,
    SCRATCH,
    cache_folder,
    prune,
    seal,
    sealed_content,
)

_KEPT = 1024  # the maximum number of files of each kind


def digest(*parts: object) -> str:
    return hashlib.sha256(repr(parts).encode()).hexdigest()[:HASH_LENGTH]


def read(name: str) -> bytes | None:
    """The file's content, or None if it is missing or damaged."""
    return sealed_content(cache_folder() / name)


def write(name: str, content: bytes) -> None:
    """Writes a file named "<kind>-...". I/O errors are ignored, as a miss only costs time."""
    folder = cache_folder()
    with contextlib.suppress(OSError):
        folder.mkdir(parents=True, exist_ok=True)
        with tempfile.TemporaryDirectory(dir=folder, prefix=SCRATCH) as scratch:
            path = Path(scratch, name)
            path.write_bytes(content)
            seal(path)
            path.replace(folder / name)
        prune(folder, f"{name.partition('-')[0]}-*", path.suffix, _KEPT)
