"""What Muon, SOAP and Adafactor do with a variable's shape."""

import math
import subprocess
import sys

import keras
import numpy as np
import pytest

import keras_opt as ko
from keras_opt._backend import tensors
from tests.models import Pair, Zeros, draw, gradients, train
from tests.rules import formulas
from tests.rules.table import RULES
from tests.support import assert_close, assert_same, snapshot, tensor, to_numpy, variable

once, only = pytest.mark.once, pytest.mark.only
matrix_rules = pytest.mark.parametrize("name", ["adafactor", "muon", "soap"])


@only("torch")
@matrix_rules
def test_variables_of_one_shape_keep_their_own_counts(name):
    shapes = ((3, 4), (4, 3), (3, 4), (3, 4), (), (2, 3, 4))
    steps = gradients(8, shapes)
    steps[0][0] = steps[1][0] = steps[3][2] = None
    Pair(lambda o: o.rule(RULES[name]), shapes=shapes).train(steps).check()


@only(path="fused")
@matrix_rules
def test_kernels_of_more_axes_follow_the_formula(name):
    shapes = ((2, 3, 4), (2, 3, 4))
    Pair(lambda o: o.rule(RULES[name]), shapes=shapes).train(gradients(5, shapes)).check()


@only("torch")
@matrix_rules
@pytest.mark.parametrize("size", [0.0, 1e-30, 1e15])
def test_extreme_gradients_and_empty_variables_give_finite_weights(name, size):
    shapes = ((3, 4), (0, 4), (1, 1))
    pair = Pair(lambda o: o.rule(RULES[name]), shapes=shapes)
    train(pair.optimizer, pair.variables, [[size * g for g in x] for x in gradients(5, shapes)])
    assert all(np.isfinite(w).all() for w in snapshot(pair.variables))


@only("torch")
@matrix_rules
def test_a_nan_gradient_shows_in_its_own_variable_alone(name):
    shapes = ((3, 4), (3, 4))
    pair, steps = Pair(lambda o: o.rule(RULES[name]), shapes=shapes), gradients(5, shapes)
    pair.loop.train(steps)
    steps[0][0][0, 0] = np.nan
    train(pair.optimizer, pair.variables, steps)
    assert np.isnan(to_numpy(pair.variables[0])).any()
    assert_close(pair.variables[1:], pair.loop.weights[1:])


def muon_step(g, inputs):
    """The first change of a variable whose first axes hold so many inputs, at rate 1."""
    s = Zeros()
    s.t, flat = 1, g.reshape(inputs, -1) if inputs else g.ravel()
    return formulas.muon(0 * flat, flat, s, 1.0, 0.0).reshape(g.shape)


def small_network():
    tokens = keras.Input((6,), dtype="int32")
    x = keras.layers.Embedding(9, 8, name="embedding")(tokens)
    x = keras.layers.MultiHeadAttention(2, 3, name="attention")(x, x)
    x = keras.layers.Conv1D(5, 3, name="conv")(x)
    return keras.Model(tokens, keras.layers.Dense(4, name="head")(x))


FOLDS = {
    **dict.fromkeys(("attention/query", "attention/key", "attention/value"), 8),
    "attention/attention_output": 6,
    "conv": 24,
    "head": 0,
}


@only("torch")
@pytest.mark.parametrize(
    ("arguments", "changes"),
    [
        ({}, {}),
        ({"exclude_layers": ["head", "^conv"]}, {"conv": 0}),
        ({"exclude_layers": "conv"}, {"conv": 0}),
        ({"exclude_embeddings": False}, {"embedding": 9}),
        ({"groups": [ko.Group("conv", muon=False)]}, {"conv": 0}),
        ({"groups": [ko.Group("embedding|query|head", muon=True)]}, {"embedding": 9, "head": 5}),
        ({"groups": [ko.Group("conv", input_axes=1)]}, {"conv": 3}),
    ],
)
def test_muon_folds_each_kernel_where_its_inputs_end(arguments, changes):
    variables = (model := small_network()).trainable_variables
    grads = draw(1, [v.shape for v in variables])
    for each in variables:
        each.assign(np.zeros(each.shape, "float32"))
    optimizer = ko.FusedMuon.from_config(ko.FusedMuon(1.0, **arguments).get_config())
    model.compile(optimizer)
    train(optimizer, variables, [grads])
    for each, g in zip(variables, grads, strict=True):
        inputs = 0 if each.name == "bias" else (FOLDS | changes).get(each.path.rpartition("/")[0])
        assert_close([each], [muon_step(g, inputs)], atol=2e-5)


@once
def test_muon_keeps_its_choice_when_a_loaded_model_has_other_paths(tmp_path):
    model = keras.Sequential([keras.Input((3,)), keras.layers.Dense(4), keras.layers.Dense(4)])
    model.compile(ko.FusedMuon(0.1, exclude_layers=[f"^{model.weights[2].path}"]), "mse")
    steps = gradients(4, [v.shape for v in model.weights])
    train(model.optimizer, model.weights, steps[:2])
    model.save(tmp_path / "run.keras")
    loaded = keras.saving.load_model(tmp_path / "run.keras")
    for each in (model, loaded):
        train(each.optimizer, each.weights, steps[2:])
    assert_same(loaded.weights, model.weights)


@once
def test_an_exclusion_that_is_edited_into_a_config_holds():
    old, weights = ko.FusedMuon(), [variable(np.eye(2), name="head")]
    old.build(weights)
    new = ko.FusedMuon.from_config(old.get_config() | {"exclude_layers": ["head"]})
    new.build(weights)
    assert [ko.memory_report(each)["moments"] for each in (old, new)] == [16, 32]


@once
def test_a_groups_decay_holds_under_muons_adam_too():
    variables = [variable([1.0], name=name) for name in ("plain", "none", "own")]
    groups = [
        ko.Group("none", weight_decay=0.0),
        ko.Group("own", weight_decay=0.0, adam_weight_decay=0.5),
    ]
    train(ko.FusedMuon(1.0, adam_weight_decay=0.25, groups=groups), variables, [[[0.0]] * 3])
    assert np.concatenate(snapshot(variables)).tolist() == [0.75, 1, 0.5]


@once
def test_muon_tells_of_a_fold_or_an_exclusion_that_cannot_be():
    with pytest.raises(ValueError, match="leaves no outputs"):
        ko.FusedMuon(groups=[ko.Group("", input_axes=2)]).build([variable(np.ones((2, 2)))])
    with pytest.raises(ValueError, match="`exclude_layers` matches no variable"):
        ko.FusedMuon(exclude_layers=["haed"]).build([variable(np.ones((2, 2)), name="head")])


@only(path="fused")
@pytest.mark.parametrize(("is_fast", "tolerance"), [(False, 1e-4), (True, 0.05)])
def test_muon_orthogonalizes_a_long_matrix_with_a_wide_spectrum(is_fast, tolerance, monkeypatch):
    """On its Gram matrix, in float32 or in bfloat16."""
    monkeypatch.setattr(tensors, "has_fast_bfloat16", lambda like: is_fast)
    rng = np.random.default_rng(0)
    left, _, right = np.linalg.svd(rng.normal(size=(300, 128)), full_matrices=False)
    g = left * np.logspace(0, -4 if tolerance < 0.01 else -1.5, 128) @ right
    w, expected = variable(np.zeros(g.shape)), muon_step(g, 300)
    ko.FusedMuon(1.0).apply([tensor(g)], [w])
    error = np.linalg.norm(to_numpy(w) - expected) / np.linalg.norm(expected)
    assert (1e-3 if is_fast else 0) < error < tolerance


@once
@pytest.mark.parametrize(
    ("optimizer", "most"), [(ko.FusedAdafactor(), 0.05), (ko.FusedMuon(state_dtype="int8"), 1.1)]
)
def test_the_state_of_a_matrix_is_small(optimizer, most):
    shape = (256, 1024)
    optimizer.build([variable(np.zeros(shape))])
    assert sum(ko.memory_report(optimizer).values()) < most * math.prod(shape)


MANY_DECOMPOSITIONS = """
import jax, keras, numpy as np, keras_opt as ko

random = np.random.default_rng(0)
variables = [keras.Variable(random.random((3, 64 + n % 2, 64), "float32") - 0.5) for n in range(8)]
optimizer = ko.SOAP(precondition_frequency=1)
optimizer.build(variables)
step = jax.jit(optimizer.stateless_apply)
weights, state = [v.value for v in variables], [v.value for v in optimizer.variables]
for _ in range(100):
    weights, state = jax.block_until_ready(step(state, weights, weights))
assert np.isfinite(weights[0]).all() and not np.allclose(weights[0], variables[0].numpy())
"""


@only("jax", path="fused")
def test_soaps_batched_decompositions_do_not_deadlock_xlas_threads():
    # In a process of its own, since nothing can interrupt the deadlock.
    subprocess.run([sys.executable, "-c", MANY_DECOMPOSITIONS], check=True, timeout=600)
