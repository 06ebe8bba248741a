"""The order of a `TableDataset` under `fit`, `evaluate` and `predict`; files; packed batches."""

import keras
import numpy as np
import pyarrow as pa
import pyarrow.dataset
import pyarrow.parquet
import pytest

import keras_opt as ko
from keras_opt._tables import order
from tests.support import assert_close, assert_same, to_numpy

COUNT = 65
COLUMNS = {
    "row": list(range(COUNT)),
    "history": [[n % 5] * (n % 7) for n in range(COUNT)],
    "tags": [[n % 3, 1] for n in range(COUNT)],
    "click": np.linspace(0, 1, COUNT) ** 4,
}


def made(x=COLUMNS, **options):
    keras.utils.set_random_seed(0)
    features = {
        "row": ko.Feature("row"),
        "history": ko.Feature("id", "mean"),
        "tags": ko.Feature("id", "sum"),
    }
    tables = {"row": ko.Table(COUNT, 2), "id": ko.Table(5, 2)}
    tables = ko.layers.EmbeddingTables(tables, features, "concat", name="tables")
    data = ko.TableDataset(
        tables, x, "click", **{"batch_size": 8, "shuffle": True, "seed": 1} | options
    )
    inputs = data.inputs()
    model = keras.Model(inputs, keras.layers.Dense(1)(tables(inputs)))
    model.compile(ko.SparseDense(ko.RowwiseAdagrad(0.1), ko.FusedAdam(0.1)), "mse")
    return model, data


def as_files(folder):
    table = pa.table(COLUMNS)
    for k, part in enumerate((table[:30], table[30:])):
        pyarrow.parquet.write_table(part, folder / f"{k}.parquet", row_group_size=7)
    return pyarrow.dataset.dataset(folder)


@pytest.mark.unsampled
@pytest.mark.only(path="fused")
@pytest.mark.parametrize("is_streamed", [False, True])
def test_a_pass_sees_every_example_and_inference_keeps_the_rows_order(
    is_streamed, tmp_path, monkeypatch
):
    monkeypatch.setattr(order, "ROWS_IN_A_WINDOW", 20)
    model, data = made(as_files(tmp_path) if is_streamed else COLUMNS)
    tables = model.get_layer("tables")
    before = to_numpy(tables.table("row")).copy()
    model.fit(data, steps_per_epoch=3, epochs=3, verbose=0)
    assert (to_numpy(tables.table("row")) != before).any(axis=1).all()

    whole = ko.TableDataset(tables, COLUMNS, "click", COUNT)[0][0]
    scores = model.predict(data, verbose=0)
    assert_close([scores], [model.predict_on_batch(whole)])
    true_mean = np.mean((scores[:, 0] - COLUMNS["click"]) ** 2)
    assert model.evaluate(data, verbose=0) == pytest.approx(true_mean, rel=1e-4)


@pytest.mark.parametrize(("options", "steps"), [({}, None), ({}, 3), ({"shuffle": False}, None)])
@pytest.mark.parametrize("initial_epoch", [0, 2])
def test_a_resumed_run_goes_on_in_the_order_of_the_unbroken_one(
    options, steps, initial_epoch, tmp_path
):
    (whole, data), (half, _) = made(**options), made(**options)
    whole.fit(data, epochs=4, steps_per_epoch=steps, verbose=0)
    half.fit(data, epochs=2, steps_per_epoch=steps, verbose=0)
    half.save(tmp_path / "run.keras")
    half = keras.saving.load_model(tmp_path / "run.keras")
    half.fit(
        data,
        initial_epoch=initial_epoch,
        epochs=initial_epoch + 2,
        steps_per_epoch=steps,
        verbose=0,
    )
    assert_same(half.weights, whole.weights)


@pytest.mark.once
def test_files_have_one_capacity_and_a_new_order_in_each_pass(tmp_path, monkeypatch):
    monkeypatch.setattr(order, "ROWS_IN_A_WINDOW", 20)
    (_, data), orders = made(as_files(tmp_path)), set()
    for _ in range(3):
        batches = [data[i][0] for i in range(len(data))]
        rows = np.concatenate([each["row"] for each in batches])
        assert sorted(rows) == COLUMNS["row"]
        assert len({each["history"].values.shape for each in batches}) == 1
        orders.add(tuple(rows))
        data.on_epoch_end()
    assert len(orders) == 3


@pytest.mark.once
def test_the_remainder_and_the_capacity_can_be_chosen():
    model, data = made(drop_remainder=True, capacity={"history": 50})
    assert (len(data), data[7][0]["history"].values.shape) == (8, (50,))
    assert len(model.predict(data, verbose=0)) == COUNT
    with pytest.raises(ValueError, match="its `capacity` is 5"):
        made(capacity=5)


@pytest.mark.unsampled
@pytest.mark.only(path="fused")
def test_packed_batches_train_alike_and_a_later_dataset_packs_by_itself(tmp_path):
    (plain, data), (packed, packed_data) = (
        made(drop_remainder=True),
        made(drop_remainder=True, packed=True),
    )
    assert len(keras.tree.flatten(packed_data[0][0])) == 3
    plain.fit(data, verbose=0)
    packed.fit(packed_data, verbose=0)
    assert_close(packed.weights, plain.weights)
    packed.save(tmp_path / "run.keras")
    loaded = keras.saving.load_model(tmp_path / "run.keras")
    later = ko.TableDataset(loaded.get_layer("tables"), COLUMNS, "click")
    assert_close([loaded.predict(later, verbose=0)], [plain.predict(data, verbose=0)])


@pytest.mark.only(path="fused")
def test_a_served_packed_model_takes_the_documented_layout():
    model, data = made(packed=True)
    request = {
        "packed_ids": np.int32([[2], [3]]),
        "packed_lengths": np.int32([[2, 2], [3, 2]]),  # of "history" and "tags"
        "packed_values": np.int32([[2, 2, 3, 3, 3], [2, 1, 0, 1, -1]]).T,
    }
    served = ko.for_serving(model).predict_on_batch(request)
    assert_close([served], [model.predict(data, verbose=0)[2:4]])


@pytest.mark.once
def test_a_packed_batch_does_not_depend_on_the_order_of_the_features():
    model, data = made(packed=True, shuffle=False)
    own = model.get_layer("tables")
    other = ko.layers.EmbeddingTables(own.tables, dict(reversed(own.features.items())))
    batch = ko.TableDataset(other, COLUMNS, "click", 8, packed=True)[0]
    assert_same(keras.tree.flatten(batch), keras.tree.flatten(data[0]))


@pytest.mark.parametrize("packed", [False, True])
def test_a_tower_looks_up_only_its_features(packed):
    model, data = made(packed=packed)
    tables, inputs = model.get_layer("tables"), model.input
    tower = keras.Model(inputs, tables(inputs, features=["tags", "row"]))
    whole = to_numpy(tables(data[0][0]))
    assert_close([tower.predict_on_batch(data[0][0])], [whole[:, [4, 5, 0, 1]]])


@pytest.mark.once
def test_a_dataset_with_no_seed_resumes_with_the_saved_one(tmp_path):
    model, data = made(seed=None)
    model.fit(data, verbose=0)
    model.save(tmp_path / "run.keras")
    loaded = keras.saving.load_model(tmp_path / "run.keras")
    model.fit(data, verbose=0)
    loaded.fit(ko.TableDataset(loaded.get_layer("tables"), COLUMNS, "click", 8, True), verbose=0)
    assert_same(loaded.weights, model.weights)
