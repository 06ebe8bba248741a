"""Export, `for_serving` and `sparsify`."""

import pickle
import subprocess
import sys

import keras
import numpy as np
import pytest

import keras_opt as ko
from tests.support import BACKEND, assert_close, assert_same, snapshot, to_numpy
from tests.tables import bags, clicks
from tests.tables.clicks import ITEMS, WIDTH, batch, both_rules, new_model, new_tables, trained

pytestmark = pytest.mark.only(path="fused")

BAD = clicks.padded([[3, ITEMS], [-5], [], [0, 7]])

# It loads neither Keras nor this package.
SERVER = """if True:
    import pickle, sys
    path, x = sys.argv[1], pickle.load(sys.stdin.buffer)
    if path.endswith(".pt2"):
        import torch
        x = torch.utils._pytree.tree_map(torch.from_numpy, x)
        y = torch.export.load(path).module()(x).detach()
    else:
        import tensorflow as tf
        loaded = tf.saved_model.load(path)
        y = loaded.serve(x)
    assert "keras_opt" not in sys.modules
    pickle.dump(y.numpy(), sys.stdout.buffer)
"""


def served_elsewhere(model, x, folder):
    x = keras.tree.traverse(lambda each: tuple(each) if isinstance(each, ko.Bags) else None, x)
    signature = [keras.tree.map_structure(lambda a: keras.InputSpec("int32", a.shape), x)]
    path, kind = (folder / "m.pt2", "torch") if BACKEND == "torch" else (folder, "tf_saved_model")
    model.export(str(path), format=kind, input_signature=signature, verbose=False)
    command = [sys.executable, "-c", SERVER, str(path)]
    done = subprocess.run(command, input=pickle.dumps(x), capture_output=True)
    assert done.returncode == 0, done.stderr.decode()
    return pickle.loads(done.stdout)


@pytest.mark.slow
def test_an_exported_model_needs_nothing_of_ours_and_reads_zeros_for_a_bad_id(tmp_path):
    """source: faults/tables/torch_export_fails.py"""
    inner = trained(new_model(), both_rules())
    one = ko.layers.SparseEmbedding(ITEMS, 1, combiner="sum")
    model = keras.Model(inner.input, inner.output + one(inner.input["history"]))
    lenient = new_model(new_tables(output="concat", bad_ids="zeros"))
    lenient.set_weights(inner.get_weights())
    expected = lenient.predict_on_batch(batch(BAD)) + clicks.numpy_pooled(
        one.embeddings, BAD, "sum"
    )
    assert_close([served_elsewhere(model, batch(BAD), tmp_path)], [expected])


@pytest.mark.slow
def test_a_quantized_model_on_bags_is_exported(tmp_path):
    x = batch(clicks.jagged([[3, ITEMS], [-5], [], [0, 7]]))
    served = ko.for_serving(new_model(is_jagged=True), quantize="int8")
    assert_close([served_elsewhere(served, x, tmp_path)], [served.predict_on_batch(x)])


@pytest.mark.parametrize("make", [new_model, clicks.Subclassed], ids=["functional", "subclassed"])
def test_the_served_copy_predicts_alike_and_stays_as_training_goes_on(make):
    model = trained(make(), ko.ExponentialAverage(both_rules(), 0.5, use_average=False))
    current, before = model.predict_on_batch(batch()), snapshot(model.variables)
    with model.optimizer.averaged():
        average = model.predict_on_batch(batch())
    copies = [ko.for_serving(model, weights) for weights in ("current", "average")]
    assert_same(model.variables, before)
    trained(model)
    assert not any(copy.compiled for copy in copies)
    assert_close([copy.predict_on_batch(batch()) for copy in copies], [current, average])
    assert np.abs(current - average).max() > 1e-3


def test_slow_weights_are_the_slow_halves_and_lookaheads():
    tables = new_tables(item=ko.Table(ITEMS, WIDTH, slow_half=True), output="concat")
    model = new_model(tables)
    head = snapshot(model.weights[2:])
    trained(
        model, ko.SparseDense(ko.EMAInPlaceRowwiseAdagrad(step_ema=2), ko.Lookahead(ko.FusedAdam()))
    )
    slow = np.hsplit(to_numpy(tables.table("item")), 2)[1]
    expected = [np.hstack([slow, slow]), tables.table("place"), *head]
    assert_same(ko.for_serving(model, "slow").weights, expected)


def test_int8_rows_are_within_half_a_level_and_survive_saving(tmp_path):
    model = new_model()
    values = to_numpy(model.weights[0]) * np.logspace(-4, 2, ITEMS, dtype="float32")[:, None]
    values[1] = 0
    model.weights[0].assign(values)
    served = ko.for_serving(model, quantize="int8")
    served.save(tmp_path / "served.keras")
    tables = keras.saving.load_model(tmp_path / "served.keras").get_layer("tables")
    assert [variable.dtype for variable in tables.weights] == ["int8", "float16"] * 2
    ids = np.arange(ITEMS)
    rows = to_numpy(tables({"shown": ids, "history": ids, "place": ids * 0}))[:, :WIDTH]
    assert np.all(np.abs(rows - values) <= np.abs(values).max(axis=1, keepdims=True) / 253)


@pytest.mark.once
@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"weights": "average"}, "keeps an average"),
        ({"weights": "slow"}, "slow half"),
        ({"weights": "best"}, "'current', 'average', 'slow'"),
        ({"quantize": "int4"}, "'int8'"),
    ],
)
def test_what_cannot_be_served_is_named(options, message):
    with pytest.raises(ValueError, match=message):
        ko.for_serving(new_model(), **options)


def test_sparsify_gives_the_same_model_with_sparse_steps():
    def features(ids):
        rows = keras.Sequential([keras.layers.Embedding(bags.ROWS, bags.WIDTH)])(ids)
        return keras.layers.Lambda(lambda x: keras.ops.sum(x, axis=1), (bags.WIDTH,))(rows)

    stock, expected = bags.regression(features), bags.regression(bags.sparse_embedding())
    model = ko.sparsify(stock)
    with bags.dense_warnings(0):
        for each in (model, expected):
            bags.fit(each, both_rules())
    assert_close(model.weights, expected.weights)
    assert_same(stock.weights, bags.START)
    assert_same(ko.for_serving(model).weights, model.weights)


@pytest.mark.only("jax")
def test_an_export_that_would_tie_the_number_of_ids_to_the_batch_size_is_refused(tmp_path):
    with pytest.raises(ValueError, match="polymorphic_shapes"):
        ko.for_serving(new_model(is_jagged=True)).export(str(tmp_path), verbose=False)
