"""Converts list, NumPy, pandas and Arrow columns to arrays, without importing pandas or Arrow."""

import itertools
import numbers as number_types
from collections.abc import Mapping
from typing import Any

import keras
import numpy as np

from keras_opt._backend.id_errors import Check, check_id_range
from keras_opt._tables.embedding_tables import EmbeddingTables
from keras_opt._tables.specs import Bags

_SEQUENCES = (list, tuple, np.ndarray)


def by_name(x: Any) -> dict[str, object]:
    names = getattr(x, "column_names", None) or (x.keys() if hasattr(x, "keys") else None)
    if names is None:
        raise ValueError(
            "`x` must be a data frame, an Arrow table, or a dict from names to columns. "
            f"Received: a {type(x).__name__}."
        )
    return {name: x[name] for name in names}


def numbers(name: str, column: object) -> np.ndarray:
    array = np.asarray(column)
    if array.dtype == object:
        array = np.array(array.tolist())
    if array.dtype.kind not in "biuf":
        raise ValueError(
            f"The column '{name}' is not a feature of the layer, so it must hold numbers. "
            f"Received: {array.flat[0]!r}. Leave it out of `x`, or make it a hashed feature."
        )
    return array.astype(keras.config.floatx()) if array.dtype == "float64" else array


def targets(name: str, y: object) -> object:
    if isinstance(y, str):
        raise ValueError(f"`{name}` takes a column, not its name. Pass `x[{y!r}]`.")
    if isinstance(y, Mapping):
        return {key: numbers(key, column) for key, column in y.items()}
    return tuple(numbers(name, each) for each in y) if isinstance(y, tuple) else numbers(name, y)


def ids(name: str, column: object, layer: EmbeddingTables, is_hashed: bool) -> np.ndarray | Bags:
    """Converts a column to int32 row indices of the feature's table, with -1 where missing."""
    feature = layer.features[name]
    table, given = layer.table(feature.table), _flattened(name, column)
    values = given.values if isinstance(given, Bags) else given
    values, is_missing = _without_missing(values)
    rows = np.full(is_missing.shape, -1, "int32")
    if is_hashed:
        rows[~is_missing] = _hashed(name, values, table.shape[0])
    elif values.size:
        values = _integers(name, values)
        lowest, highest = int(values.min()), int(values.max())
        if layer.bad_ids == "raise":
            check_id_range(0 if lowest == -1 else lowest, highest, table.path, table.shape[0])
        is_inside = (values >= -1) & (values < table.shape[0])
        rows[~is_missing] = np.where(is_inside, values, table.shape[0])
    if not isinstance(given, Bags):
        return rows
    if feature.combiner:
        return Bags(rows, given.lengths, given.weights)
    padded = np.full((len(given.lengths), given.lengths.max(initial=1)), -1, "int32")
    padded[np.arange(padded.shape[1]) < given.lengths[:, None]] = rows
    return padded


def _flattened(name: str, column: Any) -> np.ndarray | Bags:
    if isinstance(column, Bags):
        values, lengths = _array(column.values), np.asarray(column.lengths, "int64")
        if lengths.min(initial=0) < 0 or lengths.sum() > len(values):
            raise ValueError(Check(name).message())
        used = slice(lengths.sum())
        weights = None if column.weights is None else np.asarray(column.weights, "float32")[used]
        return Bags(values[used], lengths.astype("int32"), weights)
    if hasattr(column, "combine_chunks"):
        column = column.combine_chunks()
    if hasattr(column, "value_lengths"):  # an Arrow list column
        lengths = np.asarray(column.value_lengths().fill_null(0), "int32")
        return Bags(_array(column.flatten()), lengths)
    array = _array(column)
    if array.dtype != object or not any(isinstance(x, _SEQUENCES) for x in array.flat):
        return array
    bags = [x if isinstance(x, _SEQUENCES) else [] if _is_missing(x) else [x] for x in array]
    values = _array(list(itertools.chain.from_iterable(bags)))
    return Bags(values, np.array([len(bag) for bag in bags], "int32"))


def _array(column: Any) -> np.ndarray:
    """Converts a column to an array, of Python objects if it has missing values.

    Otherwise NumPy would convert 64-bit ids to floats, and lose their last digits.
    """
    if getattr(column, "null_count", 0):
        column = column.to_pylist()
    elif hasattr(column, "isna") and column.isna().any():
        column = column.astype(object).tolist()
    if isinstance(column, list | tuple):
        return np.fromiter(column, object, len(column))
    return np.asarray(keras.ops.convert_to_numpy(column) if keras.ops.is_tensor(column) else column)


def _is_missing(value: object) -> bool:
    """Whether `value` is None, NaN, or one of pandas's markers for a missing value."""
    return value is None or type(value).__name__ == "NAType" or value != value


def _without_missing(values: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Returns the values that are present as a vector, and a mask of the missing ones."""
    if values.dtype == object:
        is_missing = np.array([_is_missing(x) for x in values.flat], bool).reshape(values.shape)
    else:
        is_missing = values != values
    return values[~is_missing], is_missing


def _is_whole(value: object) -> bool:
    return isinstance(value, number_types.Real) and value % 1 == 0


def _integers(name: str, values: np.ndarray) -> np.ndarray:
    if values.dtype.kind in "iub":
        return values if values.dtype == "uint64" else values.astype("int64", copy=False)
    if (odd := next((x for x in values.tolist() if not _is_whole(x)), None)) is not None:
        raise ValueError(
            f"The ids of '{name}' must be integers. Received: {odd!r}. For strings, name the "
            "feature in `hashed`."
        )
    return values.clip(-(2**62), 2**62).astype("int64")


def _hashed(name: str, values: np.ndarray, rows: int) -> np.ndarray:
    import xxhash  # imported late, so that only users of hashing pay for the import

    def row_of(value: Any) -> int:
        if isinstance(value, str):
            value = value.encode()
        elif _is_whole(value) and -(2**63) <= value < 2**64:
            value = (int(value) % 2**64).to_bytes(8, "little")
        elif not isinstance(value, bytes):
            raise ValueError(
                f"The hashed feature '{name}' must hold strings or integers of up to 64 bits. "
                f"Received: {value!r}."
            )
        return xxhash.xxh3_64_intdigest(value) % rows

    listed = values.tolist()
    known = {value: row_of(value) for value in set(listed)}
    return np.array([known[value] for value in listed], "int32")
