"""The same data gives the same rows however it comes, or an error with its column and row."""

import decimal
import io

import hypothesis
import hypothesis.strategies as st
import numpy as np
import pandas as pd
import pyarrow as pa
import pytest
import xxhash

import keras_opt as ko

pytestmark = pytest.mark.once

ROWS = 100_003


def layer(combiner=None, hashed=True, **options):
    table, feature = ko.Table(ROWS, 1, hashed=hashed), ko.Feature("item", combiner, **options)
    return ko.layers.EmbeddingTables({"item": table}, {"id": feature})


def batch(tables, column, **options):
    return ko.TableDataset(tables, {"id": column}, batch_size=1000, **options)[0]["id"]


def bags(tables, column):
    found = batch(tables, column)
    return [bag.tolist() for bag in np.split(found.values, np.cumsum(found.lengths))[:-1]]


def xxh3(value):
    data = value.encode() if isinstance(value, str) else (value % 2**64).to_bytes(8, "little")
    return xxhash.xxh3_64_intdigest(data) % ROWS


class Frame:
    """All that is used of polars."""

    def __init__(self, held):
        self.to_arrow = lambda: held


def from_csv(text, **options):
    return pd.read_csv(io.StringIO(text), **options)


@hypothesis.given(st.lists(st.integers(-(2**63), 2**64 - 1).filter(lambda x: x != -1), min_size=1))
def test_an_integer_and_its_text_are_hashed_as_xxhash_does_its_bytes(ids):
    tables, expected = layer(), list(map(xxh3, ids))
    assert tables.rows_of("item", ids).tolist() == expected
    assert batch(tables, list(map(str, ids))).tolist() == expected


@pytest.mark.parametrize("hashed", [False, True])
@pytest.mark.parametrize(
    "column",
    [
        [7, None, 1001],
        [7, -1, "1001"],
        [7.0, np.nan, 1001.0],
        ["7", "", " 1001"],
        ["7.0", None, "1001.0"],
        [decimal.Decimal(7), None, decimal.Decimal(1001)],
        np.array([7, -1, 1001], ">i4"),
        np.ma.array([7, 0, 1001], mask=[0, 1, 0]),
        pd.Series([7, pd.NA, 1001], dtype="Int64"),
        pd.Series([7, pd.NA, "1001"], dtype=object),
        pd.Series([7, None, 1001], dtype="category"),
        pd.Series(["7", None, "1001"], dtype="category"),
        pa.chunked_array([[7], [None, 1001]]),
        Frame(pa.array(["7", None, "1001"], pa.string_view())),
    ],
)
def test_ids_keep_their_rows_in_every_form(column, hashed):
    expected = [xxh3(7), -1, xxh3(1001)] if hashed else [7, -1, 1001]
    assert batch(layer(hashed=hashed), column).tolist() == expected


def test_text_that_is_no_plain_integer_stays_text():
    names = ["007", "guest", "[deleted]", "1e5", "3.5"]
    assert batch(layer(), names).tolist() == list(map(xxh3, names))


def test_bytes_get_the_rows_of_their_text():
    assert batch(layer(), [b"7", b"", b"guest"]).tolist() == [xxh3(7), -1, xxh3("guest")]


def test_a_table_that_a_dataset_marks_hashes_as_its_first_ids_came():
    tables = layer(hashed=False)
    first = batch(tables, ["1001", "guest"], hashed=["id"]).tolist()
    assert first == [xxh3("1001"), xxh3("guest")]
    assert (tables.tables["item"].hashed, batch(tables, [1001]).tolist()) == (True, first[:1])


@pytest.mark.parametrize(
    "column",
    [
        [[2**40, 5], [6], None],
        [(2**40, None, 5), 6, np.nan],
        np.array([[2**40, 5], [6, -1], [-1, -1]]),
        pd.Series([np.array([2**40, 5]), np.array([6]), np.array([])]),
        pa.array([[], [2**40, 5], [6], None], pa.large_list(pa.int64()))[1:],
        ko.Bags([2**40, 5, 6, 0], [2, 1, 0]),
    ],
)
def test_lists_keep_their_rows_in_every_form(column):
    assert bags(layer("mean"), column) == [[xxh3(2**40), xxh3(5)], [xxh3(6)], []]


def test_a_word_among_lists_is_one_id():
    assert bags(layer("sum"), [["a"], "bc"]) == [[xxh3("a")], [xxh3("bc")]]
    assert bags(layer("sum"), [["Smith, J."]]) == [[xxh3("Smith, J.")]]


def test_a_list_keeps_its_last_ids():
    column = np.array([[1, 2, 3, -1], [4, -1, -1, -1]])
    assert batch(layer(hashed=False, max_length=2), column).tolist() == [[2, 3], [4, -1]]


def test_a_long_column_is_read_in_pieces_and_names_the_right_row():
    ids = [[n % 9, 1] for n in range(70_000)]
    data = ko.TableDataset(layer("sum", hashed=False), {"id": ids}, batch_size=1)
    assert data[69_999]["id"].values[:2].tolist() == ids[-1]
    with pytest.raises(ValueError, match=r"Row 70000 of 'id' has 0\.5"):
        batch(layer("sum"), [*ids, [1, 0.5]])


def test_a_frame_may_come_from_a_file_as_people_save_it():
    frame = from_csv("\ufeffprice, id, click\n 9.5, 3,1\n2, 4,0\n", dtype=str)
    for x in (frame, Frame(pa.Table.from_pandas(frame, preserve_index=True))):
        found, y = ko.TableDataset(layer(hashed=False), x, "click")[0]
        assert {name: x.tolist() for name, x in found.items()} == {"price": [9.5, 2], "id": [3, 4]}
        assert y.tolist() == [1, 0]


@pytest.mark.parametrize(
    ("columns", "message"),
    [
        ({"id": [5, None, 2.0**60]}, "Row 2 of 'id'.*float"),
        ({"id": np.float32([1, 2, 2**25])}, "Row 2 of 'id'.*float"),
        ({"id": ["a", "1.2345678901234568e+18", "b"]}, "Row 1 of 'id'.*float"),
        ({"id": [None, "['a', 'b']", "[]"]}, "Row 1 of 'id'.*list written as text"),
        ({"id": ["Drama", "Action|Comedy", None]}, "Row 1 of 'id'.*several ids in one text"),
        ({"id": ["4", "5", "4 5 6"]}, "Row 2 of 'id'.*several ids in one text"),
        ({"id": ["a", 0.5, "b"]}, "Row 1 of 'id'.*strings or integers"),
        ({"id": pd.date_range("2020", periods=3).to_series()}, "Row 0 of 'id'"),
        ({"year": [1995, None, 1]}, "Row 1 of 'year' has a missing value"),
        ({"year": pd.Series([1, 2, None], dtype="Int64")}, "Row 2 of 'year' has a missing value"),
        ({"price": ["9.99", "1", "#DIV/0!"]}, "Row 2 of 'price' has '#DIV/0!'"),
        ({"price": [1, 1e300, 2]}, "Row 1 of 'price'.*not finite"),
        ({"vector": [[1, 2], [3], [4, 5]]}, "Row 1 of 'vector' has 1 values"),
        ({"id": pd.Series([1, 2, 3]), "y": pd.Series([0, 1, 0], [0, 2, 1])}, "Row 1 has the index"),
        ({"y": [0, np.nan, 1]}, "Row 1 of `y` has a missing value"),
    ],
)
def test_a_bad_cell_is_named_and_the_layer_stays_as_it_was(columns, message):
    tables, x = layer("sum", hashed=False), {"id": [1, 2, 3], **columns}
    before, y = tables.get_config(), x.pop("y", None)
    with pytest.raises(ValueError, match=message):
        ko.TableDataset(tables, x, y, hashed=["id"])
    assert tables.get_config() == before
