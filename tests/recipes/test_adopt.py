"""Taking over the run of a stock optimizer."""

import re
import warnings

import keras
import numpy as np
import pytest

import keras_opt as ko
from tests.models import fit, gradients, make_data, make_model
from tests.support import assert_close, assert_same, snapshot, tensor

stock = keras.optimizers


def adopted(model, **changes):
    """Returns what `adopt` has said."""
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        assert ko.adopt(model, **changes) is model.optimizer
    return " ".join(str(each.message) for each in caught)


def step(model, calls):
    for grads in calls:
        model.optimizer.apply([tensor(g) for g in grads], model.weights)


def distance(first, second):
    pairs = zip(snapshot(first), snapshot(second), strict=True)
    return np.sqrt(sum(np.sum((a - b) ** 2) for a, b in pairs))


def test_a_whole_adamw_recipe_ends_where_the_unbroken_run_does():
    def new_model():
        # An epsilon this large makes the formulas' difference stand out from float16's rounding.
        rate = stock.schedules.CosineDecay(0.02, 120)
        optimizer = stock.AdamW(rate, 0.1, epsilon=1e-4, use_ema=True, ema_momentum=0.9)
        optimizer.exclude_from_weight_decay(var_names=["bias"])
        scaler = stock.LossScaleOptimizer(optimizer, 2.0**10, dynamic_growth_steps=30)
        return make_model(scaler, "mixed_float16")

    x, y = make_data(50)
    unbroken, model, path = new_model(), new_model(), []
    for each in (unbroken, model):
        for i in range(0, len(x), 8):
            each.train_on_batch(x[i : i + 8], y[i : i + 8])
    said = adopted(model)
    assert isinstance(model.optimizer, ko.FP16Optimizer)
    assert (int(model.optimizer.iterations), float(model.optimizer.loss_scale)) == (50, 2.0**11)
    for i in range(0, len(x), 8):
        before = snapshot(unbroken.weights)
        for each in (unbroken, model):
            each.train_on_batch(x[i : i + 8], y[i : i + 8])
        path.append(distance(before, unbroken.weights))
    allowed = float(re.search(r"differs by about (\S+) of its length", said)[1]) * sum(path)
    assert distance(model.weights, unbroken.weights) < allowed < 0.01 * sum(path)
    assert float(model.optimizer.loss_scale) == float(unbroken.optimizer.dynamic_scale.numpy())
    for each in (unbroken, model):
        each.optimizer.finalize_variable_values(each.weights)
    assert distance(model.weights, unbroken.weights) < allowed


TINY = 1e-12  # an epsilon whose place in the formula makes no difference
STOCK = {
    "adam": lambda: stock.Adam(0.05, amsgrad=True, epsilon=TINY, weight_decay=0.1, clipnorm=1.0),
    "adamw": lambda: stock.AdamW(0.05, 0.1, epsilon=TINY, gradient_accumulation_steps=2),
    "sgd": lambda: stock.SGD(0.05, weight_decay=0.1, nesterov=True),
    "momentum": lambda: stock.SGD(0.05, 0.9, nesterov=True, weight_decay=0.1, global_clipnorm=2.0),
    "rmsprop": lambda: stock.RMSprop(0.05, momentum=0.5, epsilon=TINY, centered=True),
    "adagrad": lambda: stock.Adagrad(0.05, weight_decay=0.1, clipvalue=1.0),
    "lion": lambda: stock.Lion(0.05, weight_decay=0.1, use_ema=True, ema_overwrite_frequency=4),
}


@pytest.mark.parametrize("at", [0, 5])
@pytest.mark.parametrize("make", STOCK.values(), ids=STOCK)
def test_each_stock_optimizer_goes_on_as_it_would_have(make, at):
    unbroken, model, calls = make_model(make()), make_model(make()), gradients(10)
    step(unbroken, calls)
    step(model, calls[:at])
    adopted(model)
    step(model, calls[at:])
    assert type(model.optimizer).__module__.startswith("keras_opt")
    assert_close(model.weights, unbroken.weights, atol=1e-5)


def test_fit_goes_on_with_the_changes_and_the_model_saves(tmp_path):
    model, data = make_model(stock.Adam(0.05)), make_data()
    fit(model, *data)
    assert "after the bias correction" in adopted(model, state_dtype="bfloat16")
    fit(model, *data)
    model.save(tmp_path / "model.keras")
    loaded = keras.saving.load_model(tmp_path / "model.keras").optimizer
    assert (type(loaded), loaded.state_dtype, int(loaded.iterations)) == (
        ko.FusedAdam,
        "bfloat16",
        8,
    )


@pytest.mark.parametrize(
    ("make", "changes", "message"),
    [
        (lambda: None, {}, "no optimizer"),
        (stock.Nadam, {}, "Nadam"),
        (ko.FusedAdam, {}, "carry_state"),
        (stock.Adam, {"state_dtype": "int4"}, "state_dtype"),
    ],
)
def test_what_cannot_be_adopted_is_left_as_it_was(make, changes, message):
    model = make_model(optimizer := make())
    before = snapshot(model.weights)
    with pytest.raises(ValueError, match=message):
        ko.adopt(model, **changes)
    assert getattr(model, "optimizer", None) is optimizer
    assert_same(model.weights, before)


def test_a_stock_optimizers_file_points_to_adopt(tmp_path):
    model, ours = make_model(stock.AdamW()), make_model(ko.FusedAdam())
    step(model, gradients(1))
    model.save_weights(tmp_path / "run.weights.h5")
    ours.optimizer.build(ours.weights)
    with pytest.raises(ValueError, match="adopt"):
        ours.load_weights(tmp_path / "run.weights.h5")
