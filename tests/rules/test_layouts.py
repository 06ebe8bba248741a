"""Matrix rules read each variable's role and axes from its layer, and a saved run keeps them."""

import json
import re

import h5py
import keras
import numpy as np
import pytest
from keras import layers

import keras_opt as ko
from tests.models import draw, train
from tests.rules.test_matrix_rules import muon_step
from tests.support import assert_close, assert_same, to_numpy, treatments, variable

once, only = pytest.mark.once, pytest.mark.only


def built(layer, shape):
    layer.build(shape)
    return layer


def columns(pieces):
    return lambda x: np.split(x.reshape(-1, x.shape[-1]), pieces, axis=1)


# Each layer, and how to cut its first kernel into matrices [inputs, outputs].
KERNELS = {
    "heads first": (
        lambda: built(layers.EinsumDense("btw,nwh->btnh", (None, 2, 3)), (1, 2, 5)),
        lambda x: [x.swapaxes(0, 1).reshape(5, 6)],
    ),
    "outputs first": (
        lambda: built(layers.EinsumDense("...w,hw->...h", (6,)), (1, 3)),
        lambda x: [x.T],
    ),
    "experts": (lambda: built(layers.EinsumDense("bed,edh->beh", (3, 4)), (1, 3, 5)), list),
    "grouped": (lambda: built(layers.Conv1D(6, 3, groups=2), (1, 5, 4)), columns(2)),
    "depthwise": (
        lambda: built(layers.DepthwiseConv1D(3, depth_multiplier=2), (1, 5, 4)),
        lambda x: list(x.swapaxes(0, 1)),
    ),
    "transposed": (
        lambda: built(layers.Conv1DTranspose(7, 2), (1, 5, 3)),
        lambda x: [x.swapaxes(1, 2).reshape(6, 7)],
    ),
    "lstm": (lambda: built(layers.LSTM(3), (1, 2, 4)), columns(4)),
    "gru": (lambda: built(layers.GRU(3), (1, 2, 4)), columns(3)),
}


@pytest.mark.parametrize(("make", "cut"), KERNELS.values(), ids=KERNELS)
def test_each_of_a_kernels_matrices_steps_as_it_would_alone(make, cut):
    kernel = (layer := make()).weights[0]
    kernel.assign(np.zeros(kernel.shape, "float32"))
    (g,) = draw(1, [kernel.shape])
    train(ko.FusedMuon(1.0, groups=ko.matrix_groups(layer)), [kernel], [[g]])
    assert_close(cut(to_numpy(kernel)), [muon_step(x, len(x)) for x in cut(g)], atol=2e-5)


@pytest.mark.parametrize(
    "make",
    [
        lambda **kw: ko.SOAP(0.1, precondition_frequency=2, epsilon=0.1, **kw),
        lambda **kw: ko.FusedMuon(0.1, polar_express=True, normuon=True, balance=True, **kw),
    ],
)
def test_stacked_matrices_keep_their_own_statistics(make):
    kernel = (layer := built(layers.GRU(3), (1, 2, 3))).weights[0]
    alone = [variable(x.copy()) for x in np.split(to_numpy(kernel), 3, axis=1)]
    steps = [draw(k, [kernel.shape]) for k in range(4)]
    train(make(groups=ko.matrix_groups(layer)), [kernel], steps)
    train(make(), alone, [[x.copy() for x in np.split(g, 3, axis=1)] for (g,) in steps])
    assert_close(np.split(to_numpy(kernel), 3, axis=1), alone, atol=1e-4)


def mixed_model():
    keras.utils.set_random_seed(0)
    x = layers.Embedding(9, 4, name="words")(ids := keras.Input((5,), dtype="int32"))
    x = layers.LayerNormalization((1, 2), name="norm")(
        layers.Conv1D(4, 2, name="embedding_like")(x)
    )
    x = x + layers.Dense(4, lora_rank=2, name="adapted")(x)
    return keras.Model(ids, layers.Softmax()(layers.Dense(3, name="last")(layers.Flatten()(x))))


X, Y = np.arange(40).reshape(8, 5) % 9, np.eye(3, dtype="float32")[np.arange(8) % 3]
MIXED = {
    "words/embeddings": "AdamW (table)",
    "embedding_like/kernel": "Muon on [8, 4]",
    "norm/gamma": "AdamW (vector)",
    "adapted/lora_kernel_a": "AdamW (adapter)",
    "last/kernel": "AdamW (head)",
}


@pytest.mark.parametrize("is_built_first", [False, True])
def test_fit_reads_the_model_whenever_the_rule_was_built(is_built_first):
    (model, plain), optimizer = (mixed_model(), mixed_model()), ko.FusedMuon()
    if is_built_first:
        optimizer.build(model.trainable_variables)
        own = treatments(optimizer)
        assert (own["embedding_like/kernel"], own["last/kernel"]) == (
            "AdamW (unknown)",
            "Muon on [16, 3]",
        )
    for each, rule in ((model, optimizer), (plain, ko.FusedMuon())):
        each.compile(rule, "mse")
        each.fit(X, Y, shuffle=False, verbose=0)
    assert MIXED.items() <= treatments(optimizer).items()
    assert_same(optimizer.variables, plain.optimizer.variables)


class HeadFirst(keras.Model):
    def __init__(self):
        super().__init__()
        self.head, self.body = layers.Dense(3, name="a"), layers.Dense(5, name="b")

    def call(self, x):
        return self.head(self.body(x))


@once
def test_only_a_last_projection_is_a_head():
    def heads(model):
        optimizer = ko.FusedMuon(groups=ko.matrix_groups(model))
        model(np.zeros((1, 4), "float32"))
        optimizer = ko.FusedMuon.from_config(json.loads(json.dumps(optimizer.get_config())))
        optimizer.build(model.trainable_variables)
        return [path.split("/")[-2] for path, x in treatments(optimizer).items() if "head" in x]

    x = layers.Dense(4)(inputs := keras.Input((4,)))
    two = layers.Concatenate()([layers.Dense(1, name=name)(x) for name in "ab"])
    assert heads(HeadFirst()) == ["a"]
    assert heads(keras.Model(inputs, two)) == ["a", "b"]
    assert heads(keras.Model(inputs, x + layers.Dense(4)(x))) == []
    assert heads(keras.Sequential([layers.Dense(2)])) == []


@only("torch", path="fused")
def test_a_wrapped_torch_modules_weights_are_read():
    from torch import nn

    modules = (
        nn.Linear(2, 8),
        nn.Conv2d(4, 6, 3, groups=2),
        nn.ConvTranspose1d(2, 5, 3),
        nn.Embedding(9, 2),
        nn.GRUCell(2, 3),
        nn.MultiheadAttention(4, 2),
    )
    layer = layers.TorchModuleWrapper(nn.ModuleList(modules))
    optimizer = ko.FusedMuon(groups=ko.matrix_groups(layer))
    optimizer.build([x for x in layer.weights if x.ndim > 1])
    folds = "[2, 8]", "2 x [18, 3]", "[6, 5]", "3 x [2, 3]", "3 x [3, 3]", "3 x [4, 4]", "[4, 4]"
    assert set(treatments(optimizer).values()) == {
        "AdamW (table)",
        *(f"Muon on {x}" for x in folds),
    }


def without_layouts(path):
    """As format 2 wrote it."""
    with h5py.File(path, "r+") as file:
        entries = file["optimizer/vars"]
        for name in [x for x in entries if re.fullmatch(r"owner_\d+", x)]:
            owner = json.loads(entries.pop(name)[()].tobytes())[:3]
            entries[name] = np.frombuffer(json.dumps(owner).encode(), "uint8")


@pytest.mark.parametrize("rule", [ko.FusedMuon, ko.SOAP])
@pytest.mark.parametrize("way", ["unbuilt", "built", "format 2", "carried"])
def test_a_run_keeps_the_treatment_that_it_was_saved_with(rule, way, tmp_path):
    old, new, path = mixed_model(), mixed_model(), tmp_path / "run.weights.h5"
    for model in (old, new):  # SOAP gave these a basis in format 2, as no rule of today can
        for name in ("words", "norm", "adapted"):
            model.get_layer(name).trainable = False
    steps = [draw(k, [v.shape for v in old.trainable_weights]) for k in range(4)]
    train(blind := rule(0.1), old.trainable_weights, steps[:2])
    old.compile(blind, "mse")
    old.save_weights(path)
    if way == "carried":
        old.compile(rule(0.1), "mse")
        ko.carry_state(blind, old.optimizer, old.trainable_weights)
        assert treatments(old.optimizer) == treatments(blind)
        return
    if way == "format 2":
        without_layouts(path)
    new.compile(rule(0.1), "mse")
    if way != "unbuilt":
        new.optimizer.build(new.trainable_weights)
    new.load_weights(path)
    for model in (old, new):
        train(model.optimizer, model.trainable_weights, steps[2:])
    assert_same(
        [*new.trainable_weights, *new.optimizer.variables],
        [*old.trainable_weights, *blind.variables],
    )


@once
def test_a_file_that_is_refused_leaves_the_treatment_as_it_was(tmp_path):
    old, new = mixed_model(), mixed_model()
    (blind := ko.FusedMuon(state_dtype="int8")).build(old.trainable_weights)
    old.compile(blind, "mse")
    old.save_weights(tmp_path / "run.weights.h5")
    new.compile(ko.FusedMuon(), "mse")
    new.optimizer.build(new.trainable_weights)
    before = treatments(new.optimizer), list(map(id, new.optimizer.variables))
    with pytest.raises(ValueError, match="does not fit"):
        new.load_weights(tmp_path / "run.weights.h5")
    assert (treatments(new.optimizer), list(map(id, new.optimizer.variables))) == before


@only("tensorflow", path="fused")
@pytest.mark.parametrize("rule", [ko.FusedMuon, ko.SOAP])
@pytest.mark.parametrize("is_built", [False, True])
def test_a_tensorflow_checkpoint_keeps_its_treatment(rule, is_built, tmp_path):
    import tensorflow as tf

    old, new = mixed_model(), mixed_model()
    steps = [draw(k, [v.shape for v in old.trainable_weights]) for k in range(4)]
    train(blind := rule(0.1), old.trainable_weights, steps[:2])
    path = tf.train.Checkpoint(weights=old.weights, optimizer=blind).save(tmp_path / "run")
    new.compile(optimizer := rule(0.1), "mse")
    if is_built:
        optimizer.build(new.trainable_weights)
    checkpoint = tf.train.Checkpoint(weights=new.weights, optimizer=optimizer)
    checkpoint.restore(path).expect_partial()
    train(blind, old.trainable_weights, steps[2:])
    train(optimizer, new.trainable_weights, steps[2:])
    assert_same(new.weights, old.weights)
    checkpoint.save(tmp_path / "later")
