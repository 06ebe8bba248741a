"""`TableDataset`: batches from lists, pandas and Arrow."""

import keras
import numpy as np
import pandas as pd
import pyarrow as pa
import pytest

import keras_opt as ko
from tests.support import assert_close
from tests.tables import clicks
from tests.tables.clicks import HISTORY, ITEMS, PLACE, SHOWN, TARGETS, new_tables

COLUMNS = {
    "history": HISTORY,
    "shown": [0, 5, 3, None],
    "place": PLACE.tolist(),
    "price": [1.5] * 4,
}


def bags_of(batch):
    ends = np.cumsum(batch["history"].lengths)
    return [bag.tolist() for bag in np.split(batch["history"].values, ends)[:-1]]


@pytest.mark.once
@pytest.mark.parametrize(
    "form",
    [
        dict,
        pd.DataFrame,
        pa.table,
        lambda x: pa.concat_tables([pa.table(x)[:1], pa.table(x)[1:]]),
        lambda x: pa.table(x).to_pandas(types_mapper=pd.ArrowDtype),
        lambda x: {**x, "history": clicks.jagged(), "shown": SHOWN},
    ],
    ids=["lists", "pandas", "arrow", "arrow_chunks", "pandas_on_arrow", "arrays"],
)
def test_every_kind_of_column_gives_the_same_batches(form):
    data = ko.TableDataset(new_tables(), form(COLUMNS), pd.Series(TARGETS[:, 0]), batch_size=3)
    (first, y), (last, _) = data[0], data[1]
    assert (len(data), bags_of(first) + bags_of(last)) == (2, HISTORY)
    assert first["history"].values.shape == last["history"].values.shape == (64,)
    assert [*first["shown"], *last["shown"]] == SHOWN.tolist()
    assert (first["price"].tolist(), y.tolist()) == ([1.5] * 3, TARGETS[:3, 0].tolist())


def test_a_functional_and_a_subclassed_model_train_on_it_as_on_padded_ids():
    columns = {name: COLUMNS[name] for name in ("history", "shown", "place")}
    expected = clicks.trained(clicks.new_model(), clicks.both_rules(), steps=2)
    tables, subclassed = new_tables(output="concat"), clicks.Subclassed()
    data = ko.TableDataset(tables, columns, TARGETS, batch_size=4, shuffle=True)
    given = data.inputs()
    functional = keras.Model(given, keras.layers.Dense(1, "tanh")(tables(given)))
    subclassed(data[0][0])
    for model in (functional, subclassed):
        clicks.seeded(model.layers[-1])
        model.compile(clicks.both_rules(), "mse")
        model.fit(data, epochs=2, verbose=0)
        assert_close(model.weights, expected.weights)


@pytest.mark.once
def test_shuffled_epochs_keep_every_id_within_one_capacity():
    random = np.random.default_rng(0)
    history = [[i % ITEMS] * n for i, n in enumerate(np.minimum(random.zipf(1.8, 500), 200))]
    x = {"history": history, "shown": [0] * 500, "place": [0] * 500, "row": range(500)}
    data, orders = ko.TableDataset(new_tables(), x, batch_size=64, shuffle=True), set()
    for _ in range(5):
        batches = [data[i] for i in range(len(data))]
        order = np.concatenate([each["row"] for each in batches])
        assert [bag for each in batches for bag in bags_of(each)] == [history[i] for i in order]
        assert {each["history"].values.shape for each in batches} == {(data.capacity["history"],)}
        assert sorted(order) == list(range(500))
        orders.add(tuple(order))
        data.on_epoch_end()
    assert len(orders) == 5


@pytest.mark.once
def test_hashed_ids_are_those_of_xxh3():
    """source: `xxhash.xxh3_64_intdigest` of "é" in UTF-8, and of 2^63 + 1 in eight bytes."""
    tables = new_tables(item=ko.Table(1009, 1, hashed=True))
    x = {
        "history": [["", "é"], None],
        "shown": pd.array([2**63 + 1, None], "UInt64"),
        "place": [0, 0],
    }
    batch = ko.TableDataset(tables, x)[0]
    assert bags_of(batch) == [[0xF7940A006CF10CB3 % 1009], []]
    assert batch["shown"].tolist() == [0xB8AD7AC4CAB25AC8 % 1009, -1]
    signed = ko.TableDataset(tables, {**x, "shown": np.array([1 - 2**63, 0])})
    assert signed[0]["shown"][0] == batch["shown"][0]


@pytest.mark.once
@pytest.mark.parametrize(
    ("changes", "options", "message"),
    [
        ({"shown": ["a"] * 4}, {}, "'shown'.*hashed"),
        ({"shown": [2**32] * 4}, {}, f"{ITEMS} rows"),
        ({"shown": [0.5] * 4}, {"hashed": ["shown"]}, "strings or integers"),
        ({"price": ["a"] * 4}, {}, "Row 0 of 'price'.*not a feature"),
        ({"price": [1.0]}, {}, "equally long"),
        ({"history": ko.Bags([1], [1, 1, 0, 0])}, {}, "exceed"),
        ({}, {"hashed": ["price"]}, "Unknown feature 'price'"),
        ({}, {"y": [1.0]}, "1 in `y`"),
    ],
)
def test_a_bad_column_is_named(changes, options, message):
    with pytest.raises(ValueError, match=message):
        ko.TableDataset(new_tables(), COLUMNS | changes, **options)


def test_sample_weights_stay_with_their_examples():
    tables = ko.layers.EmbeddingTables({"item": ko.Table(9, 2)}, {"id": ko.Feature("item")})
    ids = np.arange(9)
    data = ko.TableDataset(tables, {"id": ids}, 2 * ids, 4, shuffle=True, sample_weight=3 * ids)
    for x, y, weights in (data[i] for i in range(len(data))):
        assert (y.tolist(), weights.tolist()) == ((2 * x["id"]).tolist(), (3 * x["id"]).tolist())
    for wrong, message in [
        ({"y": "click"}, "Unknown column 'click'"),
        ({"sample_weight": ids}, "needs the targets"),
        ({"y": ids, "sample_weight": ids[1:]}, "8 in `sample_weight`"),
    ]:
        with pytest.raises(ValueError, match=message):
            ko.TableDataset(tables, {"id": ids}, **wrong)
