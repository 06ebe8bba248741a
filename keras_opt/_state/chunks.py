"""Reads, saves and loads a large variable in chunks of rows, to avoid a full copy in memory."""

import itertools
import math
import zlib
from collections.abc import Iterable, Iterator, Sequence
from typing import Any

import keras
import numpy as np

from keras_opt._backend import sparse, storage, tensors
from keras_opt._keras import files
from keras_opt._state import watch
from keras_opt._step import tables
from keras_opt._types import Store, Tensor, Variable

VALUES_IN_A_CHUNK = 2**20


def rows_per_chunk(shape: Sequence[int]) -> int:
    return max(VALUES_IN_A_CHUNK // max(math.prod(shape[1:]), 1), 1)


def ranges(shape: Sequence[int]) -> list[range]:
    """The rows of each chunk."""
    rows = rows_per_chunk(shape)
    return [range(start, min(start + rows, shape[0])) for start in range(0, shape[0], rows)]


def is_large(variable: Variable) -> bool:
    return len(variable.shape) > 0 and len(ranges(tuple(variable.shape))) > 1


def of(variable: Variable) -> Iterator[Tensor]:
    if not is_large(variable):
        yield tensors.read(variable)
        return
    # On TensorFlow, reading a variable copies it once anything has gathered from it.
    whole = None if tables.is_table(variable) else tensors.read(variable)
    for rows in ranges(tuple(variable.shape)):
        if whole is None:
            yield sparse.read_rows(variable, keras.ops.convert_to_tensor(as_ids(rows)))
        else:
            yield whole[rows.start : rows.stop]


def repeated(variable: Variable, times: int) -> Iterator[Tensor]:
    return itertools.chain.from_iterable(of(variable) for _ in range(times))


def fingerprint(variable: Variable, most: int | None = None) -> str:
    """A checksum of the shape and values, or of the first `most` chunks. Saved files hold it."""
    return fingerprint_of(variable.shape, itertools.islice(of(variable), most))


def fingerprint_of(shape: Sequence[int], chunks: Iterable[Tensor]) -> str:
    checksum = zlib.crc32(repr(tuple(map(int, shape))).encode())
    for chunk in chunks:
        with np.errstate(over="ignore"):
            on_host = np.ascontiguousarray(keras.ops.convert_to_numpy(chunk), "<f4")
        checksum = zlib.crc32(on_host.reshape(-1).data, checksum)
    return f"{checksum:08x}"


def as_ids(rows: range) -> np.ndarray:
    return np.arange(rows.start, rows.stop, dtype="int32" if rows.stop < 2**31 else "int64")


def save(store: Store, key: str, variable: Variable) -> None:
    shape = tuple(variable.shape)
    dataset = files.new_dataset(store, key, shape, variable.dtype) if is_large(variable) else None
    if dataset is None:
        store[key] = variable
        return
    for rows, chunk in zip(ranges(shape), of(variable), strict=True):
        dataset[rows.start : rows.stop] = keras.ops.convert_to_numpy(chunk)
    files.finish(dataset)


def load(saved: Any, variable: Variable) -> None:
    """`saved` is from `files.saved_array`, and has the variable's shape."""
    if not is_large(variable):
        tensors.assign(variable, files.rows_of(saved, slice(None)))
        return
    with watch.own_writes:  # or it would be copied, to compare the old values with the new
        for rows in ranges(tuple(variable.shape)):
            chunk = files.rows_of(saved, slice(rows.start, rows.stop))
            values = keras.ops.convert_to_tensor(chunk, variable.dtype)
            storage.overwrite_rows(variable, as_ids(rows), values)
    watch.note_replaced(variable)
