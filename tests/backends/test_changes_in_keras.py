"""If Keras renames a private name that we use, a run gives the right result or an error.

A rename is planted in the loaded Keras, by rewriting the code objects of all its functions.
"""

import ast
import contextlib
import functools
import re
import sys
import types
import warnings
from pathlib import Path

import keras
import numpy as np
import pytest
from keras.src.saving import saving_lib

import keras_opt as ko
from tests.models import fit, make_data, make_model
from tests.support import assert_same, snapshot

pytestmark = pytest.mark.once

X, Y = make_data()


@functools.cache
def keras_code():
    """Keras's modules and classes, and its functions."""
    keras.optimizers.AdamW()  # on torch, this imports more of Keras
    found = {}

    def visit(x):
        home = getattr(x, "__globals__", {}).get("__name__") or getattr(x, "__module__", "")
        is_keras = isinstance(x, type | types.FunctionType) and str(home).startswith("keras.")
        if isinstance(x, property):
            return [*map(visit, (x.fget, x.fset))]
        if isinstance(x, classmethod | staticmethod | types.FunctionType):
            visit(getattr(x, "__wrapped__", None))
        if is_keras and id(x) not in found:
            found[id(x)] = x
            for member in vars(x).values():
                visit(member)
        return None

    modules = [module for name, module in sys.modules.items() if name.startswith("keras.src")]
    for value in [value for module in modules for value in vars(module).values()]:
        if isinstance(value, type | types.FunctionType):
            visit(value)
    classes = [x for x in found.values() if isinstance(x, type)]
    return modules + classes, [x for x in found.values() if not isinstance(x, type)]


def rewritten(x, old):
    if isinstance(x, types.CodeType):
        parts = "co_names", "co_consts", "co_varnames", "co_cellvars", "co_freevars"
        return x.replace(**{part: rewritten(getattr(x, part), old) for part in parts})
    if isinstance(x, tuple):
        return tuple(rewritten(each, old) for each in x)
    return f"{old}_renamed" if isinstance(x, str) and x == old else x


@functools.cache
def words_in(code):
    inner = (x for x in code.co_consts if isinstance(x, types.CodeType))
    texts = (x for x in code.co_consts if isinstance(x, str))
    return {*code.co_names, *code.co_varnames, *texts}.union(*map(words_in, inner))


@contextlib.contextmanager
def renamed(name):
    owners, functions = keras_code()
    with pytest.MonkeyPatch.context() as patch:
        for function in (x for x in functions if name in words_in(x.__code__)):
            patch.setattr(function, "__code__", rewritten(function.__code__, name))
        for owner in (x for x in owners if name in vars(x)):
            patch.setattr(owner, f"{name}_renamed", vars(owner)[name], raising=False)
            patch.delattr(owner, name)
        keras.backend.clear_session(free_memory=False)
        yield
    keras.backend.clear_session(free_memory=False)


def names_that_we_use():
    words = set()
    for path in (Path(ko.__file__).parent / "_keras").glob("*.py"):
        for node in ast.walk(ast.parse(path.read_text())):
            words.add(getattr(node, "attr", None) or getattr(node, "arg", None))
            words.add(node.value if isinstance(node, ast.Constant) else None)
    private = {word for word in words if isinstance(word, str) and re.fullmatch(r"_[a-z]\w*", word)}
    of_keras = set().union(*(words_in(function.__code__) for function in keras_code()[1]))
    unlisted = {"state_mapping", "H5IOStore", "failed_saveables", "weights_store"}
    return sorted((private | unlisted) & of_keras)


def resumed(folder):
    def new():
        return make_model(ko.ExponentialAverage(ko.Lookahead(ko.FusedAdam(0.1), k=3), 0.5))

    first, second = new(), new()
    path = folder / "run.weights.h5"
    saves = keras.callbacks.ModelCheckpoint(path, save_weights_only=True, save_freq=3)
    fit(first, X, Y, callbacks=[saves, ko.callbacks.UseAverage()])
    second.load_weights(path)
    loaded = snapshot(second.weights)
    fit(second, X, Y, callbacks=[ko.callbacks.UseAverage()])
    return [*loaded, *second.weights, *second.optimizer.variables]


def stock_with_masters_and_exclusions(folder):
    stock = keras.optimizers.AdamW(0.1, weight_decay=0.5)
    model = make_model(dtype="bfloat16")
    stock.exclude_from_weight_decay(model.weights[1:], ["gamma"])
    model.weights[0].constraint = keras.constraints.NonNeg()
    model.compile(ko.FP16Optimizer(stock), "mse")
    fit(model, X, Y)
    return model.weights


def adopted(folder):
    options = {"use_ema": True, "gradient_accumulation_steps": 3, "weight_decay": 0.5}
    stock = keras.optimizers.AdamW(0.1, **options)
    stock.exclude_from_weight_decay(var_names=["bias"])
    fit(model := make_model(stock), X, Y)
    ko.adopt(model)
    fit(model, X, Y)
    return model.weights


def swapped_by_keras(folder):
    model = make_model(ko.Lookahead(ko.FusedAdam(0.1, use_ema=True, ema_momentum=0.5)))
    model.weights[0].constraint = keras.constraints.NonNeg()
    callbacks = [keras.callbacks.SwapEMAWeights()]
    return [np.array(fit(model, X, Y, validation_data=(X, Y), callbacks=callbacks)["val_loss"])]


def with_a_table(folder):
    table = ko.layers.SparseEmbedding(2**17 + 1, 8, combiner="sum", dtype="mixed_bfloat16")
    model = keras.Sequential([keras.Input((3,), dtype="int32"), table])
    model.compile(ko.SparseDense(ko.RowwiseAdagrad(0.1), ko.FusedAdam()), "mse")
    fit(model, ids := (X > 0).astype("int32"), targets := np.ones((len(X), 8)))
    model.save(folder / "table.keras")
    fit(model := keras.saving.load_model(folder / "table.keras"), ids, targets)
    return [model.weights[0][:2]]


RUNS = resumed, stock_with_masters_and_exclusions, adopted, swapped_by_keras, with_a_table


def outcome(run, folder):
    keras.utils.set_random_seed(0)
    with warnings.catch_warnings(action="ignore"):  # a warning is not enough
        return snapshot(run(folder))


@pytest.fixture(scope="module")
def right(tmp_path_factory):
    return {run: outcome(run, tmp_path_factory.mktemp("runs")) for run in RUNS}


def test_the_names_are_found():
    assert {"_iterations", "_load_state", "_save_model", "_constraint"} < set(names_that_we_use())


@pytest.mark.parametrize("name", names_that_we_use())
def test_a_rename_gives_the_right_result_or_an_error(name, right, tmp_path):
    with renamed(name):
        fit(make_model(keras.optimizers.AdamW(use_ema=True)), X, Y)  # Keras itself still works
        for run in RUNS:
            try:
                got = outcome(run, tmp_path)
            except (AttributeError, KeyError, RuntimeError, ValueError):
                continue
            assert_same(got, right[run])


def test_state_loads_if_keras_closes_its_file_in_another_way(right, tmp_path, monkeypatch):
    plain = saving_lib.H5IOStore.close
    # A property hides what we put on the instance, as if Keras called another method.
    unhookable = property(lambda store: functools.partial(plain, store), lambda store, _: None)
    monkeypatch.setattr(saving_lib.H5IOStore, "close", unhookable)
    for run in (resumed, with_a_table):
        assert_same(outcome(run, tmp_path), right[run])


def test_a_fit_that_bypasses_the_link_raises(monkeypatch):
    monkeypatch.delattr(keras.Model, "fit")
    with pytest.raises(RuntimeError, match="keras_opt relies on"):
        fit(make_model(ko.FusedAdam()), X, Y)
