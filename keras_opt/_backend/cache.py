"""Small files in the cache: GPU kernels, and the marks of checks that were passed."""

import contextlib
import hashlib
import tempfile
from pathlib import Path

from keras_opt._backend.compiler import (
    HASH_LENGTH,
    SCRATCH,
    cache_folder,
    prune,
    seal,
    sealed_content,
)

_KEPT = 1024  # of each kind


def digest(*parts: object) -> str:
    return hashlib.sha256(repr(parts).encode()).hexdigest()[:HASH_LENGTH]


def read(name: str) -> bytes | None:
    """None if the file is missing or damaged."""
    return sealed_content(cache_folder() / name)


def write(name: str, content: bytes) -> None:
    """`name` begins with its kind and a hyphen. A cache that cannot be written only costs time."""
    folder = cache_folder()
    with contextlib.suppress(OSError):
        folder.mkdir(parents=True, exist_ok=True)
        with tempfile.TemporaryDirectory(dir=folder, prefix=SCRATCH) as scratch:
            path = Path(scratch, name)
            path.write_bytes(content)
            seal(path)
            path.replace(folder / name)
        prune(folder, f"{name.partition('-')[0]}-*", path.suffix, _KEPT)
