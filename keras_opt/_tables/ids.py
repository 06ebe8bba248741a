"""Turns a feature's cells into rows of its table, by checking them or by hashing them."""

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import xxhash

from keras_opt._tables.cells import Cells
from keras_opt._tables.meaning import HASHED, INTEGERS, TEXT

PADDING = -1

# An integer as a program writes it, also after a detour through floats. "007" is not one.
_INTEGER = r"^\s*(0|-?[1-9]\d{0,19})(\.0+)?\s*$"
_ROUNDED_FLOAT = r"^\s*-?(\d(\.\d+)?[eE]\+\d+|(90[1-9]\d{13}|9[1-9]\d{14}|\d{17,})\.0+)\s*$"
_FRACTION = r"^-?\d+\.\d*[1-9]\d*$"
_LIST_AS_TEXT = r"""(?s)^\s*(\[\s*\]|[\[({]\s*(['"]|-?\d|np\.).*[\])}])\s*$"""
_JOINED = r"[|,;\t]|^\s*\d+( +\d+)+\s*$"
_LOST_DIGITS = (
    "A float cannot hold an id this long, so its last digits are lost. One missing value makes "
    'pandas read integers as floats: read the column with dtype="Int64".'
)


def is_text(values: pa.Array) -> bool:
    return pa.types.is_string(values.type) or pa.types.is_large_string(values.type)


def _is_bytes(values: pa.Array) -> bool:
    kind = values.type
    return (
        pa.types.is_binary(kind)
        or pa.types.is_large_binary(kind)
        or pa.types.is_fixed_size_binary(kind)
    )


def kind_of(cells: Cells) -> str:
    """How a table hashes, if these are its first ids."""
    if cells.values.null_count == len(cells.values):
        return HASHED
    return (
        TEXT
        if (is_text(cells.values) or _is_bytes(cells.values)) and not cells.is_mixed
        else INTEGERS
    )


def checked_rows(cells: Cells, rows: int, raises: bool) -> np.ndarray:
    """For ids that are row numbers. Unless it `raises`, one that is out of range becomes `rows`."""
    if is_text(cells.values):
        _check_text(cells, cells.values.unique())
        text = pc.if_else(pc.equal(cells.values, ""), None, cells.values)
        cells.refuse_any(
            pc.invert(pc.match_substring_regex(text, _INTEGER)),
            "Ids must be integers. For text, make the table with `hashed=True`.",
        )
        ids = pc.utf8_trim_whitespace(text).cast(pa.float64()).fill_null(PADDING).to_numpy()
    else:
        ids = _integers(cells, "Ids must be integers.").cast(pa.float64(), safe=False)
        ids = ids.fill_null(PADDING).to_numpy()
    is_outside = (ids < PADDING) | (ids >= rows)
    if raises:
        cells.refuse_any(
            is_outside,
            f"That is out of range for its table, which has {rows} rows. Map the ids into "
            f"[0, {rows}), or make the table larger or `hashed`.",
        )
    return np.where(is_outside, rows, ids).astype("int32")


def hashed_rows(cells: Cells, rows: int, kind: str) -> np.ndarray:
    if is_text(cells.values) or _is_bytes(cells.values):
        encoded = cells.values.dictionary_encode()
        if is_text(cells.values):
            _check_text(cells, encoded.dictionary)
        return _of_text(encoded, rows, kind)
    ids = _integers(cells, "A hashed feature must hold strings or integers of up to 64 bits.")
    if pa.types.is_signed_integer(ids.type):
        ids = pc.if_else(pc.equal(ids, PADDING), None, ids)
    if kind == TEXT:
        return _of_text(ids.cast(pa.large_string()).dictionary_encode(), rows, kind)
    found = _of_integers(ids.fill_null(0).to_numpy().astype("uint64"), rows)
    return np.where(ids.is_valid().to_numpy(zero_copy_only=False), found, np.int32(PADDING))


def _integers(cells: Cells, problem: str) -> pa.Array:
    values = cells.values
    if pa.types.is_floating(values.type):
        cells.refuse_any(pc.or_(pc.not_equal(values, pc.floor(values)), pc.is_inf(values)), problem)
        exact = 2.0 ** (53 if values.type == pa.float64() else 24)
        cells.refuse_any(pc.greater_equal(pc.abs(values), exact), _LOST_DIGITS)
    elif pa.types.is_decimal(values.type):
        cells.refuse_any(pc.not_equal(values, pc.floor(values)), problem)
    elif pa.types.is_integer(values.type):
        return values
    elif values.null_count < len(values) and not pa.types.is_boolean(values.type):
        cells.refuse_type(problem)
    return (
        values.cast(pa.int64())
        if values.null_count < len(values)
        else pa.nulls(len(values), pa.int64())
    )


def refuse_joined_lists(cells: Cells) -> None:
    """For a feature of lists, whose column has one value in each row."""
    if is_text(cells.values):
        cells.refuse_any(
            pc.match_substring_regex(cells.values, _JOINED),
            "The feature takes lists, and that looks like several ids in one text. Split it, with "
            '`column.str.split("|")` for example. If it is one id, put it in a list.',
        )


def _check_text(cells: Cells, distinct: pa.Array) -> None:
    problems = {_ROUNDED_FLOAT: _LOST_DIGITS}
    if cells.lengths is None:
        problems[_LIST_AS_TEXT] = (
            "That is a list written as text, as in a CSV file. Parse the column into lists, with "
            "`ast.literal_eval` for example, or keep the data as Parquet."
        )
    if cells.is_mixed:
        problems[_FRACTION] = "Ids must be strings or integers."
    for pattern, problem in problems.items():
        if pc.any(pc.match_substring_regex(distinct, pattern)).as_py():
            cells.refuse_any(pc.match_substring_regex(cells.values, pattern), problem)


def _of_text(encoded: pa.DictionaryArray, rows: int, kind: str) -> np.ndarray:
    distinct = encoded.dictionary.cast(pa.large_binary())
    digests = map(xxhash.xxh3_64_intdigest, distinct.to_pylist())
    found = (np.fromiter(digests, "uint64", len(distinct)) % np.uint64(rows)).astype("int32")
    is_empty = pc.equal(distinct, b"")  # such a cell is missing, as it is to pandas
    found[is_empty.to_numpy(zero_copy_only=False)] = PADDING
    if kind == INTEGERS:
        is_integer = pc.match_substring_regex(distinct, _INTEGER)
        spelt = [int(x.partition(b".")[0]) for x in distinct.filter(is_integer).to_pylist()]
        places = np.flatnonzero(is_integer.to_numpy(zero_copy_only=False))
        fits = np.array([-(2**63) <= x < 2**64 for x in spelt], bool)
        own = _of_integers(np.array([x % 2**64 for x in spelt], "uint64"), rows)
        own[[x == PADDING for x in spelt]] = PADDING
        found[places[fits]] = own[fits]
    return np.append(found, np.int32(PADDING))[encoded.indices.fill_null(-1).to_numpy()]


def _of_integers(ids: np.ndarray, rows: int) -> np.ndarray:
    """Yann Collet's XXH3 of each id's 8 little-endian bytes. `xxhash` takes one at a time."""

    def rotated(x: np.ndarray, bits: int) -> np.ndarray:
        return (x << np.uint64(bits)) | (x >> np.uint64(64 - bits))

    prime, secret = (
        np.uint64(0x9FB21C651E98DF25),
        np.uint64(0x1CAD21F72C81017C ^ 0xDB979083E96DD4DE),
    )
    h = rotated(ids, 32) ^ secret
    h ^= rotated(h, 49) ^ rotated(h, 24)
    h *= prime
    h ^= (h >> np.uint64(35)) + np.uint64(8)
    h *= prime
    h ^= h >> np.uint64(28)
    return (h % np.uint64(rows)).astype("int32")
