"""Reads a dataset's columns, in parts, into `Examples`. Nothing imports it before it is needed."""

import dataclasses
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Any

import numpy as np
import pyarrow as pa

from keras_opt import _checks
from keras_opt._tables import ids
from keras_opt._tables.cells import Cells, Column, as_column, cells_of, count_of, is_list
from keras_opt._tables.examples import Examples, Key, Lists, joined
from keras_opt._tables.meaning import HASHED, ROWS
from keras_opt._tables.numbers import numbers_of
from keras_opt._tables.specs import Feature, Table

ROWS_AT_ONCE = 1 << 15  # bounds the temporaries of a conversion


@dataclasses.dataclass
class Converter:
    tables: Mapping[str, Table]
    features: Mapping[str, Feature]
    kinds: dict[str, str]  # what each table's ids are. The first of them settle HASHED
    raises: bool  # for an id that is out of range
    listed: dict[str, bool] = dataclasses.field(default_factory=dict)  # whether a feature had lists
    seen: dict[str, str] = dataclasses.field(default_factory=dict)  # as in `Meaning`

    def rows(self, table: str, cells: Cells) -> np.ndarray:
        rows = self.tables[table].rows
        if self.kinds.get(table, ROWS) == ROWS:
            return ids.checked_rows(cells, rows, self.raises)
        if (kind := ids.kind_of(cells)) != HASHED:
            self.seen.setdefault(table, kind)
        if self.kinds[table] == HASHED:
            self.kinds[table] = kind
        return ids.hashed_rows(cells, rows, self.kinds[table])

    def column(self, key: Key, column: Column, rows: range, first_row: int) -> np.ndarray | Lists:
        cells = cells_of(str(key), column, rows, first_row)
        is_feature = key.argument == "x" and key.name in self.features
        if is_feature and not (is_list(cells.values) or getattr(column, "ndim", 1) > 2):
            return self._lists(str(key.name), cells)
        if is_feature and is_list(cells.values):
            cells.refuse_type("A feature has one id or one list for each example, and not more.")
        array = (
            self.rows(self.features[str(key.name)].table, cells)
            if is_feature
            else numbers_of(cells)
        )
        return (
            array.reshape(len(rows), *column.shape[1:]) if isinstance(column, np.ndarray) else array
        )

    def _lists(self, name: str, cells: Cells) -> Lists:
        feature, lengths = self.features[name], cells.lengths
        if lengths is not None or cells.values.null_count < len(cells.values):
            self.listed[name] = self.listed.get(name, False) or lengths is not None
        if cells.weights is not None:
            cells.refuse_any(~np.isfinite(cells.weights), "Its weight is not finite.")
        lengths = (
            np.ones(len(cells.values), "int32") if lengths is None else lengths.astype("int32")
        )
        lists = Lists(self.rows(feature.table, cells), lengths, cells.weights)
        if cells.lengths is None and (feature.combiner or feature.max_length):
            ids.refuse_joined_lists(cells)
        if (is_padding := lists.values == ids.PADDING).any():
            lists = lists.only(~is_padding) if feature.combiner else lists.without_padding_at_ends()
        return lists.last(feature.max_length) if feature.max_length else lists


class Source:
    """Columns in memory are one part. An Arrow dataset has one for each row group."""

    def __init__(self, x: Any, targets: Mapping[Key, object], converter: Converter) -> None:
        self.converter, self.is_streamed = converter, hasattr(x, "get_fragments")
        self._schema = x.schema if self.is_streamed else None
        given: Mapping[str, Any] = _stored_columns(x.schema) if self.is_streamed else _by_name(x)
        named = {
            key: _checks.known("column", y, given)
            for key, y in targets.items()
            if isinstance(y, str)
        }
        columns = {Key("x", name): x for name, x in given.items() if name not in named.values()}
        columns |= {key: given[name] for key, name in named.items()}
        if missing := [name for name in converter.features if Key("x", name) not in columns]:
            raise ValueError(
                f"`x` lacks the feature {_checks.listed(missing)}. It has {_checks.listed(given)}."
            )
        others = {key: y for key, y in targets.items() if key not in named}
        self._stored, in_memory = (columns, others) if self.is_streamed else ({}, columns | others)
        _check_indexes(in_memory)
        self._columns = {key: as_column(str(key), column) for key, column in in_memory.items()}
        counts = {str(key): count_of(column) for key, column in self._columns.items()}
        parts = [*_parts_of(x)] if self.is_streamed else []
        self._fragments = [fragment for fragment, size in parts if size]
        self.sizes = [size for _, size in parts if size]
        count = _common_count(({"`x`": sum(self.sizes)} if self.is_streamed else {}) | counts)
        self.sizes = self.sizes or [count]

    def read(self, part: int) -> Examples:
        start, size = sum(self.sizes[:part]), self.sizes[part]
        found: dict[Key, np.ndarray | Lists] = {}
        if self._stored:
            table = self._fragments[part].to_table(self._schema, [*{*self._stored.values()}])
            for key, name in self._stored.items():
                found |= self._converted(key, table[name], range(size), start)
        for key, column in self._columns.items():
            found |= self._converted(key, column, range(start, start + size), start)
        return found

    def _converted(self, key: Key, column: Column, rows: range, first_row: int) -> Examples:
        """`first_row` is the number of the first of `rows` in the whole dataset."""
        pieces = [
            self.converter.column(key, column, rows[i : i + ROWS_AT_ONCE], first_row + i)
            for i in range(0, len(rows), ROWS_AT_ONCE)
        ]
        return joined([{key: piece} for piece in pieces])


def rows_of(converter: Converter, table: str, given: Any) -> np.ndarray:
    """Keeps the shape of `given`. Lists that differ in length are padded."""
    if isinstance(given, str | bytes | int | np.generic):
        return rows_of(converter, table, [given])[0]
    column = as_column("`ids`", given)
    cells = cells_of("`ids`", column, range(count_of(column)), 0)
    rows = converter.rows(table, cells)
    if cells.lengths is None or isinstance(column, np.ndarray):
        return rows.reshape(getattr(column, "shape", -1))
    return Lists(rows, cells.lengths).padded(int(cells.lengths.max(initial=0)))


def _parts_of(dataset: Any) -> Iterator[tuple[Any, int]]:
    """Each fragment with its number of rows. A row group's `count_rows` may be that of its file."""
    for fragment in dataset.get_fragments():
        if hasattr(fragment, "row_groups"):
            yield from ((x, x.row_groups[0].num_rows) for x in fragment.split_by_row_group())
        else:
            yield fragment, fragment.count_rows()


def _stored_columns(schema: pa.Schema) -> dict[str, str]:
    """Leaves out the index that pandas writes into a file."""
    names = [name for name in schema.names if not name.startswith("__index_level_")]
    return dict(zip(_clean(names), names, strict=True))


def _by_name(x: Any) -> dict[str, Any]:
    x = x.to_dict() if hasattr(x, "get_columns") else x  # polars
    x = x.to_arrow() if hasattr(x, "to_arrow") else x
    if isinstance(x, pa.Table | pa.RecordBatch):
        return {name: x[stored] for name, stored in _stored_columns(x.schema).items()}
    names = getattr(x, "column_names", None) or (x.keys() if hasattr(x, "keys") else None)
    if names is None:
        raise ValueError(
            "`x` must be a data frame, an Arrow table or dataset, or a dict from names to columns. "
            f"Received: a {type(x).__name__}. For files, pass `pyarrow.dataset.dataset(path)`. "
            "For a lazy frame, call `collect()`."
        )
    return dict(zip(_clean(names), (x[name] for name in names), strict=True))


def _clean(names: Iterable[object]) -> list[str]:
    """A file's header may have spaces after its commas, and a byte order mark."""
    clean = [str(name).strip("\ufeff \t\r\n") for name in names]
    if len(set(clean)) < len(clean):
        twice = (name for name in clean if clean.count(name) > 1)
        raise ValueError(f"`x` has several columns named {_checks.listed(twice)}. Keep one.")
    return clean


def _check_indexes(columns: Mapping[Key, Any]) -> None:
    indexed: Sequence[tuple[Key, Any]] = [
        (key, x.index) for key, x in columns.items() if hasattr(x, "iloc")
    ]
    for key, index in indexed[1:]:
        first, expected = indexed[0]
        if len(index) == len(expected) and not index.equals(expected):
            row = int(np.argmax(index.to_numpy() != expected.to_numpy()))
            raise ValueError(
                f"Row {row} has the index {expected[row]} in {first} and {index[row]} in {key}, so "
                "they may be of different examples. To pair them by index, pass "
                "`column.loc[x.index]`. To pair them by position, pass `column.to_numpy()`."
            )


def _common_count(counts: Mapping[str, int]) -> int:
    (first, count), *others = counts.items()
    for name, own in others:
        if own != count:
            raise ValueError(
                f"All columns must be equally long. Received: {count} examples in {first}, and "
                f"{own} in {name}."
            )
    if not count:
        raise ValueError("`x` has no examples.")
    return count
