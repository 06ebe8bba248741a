"""Configs, `.keras` files and weight files hold a whole run, for every kind of nesting."""

import json
import re
import warnings

import keras
import numpy as np
import pytest

import keras_opt as ko
from tests.models import (
    BATCH,
    Interrupt,
    Interrupted,
    Loop,
    Pair,
    draw,
    fit,
    full_stack,
    gradients,
    levels,
    make_data,
    make_model,
    make_variables,
    number,
    ours,
    overflowing,
    train,
)
from tests.support import (
    BACKEND,
    ROOT,
    assert_close,
    assert_same,
    reference_path,
    snapshot,
    to_numpy,
    variable,
)

once = pytest.mark.once
fused_only = pytest.mark.only(path="fused")


def adam(o, **options):
    return o.FusedAdam(0.05, weight_decay=0.1, **options)


def scheduled(o):
    rate = keras.optimizers.schedules.ExponentialDecay(0.1, decay_steps=4, decay_rate=0.5)
    return o.FusedAdam(rate, amsgrad=True, beta_2=0.5, gradient_accumulation_steps=2)


def windowed(o, inner):
    return o.ModelAverage(inner, min_average_window=4, max_average_window=4)


def scaler_inside(o):
    return o.StochasticWeightAverage(
        o.Lookahead(o.FP16Optimizer(adam(o), scale_window=4), k=3), start_step=0
    )


def around_stock(o):
    return o.FP16Optimizer(windowed(o, o.Lookahead(o.SGD(0.1, momentum=0.5), k=3)), scale_window=4)


NESTS = {
    "adam": (adam, "float32"),
    "adam_with_masters": (adam, "bfloat16"),
    "schedule_and_accumulation": (scheduled, "float32"),
    "use_ema": (lambda o: adam(o, use_ema=True, ema_overwrite_frequency=5), "float32"),
    "two_lookaheads": (lambda o: o.Lookahead(o.Lookahead(adam(o), k=2), k=3), "float32"),
    "two_averages": (lambda o: windowed(o, o.ExponentialAverage(adam(o), every=2)), "float32"),
    "full_stack": (full_stack, "float16"),
    "scaler_inside": (scaler_inside, "float32"),
    "around_stock": (around_stock, "float16"),
}

OTHER_THAN_DEFAULTS = {
    "FusedAdam": {
        "learning_rate": 0.25,
        "beta_1": 0.8,
        "beta_2": 0.9,
        "epsilon": 1e-3,
        "weight_decay": 0.1,
        "adam_w_mode": False,
        "bias_correction": False,
        "amsgrad": True,
        "global_clipnorm": 2.0,
        "gradient_accumulation_steps": 3,
        "loss_scale_factor": 4.0,
        "use_ema": True,
        "ema_momentum": 0.5,
        "ema_overwrite_frequency": 7,
        "groups": [ko.Group("w1", learning_rate_scale=0.5, weight_decay=0.0)],
    },
    "Lookahead": {"alpha": 0.25, "k": 3, "slow_start": "after_first_step"},
    "ExponentialAverage": {"decay": 0.9, "warmup": True, "every": 2, "start_step": 3},
    "StochasticWeightAverage": {"every": 2, "start_step": 3},
    "ModelAverage": {"average_window_rate": 0.5, "min_average_window": 2, "max_average_window": 9},
    "FP16Optimizer": {
        "init_scale": 64.0,
        "scale_factor": 4.0,
        "scale_window": 9,
        "tolerance": 0.25,
        "threshold": 2.0,
        "min_loss_scale": 0.5,
        "memory_efficient": True,
    },
}


def construct(name):
    inner = [] if name == "FusedAdam" else [ko.FusedAdam(0.25)]
    return getattr(ko, name)(*inner, name="chosen", **OTHER_THAN_DEFAULTS[name])


def through_json(optimizer):
    text = json.dumps(keras.optimizers.serialize(optimizer))
    return keras.optimizers.deserialize(json.loads(text))


def first_steps(loop):
    """Seven updates, which end in mid-window; with a scaler, an overflow comes among them."""
    return [*gradients(2), *([overflowing()] if loop.scaler else []), *gradients(5, start=3)]


def stopped_in_mid_run(nest, dtype="float32"):
    model, loop = make_model(nest(ours), dtype), Loop(nest)
    train(model.optimizer, model.weights, first_steps(loop))
    return model, loop.train(first_steps(loop))


def reloaded(model, folder):
    model.save(folder / "model.keras")
    with warnings.catch_warnings():
        warnings.simplefilter("error", UserWarning)  # Keras only warns when it drops state.
        return keras.saving.load_model(folder / "model.keras")


@once
@pytest.mark.parametrize("name", OTHER_THAN_DEFAULTS)
def test_a_config_holds_every_argument_and_the_format_version(name):
    optimizer = construct(name)
    assert isinstance(optimizer, keras.optimizers.Optimizer)
    assert keras.optimizers.serialize(optimizer)["registered_name"] == f"keras_opt>{name}"
    restored = through_json(optimizer)
    assert isinstance(restored, getattr(ko, name))
    expected = {**OTHER_THAN_DEFAULTS[name], "name": "chosen", "format_version": 3}
    config = restored.get_config()
    if groups := expected.pop("groups", None):
        assert repr(restored.groups) == repr(tuple(groups))
    assert {key: config[key] for key in expected} == expected
    assert number(restored.learning_rate) == 0.25


@once
@pytest.mark.parametrize("name", OTHER_THAN_DEFAULTS)
def test_a_config_from_a_newer_format_is_refused(name):
    config = {**construct(name).get_config(), "format_version": 4}
    with pytest.raises(ValueError, match=r"(?is)(?=.*version)(?=.*\b4\b)"):
        getattr(ko, name).from_config(config)


@once
def test_from_config_leaves_its_argument_alone():
    config = full_stack(ours).get_config()
    before = json.dumps(config)
    ko.FP16Optimizer.from_config(config)
    assert json.dumps(config) == before


@fused_only
@pytest.mark.parametrize("name", NESTS)
def test_every_nesting_resumes_exactly_from_both_kinds_of_file(name, tmp_path):
    nest, dtype = NESTS[name]
    model, loop = stopped_in_mid_run(nest, dtype)
    model.save_weights(tmp_path / "model.weights.h5")
    from_weights = make_model(nest(ours), dtype)
    from_weights.optimizer.build(from_weights.trainable_variables)
    from_weights.load_weights(tmp_path / "model.weights.h5")
    resumed = [reloaded(model, tmp_path), from_weights]

    later = gradients(5, start=8)
    train(model.optimizer, model.weights, later)
    loop.train(later)
    for other in resumed:
        train(other.optimizer, other.weights, later)
        assert_same(other.weights, model.weights)
        assert_same(other.optimizer.variables, model.optimizer.variables)
        loop.check(other.optimizer, other.weights)


def test_fit_goes_on_from_a_saved_model_as_if_unbroken(tmp_path):
    model, (x, y) = make_model(full_stack(ours)), make_data(14, spoiled=[3])
    fit(model, x[: 7 * BATCH], y[: 7 * BATCH])
    model = reloaded(model, tmp_path)
    fit(model, x[7 * BATCH :], y[7 * BATCH :])
    Loop(full_stack).fit(x, y).check(model.optimizer, model.weights)


@fused_only
def test_backup_and_restore_goes_on_as_if_unbroken(tmp_path):
    def backup():
        return keras.callbacks.BackupAndRestore(tmp_path / "backup")

    x, y = make_data(7)
    with pytest.raises(Interrupted):
        fit(make_model(full_stack(ours)), x, y, epochs=2, callbacks=[backup(), Interrupt(1)])
    model = make_model(full_stack(ours))
    assert len(fit(model, x, y, epochs=2, callbacks=[backup()])["loss"]) == 1
    Loop(full_stack).fit(x, y, epochs=2).check(model.optimizer, model.weights)


@fused_only
def test_a_file_from_the_fused_path_resumes_on_the_reference_path(tmp_path):
    model, loop = stopped_in_mid_run(full_stack)
    with reference_path():
        model = reloaded(model, tmp_path)
        train(model.optimizer, model.weights, gradients(2, start=8))
    loop.train(gradients(2, start=8)).check(model.optimizer, model.weights)


@fused_only
@pytest.mark.parametrize("name", ["adam", "full_stack", "scaler_inside", "around_stock"])
def test_load_weights_before_the_first_step_restores_the_state(name, tmp_path):
    nest, dtype = NESTS[name]
    saved, loop = stopped_in_mid_run(nest, dtype)
    saved.save_weights(tmp_path / "model.weights.h5")
    model = make_model(nest(ours), dtype)
    model.load_weights(tmp_path / "model.weights.h5")
    train(model.optimizer, model.weights, gradients(3, start=8))
    loop.train(gradients(3, start=8)).check(model.optimizer, model.weights)


@fused_only
def test_a_model_saved_before_its_first_step_seeds_its_copies_from_the_saved_weights(tmp_path):
    model = make_model(full_stack(ours), "bfloat16")
    model.optimizer.build(model.trainable_variables)
    model = reloaded(model, tmp_path)
    train(model.optimizer, model.weights, gradients(4))
    Loop(full_stack).train(gradients(4)).check(model.optimizer, model.weights)


@fused_only
def test_weights_saved_with_no_optimizer_load_into_a_compiled_model(tmp_path):
    make_model().save_weights(tmp_path / "model.weights.h5")
    model = make_model(full_stack(ours))
    model.set_weights(draw(50))
    model.load_weights(tmp_path / "model.weights.h5")
    train(model.optimizer, model.weights, gradients(4))
    Loop(full_stack).train(gradients(4)).check(model.optimizer, model.weights)


@fused_only
def test_state_of_another_optimizer_is_refused_and_not_dropped(tmp_path):
    stopped_in_mid_run(adam)[0].save_weights(tmp_path / "model.weights.h5")
    model = make_model(adam(ours, amsgrad=True))
    model.optimizer.build(model.trainable_variables)
    before = snapshot(model.optimizer.variables)
    with pytest.raises(ValueError, match=r"FusedAdam|fused_adam"):
        model.load_weights(tmp_path / "model.weights.h5")
    assert_same(model.optimizer.variables, before)


@fused_only
def test_set_weights_takes_the_state_of_a_whole_nesting():
    pair = Pair(full_stack).train(gradients(4))
    other = full_stack(ours)
    other.build(pair.variables)
    other.set_weights(snapshot(pair.optimizer.variables))
    pair.optimizer = other
    pair.train(gradients(3, start=5)).check()


@fused_only
def test_a_changed_learning_rate_is_saved(tmp_path):
    model, _ = stopped_in_mid_run(full_stack)
    model.optimizer.learning_rate = 0.125
    rates = [number(level.learning_rate) for level in levels(reloaded(model, tmp_path).optimizer)]
    assert rates == [0.125] * 4


@fused_only
def test_a_mixed_float16_model_loads_without_a_second_scaler(tmp_path):
    keras.config.set_dtype_policy("mixed_float16")
    model, loop = stopped_in_mid_run(scaler_inside, "mixed_float16")
    model = reloaded(model, tmp_path)
    assert isinstance(model.optimizer, ko.StochasticWeightAverage)
    loop.check(model.optimizer, model.weights)


def kernel_group(o, pattern="w0"):
    return o.Lookahead(adam(o, groups=[ko.Group(pattern, learning_rate_scale=0.1)]))


@fused_only
def test_groups_keep_their_variables_when_loading_moves_the_paths(tmp_path):
    encoder = keras.Sequential([keras.Input((3,)), keras.layers.Dense(4, name="d")], name="enc")
    model = keras.Sequential([keras.Input((3,)), encoder], name="net")
    model.set_weights(draw(0))
    path = model.weights[0].path
    model.compile(optimizer=kernel_group(ours, f"^{re.escape(path)}$"), loss="mse")
    train(model.optimizer, model.weights, gradients(2))
    for _ in range(2):  # The second file is written by an optimizer that never made the match.
        model = reloaded(model, tmp_path)
    assert model.weights[0].path != path
    train(model.optimizer, model.weights, gradients(2, start=3))
    Loop(kernel_group).train(gradients(4)).check(model.optimizer, model.weights)


@fused_only
def test_groups_are_matched_afresh_for_variables_of_other_shapes():
    optimizer = kernel_group(ours)
    optimizer.build(make_variables())
    optimizer = through_json(optimizer)
    variables = [variable(w, name=f"w{i}") for i, w in enumerate(draw(0))][::-1]
    train(optimizer, variables, [grads[::-1] for grads in gradients(2)])
    assert_close(variables[::-1], Loop(kernel_group).train(gradients(2)).weights)


@fused_only
@pytest.mark.parametrize("built", [True, False], ids=["built", "unbuilt"])
def test_exclusion_from_weight_decay_is_saved(built, tmp_path):
    model = make_model(ko.Lookahead(adam(ours)))
    model.optimizer.exclude_from_weight_decay(var_names=["bias"])
    if built:
        model.optimizer.build(model.trainable_variables)
        model = reloaded(model, tmp_path)
    optimizer = model.optimizer if built else through_json(model.optimizer)
    train(optimizer, model.weights, [[np.zeros((3, 4)), np.zeros(4)]])
    kernel, bias = draw(0)
    assert_close(model.weights, [kernel * (1 - 0.05 * 0.1), bias])


# One file for each class, from the first release of its format: never write one of them again.
# They come from different backends, so every backend reads files of the other two.
SAVED = {
    "FusedAdam": ("torch", scheduled, "bfloat16"),
    "Lookahead": ("jax", lambda o: o.Lookahead(adam(o), k=3), "float32"),
    "ModelAverage": ("tensorflow", lambda o: windowed(o, o.SGD(0.1, momentum=0.5)), "float32"),
    "ExponentialAverage": ("jax", lambda o: o.ExponentialAverage(adam(o), decay=0.8), "float32"),
    "StochasticWeightAverage": ("torch", scaler_inside, "float32"),
    "FP16Optimizer": ("tensorflow", full_stack, "float16"),
}


def saved_file(name):
    return ROOT / "tests" / "saved" / f"{name}.keras"


@fused_only
@pytest.mark.parametrize("name", SAVED)
@pytest.mark.unsampled
def test_a_file_from_the_first_format_resumes_on_any_backend(name):
    _, nest, _ = SAVED[name]
    model, loop = keras.saving.load_model(saved_file(name)), Loop(nest)
    assert isinstance(model.optimizer, getattr(ko, name))
    for level in (each for each in loop.levels if each is loop.averager):
        level.option = ({"warmup": False} | level.option.__self__).get  # the default back then
    loop.train(first_steps(loop)).check(model.optimizer, model.weights)
    train(model.optimizer, model.weights, gradients(5, start=8))
    loop.train(gradients(5, start=8)).check(model.optimizer, model.weights)


if __name__ == "__main__":
    # KERAS_BACKEND=jax KERAS_OPT_KERNELS=fused python -m tests.saving.test_saving
    for name, (backend, nest, dtype) in SAVED.items():
        if backend == BACKEND and not saved_file(name).exists():
            saved_file(name).parent.mkdir(exist_ok=True)
            stopped_in_mid_run(nest, dtype)[0].save(saved_file(name))


def test_a_file_from_before_the_first_step_puts_state_back_to_where_it_starts():
    def rule():
        return ko.RowwiseAdagrad(0.1, initial_accumulator_value=0.25)

    fresh, trained, file = rule(), rule(), {}
    fresh.save_own_variables(file)
    variables = make_variables()
    fresh.build(variables)
    train(trained, variables, gradients(2))
    trained.load_own_variables(
        {k: x if isinstance(x, np.ndarray) else to_numpy(x) for k, x in file.items()}
    )
    assert_same(trained.variables, fresh.variables)
