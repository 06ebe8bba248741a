"""Turns a column of any library into Arrow's values, and says which row each came from."""

import itertools
import numbers
from collections.abc import Sized
from typing import Any, NamedTuple, NoReturn, TypeAlias

import keras
import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from keras_opt._backend.id_errors import Check
from keras_opt._tables.specs import Bags

Column: TypeAlias = Any  # a list, a NumPy or Arrow array, or `Bags` of NumPy arrays

_SEQUENCES = list, tuple, set, frozenset, np.ndarray


class Cells(NamedTuple):
    """Some consecutive rows of one column."""

    name: str
    first_row: int
    values: pa.Array  # flat
    lengths: np.ndarray | None = None  # for a column of lists, the number of values in each row
    weights: np.ndarray | None = None
    is_mixed: bool = False  # whether numbers stood among text. They are text now

    def refuse(self, position: int, problem: str) -> NoReturn:
        """`position` is that of the value at fault."""
        row = position
        if self.lengths is not None:
            row = int(np.searchsorted(np.cumsum(self.lengths), position, "right"))
        value = self.values[position].as_py()
        what = "a missing value" if value is None else f"{value!r:.60}"
        raise ValueError(f"Row {self.first_row + row} of {self.name} has {what}. {problem}")

    def refuse_any(self, is_bad: Any, problem: str) -> None:
        if not isinstance(is_bad, np.ndarray):
            is_bad = is_bad.fill_null(False).to_numpy(zero_copy_only=False)
        if is_bad.any():
            self.refuse(int(is_bad.argmax()), problem)

    def refuse_type(self, problem: str) -> NoReturn:
        self.refuse(max(pc.index(self.values.is_valid(), True).as_py(), 0), problem)


def as_column(name: str, given: Any) -> Column:
    """A form that has a length and can be cut by rows. Python's objects stay as they are."""
    if isinstance(given, Bags):
        return _checked_bags(name, given)
    if hasattr(given, "to_arrow"):  # polars
        try:
            given = given.to_arrow()
        except pa.ArrowInvalid as error:
            raise ValueError(
                f"{name} has the type {given.dtype}, which Arrow lacks. Cast it to Int64 or String."
            ) from error
    elif hasattr(given, "iloc"):  # pandas
        is_plain = given.ndim > 1 or isinstance(given.dtype, np.dtype)
        given = given.to_numpy() if is_plain or _has_mixed_categories(given) else pa.array(given)
    elif keras.ops.is_tensor(given):
        given = keras.ops.convert_to_numpy(given)
    if isinstance(given, pa.Array | pa.ChunkedArray | list):
        return given
    if isinstance(given, np.ndarray) and given.ndim:
        return given.tolist() if given.dtype == object or np.ma.is_masked(given) else given
    if isinstance(given, str | bytes | dict | set | np.ndarray) or not isinstance(given, Sized):
        raise ValueError(
            f"{name} must be a column, with a value for each row. Received: {given!r:.60}."
        )
    return list(given)  # type: ignore[call-overload]


def _has_mixed_categories(series: Any) -> bool:
    return getattr(series.dtype, "categories", np.zeros(0)).dtype == object


def _checked_bags(name: str, bags: Bags) -> Bags:
    values, lengths = (
        as_column(name, bags.values),
        np.asarray(as_column(name, bags.lengths), "int64"),
    )
    weights = None if bags.weights is None else np.asarray(as_column(name, bags.weights), "float32")
    room = min(len(values), len(values if weights is None else weights))
    if lengths.min(initial=0) < 0 or lengths.sum() > room:
        raise ValueError(Check(name.strip("'")).message())
    return Bags(values, lengths, weights)


def count_of(column: Column) -> int:
    return len(column.lengths if isinstance(column, Bags) else column)


def cells_of(name: str, column: Column, rows: range, first_row: int) -> Cells:
    if isinstance(column, Bags):
        lengths = column.lengths[rows.start : rows.stop]
        start = int(column.lengths[: rows.start].sum())
        used = range(start, start + int(lengths.sum()))
        weights = None if column.weights is None else column.weights[used.start : used.stop]
        return cells_of(name, column.values, used, first_row)._replace(
            lengths=lengths, weights=weights
        )
    part = column[rows.start : rows.stop]
    if isinstance(part, list):
        return _of_objects(name, part, first_row)
    if isinstance(part, np.ndarray):
        flat = part.reshape(-1).astype(part.dtype.newbyteorder("="), copy=False)
        flat = flat.astype("float32") if flat.dtype.name in ("float16", "bfloat16") else flat
        lengths = np.full(len(part), flat.size // max(len(part), 1)) if part.ndim > 1 else None
        return Cells(name, first_row, pa.array(flat, from_pandas=True), lengths)
    return _of_arrow(name, part, first_row)


def _of_arrow(name: str, part: Any, first_row: int) -> Cells:
    values, lengths = _plain(part), None
    if is_list(values):
        lengths = pc.list_value_length(values).fill_null(0).to_numpy()
        values = _plain(values.flatten())
    return Cells(name, first_row, values, lengths)


def is_list(values: pa.Array) -> bool:
    return hasattr(values, "value_lengths")


def _plain(values: Any) -> pa.Array:
    """In one piece, with no dictionary, and with null for NaN."""
    values = values.combine_chunks() if isinstance(values, pa.ChunkedArray) else values
    if pa.types.is_dictionary(values.type):
        values = _plain(values.dictionary).take(values.indices)
    if pa.types.is_string_view(values.type):
        values = values.cast(pa.large_string())
    if pa.types.is_floating(values.type):
        values = values.cast(pa.float32()) if values.type == pa.float16() else values
        values = pc.if_else(pc.is_nan(values), None, values)
    return values


def _of_objects(name: str, cells: list[Any], first_row: int) -> Cells:
    lengths, kinds = None, set(map(type, cells))
    if any(issubclass(kind, _SEQUENCES) for kind in kinds):
        if not all(issubclass(kind, _SEQUENCES) for kind in kinds):
            cells = [
                x if isinstance(x, _SEQUENCES) else () if _is_missing(x) else [x] for x in cells
            ]
        lengths = np.fromiter(map(len, cells), "int64", len(cells))
        if kinds == {np.ndarray} and len({x.dtype for x in cells if len(x)}) == 1:
            flat = np.concatenate([x for x in cells if len(x)])
            if flat.ndim == 1:
                inner = cells_of(name, as_column(name, flat), range(len(flat)), first_row)
                return inner._replace(lengths=lengths)
        cells = list(itertools.chain.from_iterable(cells))
    if lengths is not None and cells and isinstance(cells[0], np.ndarray):
        cells = [x.tolist() for x in cells]
    try:
        return Cells(name, first_row, _plain(pa.array(cells, from_pandas=True)), lengths)
    except (pa.ArrowException, OverflowError):  # several types, or integers past int64
        text = pa.array([None if _is_missing(x) else _as_text(x) for x in cells], pa.large_string())
        return Cells(name, first_row, text, lengths, is_mixed=True)


def _is_missing(value: object) -> bool:
    """Whether it is None, NaN, or pandas's marker."""
    is_nan = isinstance(value, float | np.floating) and value != value
    return value is None or is_nan or type(value).__name__ == "NAType"


def _as_text(value: object) -> str:
    if isinstance(value, bytes):
        return value.decode(errors="backslashreplace")
    return str(int(value)) if isinstance(value, numbers.Integral) else str(value)
