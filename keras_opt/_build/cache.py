"""Reads and writes small cache files: GPU kernels, and markers of checks that have passed."""

import contextlib
import hashlib

from keras_opt._build.compiler import (
    HASH_LENGTH,
    cache_folder,
    cached_content,
    can_keep_files,
    place_sealed,
    prune,
    scratch_in,
)

_KEPT = 1024  # the maximum number of files of each kind


def digest(*parts: object) -> str:
    return hashlib.sha256(repr(parts).encode()).hexdigest()[:HASH_LENGTH]


def read(name: str) -> bytes | None:
    """The file's content, or None if it is missing, damaged or not trusted."""
    return cached_content(cache_folder() / name)


def write(name: str, content: bytes) -> None:
    """Writes a file named "<kind>-...". I/O errors are ignored, as a miss only costs time."""
    folder = cache_folder()
    if not can_keep_files(folder):
        return
    with contextlib.suppress(OSError):
        with scratch_in(folder) as scratch:
            path = scratch / name
            path.write_bytes(content)
            place_sealed(path, folder)
        prune(folder, f"{name.partition('-')[0]}-*", path.suffix, _KEPT)
