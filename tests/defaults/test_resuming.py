"""Runs that Keras alone would resume wrongly go on as if unbroken."""

import contextlib
import pickle

import h5py
import keras
import numpy as np
import pytest

import keras_opt as ko
from tests.models import fit, make_data, make_model
from tests.support import assert_close, assert_same, snapshot

pytestmark = pytest.mark.filterwarnings("error::UserWarning")

X, Y = make_data()
WAYS = ["keras", "weights", "pickle", "tree"]


def with_lora():
    dense = keras.layers.Dense(4, lora_rank=2, name="dense")
    return keras.Sequential([keras.Input((3,)), dense], name="net"), ko.FusedAdam(0.05)


def with_averaged_lora():
    return with_lora()[0], ko.ExponentialAverage(ko.FusedAdam(0.05))


def in_mixed_float16():
    dense = keras.layers.Dense(4, dtype="mixed_float16", name="dense")
    model = keras.Sequential([keras.Input((3,)), dense], name="net")
    model.dtype_policy = "mixed_float16"  # so that `compile` adds Keras's scaler
    return model, ko.FusedAdam(0.05)


def with_frozen_attention():
    inputs, attention = keras.Input((3,)), keras.layers.MultiHeadAttention(1, 2, name="attention")
    tokens = keras.layers.Reshape((3, 1))(inputs)
    hidden = keras.layers.Flatten()(attention(tokens, tokens))
    model = keras.Model(inputs, (head := keras.layers.Dense(4, name="head"))(hidden))
    attention.trainable = head.bias.trainable = False
    return model, ko.Lookahead(ko.FusedAdam(0.05), k=3)


def with_lora_in_attention():
    inputs, attention = keras.Input((3,)), keras.layers.MultiHeadAttention(2, 2, name="attention")
    tokens = keras.layers.Dense(2, name="tokens")(keras.layers.Reshape((3, 1))(inputs))
    hidden = keras.layers.Flatten()(attention(tokens, tokens))
    model = keras.Model(inputs, keras.layers.Dense(4, name="head")(hidden))
    attention.trainable = False
    attention.value_dense.trainable = True
    attention.value_dense.enable_lora(2, lora_alpha=3)
    return model, ko.FusedAdam(0.05)


def with_lora_on_int8():
    dense = keras.layers.Dense(4, name="dense")
    model = keras.Sequential([keras.Input((3,)), dense], name="net")
    dense.quantize("int8")
    dense.enable_lora(2)
    return model, ko.optimizers.AdamW(0.05, groups=[ko.no_decay()])


@keras.saving.register_keras_serializable("tests")
class Task(keras.Model):
    """Like a KerasHub task, it compiles itself, and its config makes its layers anew."""

    def __init__(self, **kwargs):
        inputs, dense = keras.Input((3,)), keras.layers.Dense(4, name="dense")
        super().__init__(inputs, dense(inputs), **kwargs)
        self.compile()

    def compile(self, optimizer="sgd", loss="mae"):
        super().compile(optimizer, loss)

    compile.__module__ = "keras_hub.src.models.task"

    def get_config(self):
        return {"name": self.name}

    @classmethod
    def from_config(cls, config):
        return cls(**config)


def as_a_task():
    return Task(name="task"), ko.Lookahead(ko.FusedAdam(0.05), k=3)


def as_a_task_with_lora():
    (model := Task(name="task")).get_layer("dense").enable_lora(2)
    return model, ko.optimizers.AdamW(0.05)


def with_selections():
    model = make_model()
    groups = [ko.Group(lambda v: v.name == "bias", learning_rate_scale=0.25)]
    optimizer = ko.FusedAdam(0.05, weight_decay=0.5, groups=groups)
    optimizer.exclude_from_weight_decay(model.weights[:1])
    return model, optimizer


def compiled(make):
    model, optimizer = make()
    model.compile(optimizer, "mse")
    return model


def resumed(model, make, way, folder):
    if way == "keras":
        model.save(folder / "run.keras")
        return keras.saving.load_model(folder / "run.keras")
    if way == "pickle":
        return pickle.loads(pickle.dumps(model))
    other = compiled(make)
    if way == "weights":
        model.save_weights(folder / "run.weights.h5")
        other.load_weights(folder / "run.weights.h5")
    else:
        other.set_state_tree(keras.tree.map_structure(np.copy, model.get_state_tree("numpy_array")))
    return other


@pytest.mark.parametrize("way", WAYS)
@pytest.mark.parametrize("epochs", [0, 1])
@pytest.mark.parametrize(
    "make",
    [
        with_lora,
        with_averaged_lora,
        with_lora_in_attention,
        with_lora_on_int8,
        as_a_task,
        as_a_task_with_lora,
        in_mixed_float16,
        with_frozen_attention,
        with_selections,
    ],
)
def test_a_run_resumes_exactly(make, epochs, way, tmp_path):
    model = compiled(make)
    for _ in range(epochs):
        fit(model, X, Y)
    other, before = resumed(model, make, way, tmp_path), snapshot(model.trainable_weights)
    assert fit(other, X, Y)["loss"] == fit(model, X, Y)["loss"]
    assert_same(other.weights, model.weights)
    assert not np.array_equal(snapshot(model.trainable_weights)[0], before[0])


@pytest.mark.once
def test_any_other_compile_of_a_models_own_is_left_to_its_author(tmp_path, monkeypatch):
    compiled(as_a_task).save(tmp_path / "run.keras")
    monkeypatch.setattr(Task.compile, "__module__", __name__)
    with pytest.warns(UserWarning, match="was not called|Skipping variable loading"):
        loaded = keras.saving.load_model(tmp_path / "run.keras")
    assert isinstance(loaded.optimizer, keras.optimizers.SGD)


@pytest.mark.once
def test_a_model_that_loads_uncompiled_has_its_adapters_merged(tmp_path):
    fit(model := compiled(with_lora_in_attention), X, Y)
    model.save(tmp_path / "run.keras")
    loaded = keras.saving.load_model(tmp_path / "run.keras", compile=False)
    assert len(loaded.weights) == len(model.weights) - 2
    assert_close([loaded.predict_on_batch(X)], [model.predict_on_batch(X)])


@pytest.mark.parametrize("is_built", [False, True])
def test_adapters_that_load_as_zeros_learn_again(is_built, tmp_path):
    with_lora()[0].save_weights(tmp_path / "merged.weights.h5")
    model = compiled(with_lora)
    model.layers[0].bias.trainable = False
    if is_built:
        fit(model, X, Y)
    with pytest.warns(UserWarning, match="no state") if is_built else contextlib.nullcontext():
        model.load_weights(tmp_path / "merged.weights.h5")
    losses = fit(model, X, Y, epochs=3)["loss"]
    assert losses[-1] < 0.95 * losses[0]


@pytest.mark.once
@pytest.mark.parametrize("counts", ["updates", "calls"])
def test_a_new_period_of_accumulation_never_moves_a_schedule(counts, tmp_path):
    def make(period):
        rate = keras.optimizers.schedules.PolynomialDecay(0.1, 20, 0.0)
        rule = ko.FusedAdam(rate, gradient_accumulation_steps=period, schedule_counts=counts)
        (model := make_model(rule)).optimizer.build(model.weights)
        return model

    fit(first := make(2), X, Y)
    first.save_weights(path := tmp_path / "run.weights.h5")
    if counts == "calls":
        with pytest.raises(ValueError, match='schedule_counts="updates"'):
            make(4).load_weights(path)
    else:
        (second := make(4)).load_weights(path)
        assert_close([second.optimizer.learning_rate], [np.float32(0.09)])


@pytest.mark.once
@pytest.mark.parametrize("names", [("a", "b"), (None, None)])
def test_a_variable_does_not_take_the_state_of_an_equal_one(names, tmp_path):
    def make(frozen):
        layers = [keras.layers.LayerNormalization(name=name) for name in names]
        model = keras.Sequential([keras.Input((2,)), *layers])
        layers[frozen].trainable = False
        model.compile(ko.FusedAdam(0.0), "mse")
        model.optimizer.build(model.trainable_variables)
        return model

    old, new = make(0), make(1)
    old.optimizer.apply([np.ones(2, "float32")] * 2)
    old.save_weights(tmp_path / "run.weights.h5")
    with pytest.warns(UserWarning, match="starts afresh"):
        new.load_weights(tmp_path / "run.weights.h5")
    assert new.optimizer.state_of(new.layers[0].gamma)["steps"] == 0


@pytest.mark.only("tensorflow")
def test_a_checkpoint_of_a_stock_optimizer_for_other_layers_is_refused(tmp_path):
    import tensorflow as tf

    def make(frozen):
        model = keras.Sequential([keras.Input((2,)), *(keras.layers.Dense(2) for _ in "ab")])
        model.layers[frozen].trainable = False
        (optimizer := ko.Lookahead(keras.optimizers.Adam())).build(model.trainable_variables)
        return model, optimizer, tf.train.Checkpoint(model=model, optimizer=optimizer)

    (first, _, saves), (second, optimizer, loads) = make(0), make(1)
    loads.read(saves.write(str(tmp_path / "run"))).expect_partial()
    for _ in range(2):
        with pytest.raises(ValueError, match="state of other variables"):
            optimizer.apply([tf.ones((2, 2)), tf.ones(2)])
    assert_same(second.weights, first.weights)


DAMAGE = {
    "kind": {"data": np.int64(2 * 10**8)},
    "owners": {"data": np.int64(2**60)},
    "owner_0": {"data": np.frombuffer(b"[" * 10**5, "uint8")},
    "owner_1": {"data": np.frombuffer(b'["a", "b", 3]', "uint8")},
    "format_version": {"data": np.zeros(3)},
    "steps": {"data": np.zeros(0, "int32")},
    "m_0": {"shape": (10**4, 10**4), "dtype": "float32"},
}


@pytest.mark.once
@pytest.mark.parametrize("name", DAMAGE)
def test_a_damaged_entry_is_refused_briefly(name, tmp_path):
    fit(model := make_model(ko.FusedAdam()), X, Y)
    model.save_weights(path := tmp_path / "run.weights.h5")
    with h5py.File(path, "r+") as file:
        del file["optimizer/vars"][name]
        file["optimizer/vars"].create_dataset(name, **DAMAGE[name])
    with pytest.raises(ValueError, match=r"damaged|in the shape") as error:
        model.load_weights(path)
    assert len(str(error.value)) < 500
