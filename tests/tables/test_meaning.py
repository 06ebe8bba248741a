"""The model owns the meaning of its inputs, and editing or saving a table loses no row."""

import gc
import weakref

import h5py
import keras
import numpy as np
import pytest

import keras_opt as ko
from tests.support import assert_close, assert_same, to_numpy

once, only = pytest.mark.once, pytest.mark.only
USERS = {"id": [f"user {n}" for n in range(20)]}


def layer(combiner=None, name="item", rows=9, **options):
    tables = {name: ko.Table(rows, 2, **options)}
    return ko.layers.EmbeddingTables(
        tables, {"id": ko.Feature(name, combiner)}, "concat", name="tables"
    )


def model_on(tables, inputs=None, optimizer=None):
    inputs = inputs or {"id": keras.Input((), dtype="int32", name="id")}
    rows = tables(inputs)
    model = keras.Model(
        inputs, keras.layers.GlobalAveragePooling1D()(rows) if rows.ndim > 2 else rows
    )
    model.compile(optimizer or ko.RowwiseAdagrad(0.1), "mse")
    return model


@once
@pytest.mark.parametrize("name", ["model.keras", "model.weights.h5"])
def test_hashing_is_saved(name, tmp_path):
    tables, fresh = layer(rows=999), model_on(layer(rows=999))
    expected = ko.TableDataset(tables, {"id": ["1", "2"]}, hashed=["id"])[0]["id"].tolist()
    if name.endswith(".keras"):
        model_on(tables).save(tmp_path / name)
        fresh = keras.saving.load_model(tmp_path / name)
    else:
        model_on(tables).save_weights(tmp_path / name)
        fresh.load_weights(tmp_path / name)
    loaded = fresh.get_layer("tables")
    assert ko.TableDataset(loaded, {"id": [1, 2]})[0]["id"].tolist() == expected
    assert loaded.rows_of("item", ["1", "2"]).tolist() == expected


@once
def test_a_table_that_was_trained_on_rows_cannot_become_hashed():
    tables = layer()
    model_on(tables).fit(ko.TableDataset(tables, {"id": [1]}, np.ones((1, 2))), verbose=0)
    with pytest.raises(ValueError, match="trained on row numbers"):
        ko.TableDataset(tables, {"id": [1]}, hashed=["id"])


@pytest.mark.parametrize(
    ("combiner", "later"),
    [
        (None, [[1, 2], [3] * 7]),
        (None, [3, None]),
        ("mean", [None, None]),
        ("mean", np.array([[1], [2]])),
    ],
)
def test_a_second_dataset_fits_and_padding_is_masked(combiner, later):
    tables = layer(combiner)
    model = model_on(tables, ko.TableDataset(tables, {"id": [[1, 2, 3], [4]]}).inputs())
    table = to_numpy(tables.table("item"))
    got = model.predict(ko.TableDataset(tables, {"id": later}), verbose=0)
    expected = np.zeros(2) if later[0] is None else table[np.ravel(later[0])].mean(0)
    assert_close([got[0]], [expected])


@once
def test_a_dataset_takes_the_form_of_a_model_that_is_built_after_it():
    tables = layer("sum")
    data = ko.TableDataset(tables, {"id": [[1], [2, 3]]})
    model_on(tables, {"id": keras.Input((3,), dtype="int32", name="id")})
    assert data[0]["id"].tolist() == [[1, -1, -1], [2, 3, -1]]
    with pytest.raises(ValueError, match=r"list of 4 ids.*max_length"):
        ko.TableDataset(tables, {"id": [[1] * 4]})


@once
def test_a_model_that_was_saved_without_masks_has_none():
    config = {name: x for name, x in layer().get_config().items() if name != "meaning"}
    old = ko.layers.EmbeddingTables.from_config(config | {"format_version": 1})
    assert old.compute_mask({"id": np.array([[1, -1]])}) is None


@pytest.mark.parametrize(
    ("first", "later"), [([10, 20], [9.99, 0.5]), ([1, 2], [17e11, 5]), ([17 * 10**11, 5],) * 2]
)
def test_a_number_reaches_the_model_as_itself(first, later):
    tables = layer()
    inputs = ko.TableDataset(tables, {"id": [1, 2], "amount": first}).inputs()
    model = keras.Model(inputs, [tables(inputs), inputs["amount"] * 1])
    got = model.predict(ko.TableDataset(tables, {"id": [1, 2], "amount": later}), verbose=0)
    np.testing.assert_allclose(got[1], later, rtol=1e-6)


def test_a_hashed_table_grows_by_copying_its_rows_and_their_state():
    tables = layer(hashed=True)
    model, data = model_on(tables), ko.TableDataset(tables, USERS, np.ones((20, 2)))
    model.fit(data, verbose=0)
    before, state = model.predict(data, verbose=0), model.optimizer.state_of(tables.table("item"))
    with pytest.raises(ValueError, match=r"hashed.*such as 18"):
        ko.resize_table(tables, "item", 12)
    ko.resize_table(tables, "item", 27)
    assert_same([model.predict(ko.TableDataset(tables, USERS), verbose=0)], [before])
    assert_same(
        [model.optimizer.state_of(tables.table("item"))["a"]], [np.concatenate([state["a"]] * 3)]
    )
    with pytest.raises(ValueError, match="Make the dataset again"):
        model.fit(data, verbose=0)


@pytest.mark.parametrize(
    "edit", [lambda x: ko.resize_table(x, "item", 12), lambda x: ko.reset_rows(x, "item", [8])]
)
def test_an_edit_after_a_load_keeps_the_other_rows_state_and_frees_its_own(edit, tmp_path):
    old, new = model_on(layer()), model_on(layer())
    old.train_on_batch({"id": np.arange(9)}, np.ones((9, 2)))
    old.save_weights(tmp_path / "run.weights.h5")
    new.load_weights(tmp_path / "run.weights.h5")
    edit(new.get_layer("tables"))
    before, after = (x.optimizer.state_of(x.weights[0])["a"] for x in (old, new))
    assert_same([after[:8]], [before[:8]])
    assert before[-1] > after[-1] == 0


@once
def test_a_renamed_table_is_refused(tmp_path):
    def two(name):
        features = {"id": ko.Feature("user"), "other": ko.Feature(name)}
        tables = ko.layers.EmbeddingTables(dict.fromkeys(("user", name), ko.Table(8, 2)), features)
        inputs = {key: keras.Input((), dtype="int32", name=key) for key in features}
        return keras.Model(inputs, tables(inputs))

    two("item").save_weights(tmp_path / "run.weights.h5")
    with pytest.raises(ValueError, match="matched by name"):
        two("items").load_weights(tmp_path / "run.weights.h5")


@once
def test_a_file_whose_save_was_cut_is_refused(tmp_path, monkeypatch):
    def write(dataset, rows, values, plain=h5py.Dataset.__setitem__):
        if isinstance(rows, slice) and rows.start:
            raise KeyboardInterrupt
        plain(dataset, rows, values)

    model = model_on(layer(rows=2**19 + 1))
    monkeypatch.setattr(h5py.Dataset, "__setitem__", write)
    with pytest.raises(KeyboardInterrupt):
        model.save_weights(tmp_path / "run.weights.h5")
    gc.collect()
    with pytest.raises(ValueError, match="cut short"):
        model.load_weights(tmp_path / "run.weights.h5")


@pytest.mark.unsampled
@pytest.mark.parametrize("method", ["fit", "predict"])
def test_an_id_out_of_range_raises_in_a_compiled_step_too(method):
    model, x = model_on(layer()), {"id": np.int32([9, 1])}
    model.jit_compile = keras.backend.backend() != "torch"
    with pytest.raises(Exception, match="out of range"):
        getattr(model, method)(x, **({"y": np.ones((2, 2))} if method == "fit" else {}), verbose=0)
    assert np.isfinite(model.predict({"id": np.int32([1])}, verbose=0)).all()


def test_a_nan_id_is_padding():
    model = model_on(layer(initializer="ones"), {"id": keras.Input((), name="id")})
    model.fit({"id": np.array([np.nan, 1])}, np.zeros((2, 2)), verbose=0)
    assert (to_numpy(model.weights[0])[:, 0] != 1).nonzero()[0].tolist() == [1]


class NextItem(keras.Model):
    def __init__(self, **kwargs):
        super().__init__(**kwargs)
        self.tables, self.head = layer("mean"), keras.layers.Dense(2)

    def call(self, x):
        return keras.ops.matmul(
            self.head(self.tables(x)), keras.ops.transpose(self.tables.table("item"))
        )


@pytest.mark.unsampled
@only(path="fused")
def test_a_tied_subclass_on_bags_reloads_and_is_served_in_int8(tmp_path):
    model = NextItem()
    x = ko.TableDataset(model.tables, {"id": [[3, 4], [5]]})[0]
    expected = model.predict_on_batch(x)
    model.save(tmp_path / "model.keras")
    loaded = keras.saving.load_model(
        tmp_path / "model.keras", custom_objects={"NextItem": NextItem}
    )
    assert_close([loaded.predict_on_batch(x)], [expected])
    served = ko.for_serving(model, quantize="int8").predict_on_batch(x)
    np.testing.assert_allclose(served, expected, atol=0.02 * np.abs(expected).max())


@once
def test_a_table_that_is_kept_in_an_attribute_is_not_quantized():
    class Keeper(NextItem):
        def __init__(self, **kwargs):
            super().__init__(**kwargs)
            self.kept = self.tables.table("item")

    model = Keeper()
    model({"id": np.array([[1]])})
    with pytest.raises(ValueError, match="keeps the table"):
        ko.for_serving(model, quantize="int8")


@once
def test_a_float16_table_gives_float32_rows_unless_it_was_saved_otherwise():
    new = ko.layers.SparseEmbedding(4, 2, dtype="float16")
    config = {name: x for name, x in new.get_config().items() if name != "output_dtype"}
    old, ids = ko.layers.SparseEmbedding.from_config(config), keras.Input((1,))
    assert (new(ids).dtype, old(ids).dtype) == ("float32", "float16")
    with pytest.raises(ValueError, match="neither pool"):
        ko.layers.SparseEmbedding(4, 2, combiner="sum", dtype="int8_from_float32")


def test_lazy_adam_adds_up_small_steps_in_16_bits():
    table, optimizer = keras.Variable(np.ones((2, 64)), dtype="bfloat16"), ko.LazyAdam(1e-3)
    for _ in range(50):
        optimizer.apply([ko.SparseRows([1], np.ones((1, 64), "float32"))], [table])
    assert to_numpy(table)[1].astype("float32").mean() == pytest.approx(0.95, abs=0.01)


@only("tensorflow", path="fused")
def test_a_gradient_penalty_reaches_the_table():
    import tensorflow as tf

    def gradient(cls):
        rows = cls(6, 2, weights=[np.linspace(-1, 1, 12, dtype="float32").reshape(6, 2)])
        with tf.GradientTape() as outer:
            with tf.GradientTape() as inner:
                loss = tf.reduce_sum(rows(np.int32([[4, 2, 4]])) ** 3)
            penalty = tf.reduce_sum(
                tf.convert_to_tensor(inner.gradient(loss, rows.embeddings)) ** 2
            )
        return tf.convert_to_tensor(outer.gradient(penalty, rows.embeddings))

    assert_close([gradient(ko.layers.SparseEmbedding)], [gradient(keras.layers.Embedding)])


@only("tensorflow", path="fused")
def test_the_table_of_a_finished_run_is_freed():
    model = model_on(layer())
    model.fit({"id": np.arange(9)}, np.ones((9, 2)), verbose=0)
    table = weakref.ref(model.weights[0])
    del model
    for _ in range(3):
        gc.collect()
    assert table() is None


@only("tensorflow", path="fused")
def test_a_served_tower_keeps_its_vocabulary():
    class Tower(keras.Model):
        def __init__(self, **kwargs):
            super().__init__(**kwargs)
            self.index, self.rows = keras.layers.StringLookup(), ko.layers.SparseEmbedding(3, 2)

        def call(self, names):
            return self.rows(self.index(names))

    model, names = Tower(), keras.ops.convert_to_tensor(["ann", "bob", "new"])
    model.index.adapt(["ann", "ann", "bob"])
    expected = model(names)
    assert_same([ko.for_serving(model)(names)], [expected])
