"""One model, its nestings and the checks that every engine must pass."""

import contextlib
import functools
import re
import warnings

import keras
import numpy as np
import pytest

import keras_opt as ko
from tests import models
from tests.rules.table import RULES
from tests.support import ROOT, assert_close, assert_same, reference_path, snapshot

ROWS, WIDTH, BAG, BATCH, STEPS = 4096, 8, 3, 32, 4
SHARED_ID = 7


def ours():
    halves = ko.SparseDense(ko.RowwiseAdagrad(0.1), ko.FusedAdam(0.01), global_clipnorm=0.05)
    return ko.FP16Optimizer(ko.ExponentialAverage(halves, 0.5), scale_window=3)


def accumulating():
    shared = {"clipnorm": 0.02, "gradient_accumulation_steps": 2}
    halves = ko.SparseDense(ko.LazyAdam(0.01, **shared), ko.FusedAdam(0.01, **shared))
    return ko.FP16Optimizer(ko.StochasticWeightAverage(ko.Lookahead(halves, k=2), start_step=0))


def stock():
    # SGD, unlike Adam, shows a gradient that is too large by the number of replicas.
    inner = keras.optimizers.SGD(0.1, momentum=0.5, clipvalue=0.05)
    return ko.FP16Optimizer(ko.ExponentialAverage(inner, 0.5))


PATHS = {"fused": contextlib.nullcontext, "reference": reference_path}
CASES = [(ours, "fused"), (accumulating, "fused"), (stock, "fused"), (ours, "reference")]
each_case = pytest.mark.parametrize(("nesting", "path"), CASES)
every_rule = pytest.mark.parametrize("entry", RULES.values(), ids=RULES)
# One for each way in which a rule uses the step, where every `fit` takes seconds to trace.
_KINDS = ("adam", "prodigy", "soap", "lazyadam", "ensemble")
every_kind_of_rule = pytest.mark.parametrize("entry", map(RULES.get, _KINDS), ids=_KINDS)
stays_sparse = pytest.mark.filterwarnings("error:The gradient of the table")


def batches(steps=STEPS):
    """Both halves of each batch look up SHARED_ID, and all four quarters of the table."""
    random = np.random.default_rng(0)
    ids = random.choice(np.arange(0, ROWS, 93), (steps * BATCH, BAG)).astype("int32")
    ids[:: BATCH // 2, 0] = SHARED_ID
    return ids, random.normal(size=(steps * BATCH, 1)).astype("float32")


def overflowing_batch():
    """Only the last replica's gradients overflow."""
    ids, targets = batches(1)
    targets[-1] = 3e38
    return ids, targets


def new_model(seed=0, **table_arguments):
    """One table with a pooled lookup, and one with a plain, masked one."""
    ids = keras.Input((BAG,), dtype="int32")
    table = ko.layers.SparseEmbedding(ROWS, WIDTH, combiner="sum", name="table", **table_arguments)
    plain = ko.layers.SparseEmbedding(ROWS, WIDTH, mask_zero=True, name="plain")
    x = keras.layers.Concatenate()([table(ids), keras.ops.mean(plain(ids), axis=1)])
    x = keras.layers.Dense(4, "tanh", name="hidden")(x)
    model = keras.Model(ids, keras.layers.Dense(1, name="out")(x))
    return seeded(model, seed)


def model_with_tables():
    """One `EmbeddingTables`, with padding and with two features in one table."""
    ids = keras.Input((BAG,), dtype="int32")
    features = {"bag": ko.Feature("embeddings", "mean"), "first": ko.Feature("embeddings")}
    tables = ko.layers.EmbeddingTables({"embeddings": ko.Table(ROWS, WIDTH)}, features, "concat")
    x = tables({"bag": keras.ops.where(ids % 2 == 0, -1, ids), "first": ids[:, 0]})
    x = keras.layers.Dense(4, "tanh", name="hidden")(x)
    return seeded(keras.Model(ids, keras.layers.Dense(1, name="out")(x)), 0)


def seeded(model, seed):
    random = np.random.default_rng(seed)
    for variable in model.weights:
        variable.assign(random.normal(0, 0.3, variable.shape).astype("float32"))
    return model


def run_from_the_manual(telltale, **names):
    """Runs the block of docs/devices.md that holds `telltale`, and returns what it defines."""
    blocks = re.findall(r"```py\n(.*?)```", (ROOT / "docs/devices.md").read_text(), re.DOTALL)
    (block,) = (block for block in blocks if telltale in block)
    x, y = batches(1)
    names = {"keras": keras, "ko": ko, "make_model": new_model, "x": x, "y": y, **names}
    exec(block, names)
    return names


class OneDevice:
    """An engine says how to build under it, how to feed it, and what each replica holds."""

    def scope(self):
        return contextlib.nullcontext()

    def compiled(self, nesting, new_model=new_model):
        with self.scope():
            model = new_model()
            model.compile(nesting(), "mse")
        return model

    def fit(self, model, ids, targets):
        model.fit(ids, targets, batch_size=BATCH, shuffle=False, verbose=0)

    def replicas(self, variables):
        """Each replica's values. Subclasses may give the `copies` of one variable instead."""
        return zip(*map(self.copies, variables), strict=True)


def everything(model):
    return [*model.weights, *model.optimizer.variables]


def averages(model):
    with model.optimizer.averaged():
        return snapshot(model.weights)


@functools.cache
def on_one_device(nesting, new_model=new_model):
    """All variables and the averages after `batches`. Call it before any engine is switched on."""
    engine = OneDevice()
    model = engine.compiled(nesting, new_model)
    engine.fit(model, *batches())
    return snapshot(everything(model)), averages(model)


def assert_replicas_agree(engine, model):
    first, second = engine.replicas(everything(model))
    assert_same(second, first)


def check_training(engine, nesting, expected, new_model=new_model):
    model = engine.compiled(nesting, new_model)
    engine.fit(model, *batches())
    assert int(model.optimizer.skipped_steps) == 0
    assert_close(everything(model), expected[0])
    with model.optimizer.averaged():
        assert_close(model.weights, expected[1])
        assert_replicas_agree(engine, model)
    assert_close(everything(model), expected[0])
    assert_replicas_agree(engine, model)
    return model


def check_overflow(engine, model):
    optimizer = model.optimizer
    guarded = [*model.weights, *optimizer.inner_optimizer.variables]
    before, scale = snapshot(guarded), float(optimizer.loss_scale)
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", "(overflow|invalid value) encountered")
        engine.fit(model, *overflowing_batch())
    assert_same(guarded, before)
    assert (int(optimizer.skipped_steps), float(optimizer.loss_scale)) == (1, scale / 2)
    assert_replicas_agree(engine, model)


def check_saving(engine, model, folder):
    model.save(folder / "model.keras")
    with engine.scope():
        loaded = keras.saving.load_model(folder / "model.keras")
    assert_same(everything(loaded), everything(model))
    assert_replicas_agree(engine, loaded)
    return loaded


def check_all(engine, nesting, expected, folder):
    """Returns the trained model, and the one loaded from its file."""
    model = check_training(engine, nesting, expected)
    check_overflow(engine, model)
    return model, check_saving(engine, model, folder)


def trained_with(engine, entry):
    """One layer, whose kernel a mesh may split, after two steps of a rule from the table."""

    def small_model():
        layers = [keras.Input((4,)), keras.layers.Dense(4, name="by_rows")]
        return seeded(keras.Sequential(layers), 0)

    x = np.random.default_rng(0).normal(size=(2 * BATCH, 4)).astype("float32")
    model = engine.compiled(lambda: entry.make(global_clipnorm=0.5), small_model)
    engine.fit(model, x, np.sin(x))
    return model


def check_rule(engine, entry, alone):
    model = trained_with(engine, entry)
    assert_close(everything(model), everything(alone))
    assert_replicas_agree(engine, model)


# Nestings for `shard_state`, each with the type of the model's variables.
SHARDED = {
    "wrapped": (
        lambda **given: ko.FP16Optimizer(
            ko.ExponentialAverage(
                ko.Lookahead(ko.FusedAdam(0.01, global_clipnorm=0.05, **given), k=2), 0.5
            )
        ),
        "float32",
    ),
    "accumulating": (
        lambda **given: ko.FusedSGD(0.1, 0.9, gradient_accumulation_steps=2, use_ema=True, **given),
        "float32",
    ),
    "sums": (lambda **given: ko.FusedLamb(0.01, **given), "float32"),
    "8-bit state": (lambda **given: ko.FusedAdam(0.01, state_dtype="int8", **given), "float32"),
    "16-bit": (
        lambda **given: ko.FusedAdam(0.01, state_dtype="bfloat16", master_weights=False, **given),
        "bfloat16",
    ),
    "masters": (lambda **given: ko.FusedAdam(0.01, **given), "bfloat16"),
}


def wide_model(case, **arguments):
    """Its variables divide evenly, unevenly, and not at all."""
    nesting, dtype = SHARDED[case]
    layers = [keras.layers.Dense(width, "tanh", dtype=dtype) for width in (128, 201, 1)]
    model = seeded(keras.Sequential([keras.Input((64,)), *layers]), 0)
    model.compile(nesting(**arguments), "mse")
    return model


def take_steps(model, steps):
    """With the same gradients on any number of devices, so that roundings fall the same way."""
    models.train(model.optimizer, model.weights, [models.draw(n, shapes_of(model)) for n in steps])
    return model


def shapes_of(model):
    return [variable.shape for variable in model.weights]


def outcome(model):
    slots = (model.optimizer.state_of(variable).values() for variable in model.weights)
    return snapshot([*model.weights, *(slot for each in slots for slot in each)])


def wide_batches():
    x = np.random.default_rng(0).normal(0, 0.3, (STEPS * BATCH, 64)).astype("float32")
    return x, np.sin(x[:, :1])


def bytes_of(arrays):
    return sum(array.nbytes for array in arrays)


def check_monitor(engine):
    """Its figures are those of one device, and the model trains on without it."""
    found = []
    for each in (OneDevice(), engine):
        with getattr(each, "running", contextlib.nullcontext)():
            model, monitor = each.compiled(plain_halves), ko.callbacks.Monitor(every=2)
            for callbacks in ([monitor], []):
                model.fit(*batches(), BATCH, shuffle=False, verbose=0, callbacks=callbacks)
            last = monitor.history[-1]
            by_layer = (last[name].values() for name in ("layer_gradient_norms", "layer_updates"))
            found.append([*(np.array([*values]) for values in by_layer), *snapshot(model.weights)])
    assert_close(*found, rtol=1e-3)


def plain_halves():
    return ko.SparseDense(ko.RowwiseAdagrad(0.1), ko.optimizers.Nadam(0.01))
