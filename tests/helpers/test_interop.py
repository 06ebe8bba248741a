"""State that comes from elsewhere: torch and DeepSpeed checkpoints, or an earlier optimizer."""

import copy
import warnings

import keras
import numpy as np
import pytest

import keras_opt as ko
from tests.models import (
    SHAPES,
    Loop,
    Pair,
    TorchAdam,
    draw,
    fit,
    full_stack,
    gradients,
    make_data,
    make_model,
    make_variables,
    number,
    ours,
    train,
)
from tests.saving.test_histories import new_model
from tests.support import assert_close, assert_same, snapshot, variable

fused_only = pytest.mark.only(path="fused")


def adamw(o=ours, **options):
    return o.FusedAdam(0.05, weight_decay=0.1, **options)


def torch_adamw(weights=None, **options):
    return TorchAdam(weights or draw(0), lr=0.05, weight_decay=0.1, **options)


def checkpoint_of(original):
    """The state, and Keras variables that hold the weights."""
    variables = [variable(w, name=f"w{i}") for i, w in enumerate(original.weights)]
    return copy.deepcopy(original.optimizer.state_dict()), variables


def as_torch(state):
    pass


def as_old_torch(state):
    for entry in state["state"].values():
        entry["step"] = int(entry["step"])


def as_old_deepspeed(state):
    for entry in state["state"].values():
        state["param_groups"][0]["step"] = int(entry.pop("step"))


def as_new_deepspeed(state):
    as_old_torch(state)
    state["state"][0]["step"] = state["param_groups"][0]["step"] = 0


@pytest.mark.parametrize("rewrite", [as_torch, as_old_torch, as_old_deepspeed, as_new_deepspeed])
def test_ten_steps_in_torch_and_ten_here_equal_twenty_in_torch(rewrite):
    steps = gradients(20)
    original = torch_adamw().train(steps[:10])
    state, variables = checkpoint_of(original)
    rewrite(state)
    optimizer = adamw()
    ko.interop.load_torch_state(optimizer, state, variables)
    assert number(optimizer.iterations) == 10
    train(optimizer, variables, steps[10:])
    assert_close(variables, original.train(steps[10:]).weights)


@pytest.mark.parametrize("missed", [3, 5], ids=["started_late", "never_started"])
def test_each_variable_resumes_at_its_own_count(missed):
    steps = gradients(8)
    for grads in steps[:missed]:
        grads[0] = None
    original = torch_adamw().train(steps[:5])
    state, variables = checkpoint_of(original)
    optimizer = adamw()
    # State from before the load must not show through where the checkpoint has no entry.
    train(optimizer, variables, gradients(1, start=50))
    for target, value in zip(variables, original.weights, strict=True):
        target.assign(value)
    ko.interop.load_torch_state(optimizer, state, variables)
    assert number(optimizer.iterations) == 5
    train(optimizer, variables, steps[5:])
    assert_close(variables, original.train(steps[5:]).weights)


def test_groups_are_joined_in_order_and_keep_their_own_counts():
    steps = gradients(8)
    steps[0][1] = steps[1][1] = None
    original = torch_adamw().train(steps[:5])
    state, variables = checkpoint_of(original)
    kernel, bias = state["state"][0], state["state"][1]
    groups = [
        {"params": [71], "step": int(kernel.pop("step")), "lr": 9.0},
        {"params": [12], "step": int(bias.pop("step")), "lr": 9.0},
    ]
    optimizer = adamw()
    state = {"state": {12: bias, 71: kernel}, "param_groups": groups}
    ko.interop.load_torch_state(optimizer, state, variables)
    train(optimizer, variables, steps[5:])
    assert_close(variables, original.train(steps[5:]).weights)


@pytest.mark.parametrize("saved_with_amsgrad", [True, False])
def test_amsgrad_resumes_from_the_saved_maximum_or_else_the_second_moment(saved_with_amsgrad):
    steps = gradients(8)
    original = torch_adamw(betas=(0.9, 0.5), amsgrad=True).train(steps[:5])
    state, variables = checkpoint_of(original)
    if not saved_with_amsgrad:
        for entry in state["state"].values():
            del entry["max_exp_avg_sq"]
        for entry in original.optimizer.state.values():
            entry["max_exp_avg_sq"].copy_(entry["exp_avg_sq"])
    optimizer = adamw(beta_2=0.5, amsgrad=True)
    ko.interop.load_torch_state(optimizer, state, variables)
    train(optimizer, variables, steps[5:])
    assert_close(variables, original.train(steps[5:]).weights)


def test_a_loaded_rule_resumes_its_schedule_under_wrappers_and_leaves_the_checkpoint_alone():
    def nest(o):
        rate = keras.optimizers.schedules.PiecewiseConstantDecay([5], [0.05, 0.01])
        return o.FP16Optimizer(o.ExponentialAverage(o.FusedAdam(rate, weight_decay=0.1)))

    steps = gradients(8)
    state, variables = checkpoint_of(torch_adamw().train(steps[:5]))
    moment = state["state"][0]["exp_avg"].numpy().copy()
    optimizer = nest(ours)
    ko.interop.load_torch_state(optimizer, state, variables)
    train(optimizer, variables, steps[5:])
    assert_close(variables, Loop(nest).train(steps).weights)
    np.testing.assert_array_equal(state["state"][0]["exp_avg"].numpy(), moment)


@fused_only
def test_a_bfloat16_checkpoint_is_widened():
    original = torch_adamw().train(gradients(3))
    state, variables = checkpoint_of(original)
    for saved, live in zip(state["state"].values(), original.optimizer.state.values(), strict=True):
        for key in ("exp_avg", "exp_avg_sq"):
            saved[key] = saved[key].bfloat16()
            live[key].copy_(saved[key])
    optimizer = adamw()
    ko.interop.load_torch_state(optimizer, state, variables)
    train(optimizer, variables, gradients(2, start=4))
    assert_close(variables, original.train(gradients(2, start=4)).weights)


def flipped(arrays):
    return [a.T for a in arrays]


@fused_only
@pytest.mark.parametrize("shapes", [SHAPES, ((4, 4), (4,))], ids=["oblong", "square"])
def test_transpose_names_the_matrices_that_torch_stores_the_other_way_round(shapes):
    steps = gradients(6, shapes)
    original = torch_adamw(flipped(draw(0, shapes))).train(map(flipped, steps[:3]))
    variables = [variable(w.T.copy(), name=f"w{i}") for i, w in enumerate(original.weights)]
    optimizer = adamw()
    with warnings.catch_warnings():
        warnings.simplefilter("error", UserWarning)
        ko.interop.load_torch_state(
            optimizer, original.optimizer.state_dict(), variables, transpose="w0"
        )
    train(optimizer, variables, steps[3:])
    assert_close(variables, flipped(original.train(map(flipped, steps[3:])).weights))


@fused_only
def test_a_square_matrix_without_transpose_is_refused():
    shapes = ((4, 4), (4,))
    state, variables = checkpoint_of(torch_adamw(draw(0, shapes)).train(gradients(1, shapes)))
    with pytest.raises(ValueError, match=r"w0.*transpose"):
        ko.interop.load_torch_state(adamw(), state, variables)


@fused_only
@pytest.mark.parametrize(
    ("shapes", "message"),
    [
        ([(4, 3), (4,)], r"(?s)(?=.*w0)(?=.*\(4, 3\))(?=.*\(3, 4\))"),
        ([(12,), (4,)], "w0"),
        ([(3, 4), (5,)], "w1"),
        ([(3, 4)], "w1"),
        ([(3, 4), (4,), (4,)], r"(?s)(?=.*\b3\b)(?=.*\b2\b)"),
    ],
    ids=["transposed", "flattened", "last_shape", "too_few", "too_many"],
)
def test_a_checkpoint_that_does_not_fit_is_refused_before_anything_is_written(shapes, message):
    state, _ = checkpoint_of(torch_adamw(draw(0, shapes)).train(gradients(3, shapes)))
    pair = Pair(adamw).train(gradients(1))
    before = snapshot([*pair.variables, *pair.optimizer.variables])
    with pytest.raises(ValueError, match=message):
        ko.interop.load_torch_state(pair.optimizer, state, pair.variables)
    assert_same([*pair.variables, *pair.optimizer.variables], before)


@pytest.mark.once
def test_other_things_than_an_adam_checkpoint_are_refused():
    state, variables = checkpoint_of(TorchAdam(draw(0), "SGD", momentum=0.9).train(gradients(1)))
    with pytest.raises(ValueError, match="exp_avg"):
        ko.interop.load_torch_state(adamw(), state, variables)
    with pytest.raises(ValueError, match="param_groups"):
        ko.interop.load_torch_state(adamw(), {"optimizer": state}, variables)


@pytest.mark.once
def test_a_checkpoint_needs_a_fused_adam_and_a_transpose_that_matches():
    state, variables = checkpoint_of(torch_adamw().train(gradients(1)))
    with pytest.raises(ValueError, match="FusedAdam"):
        ko.interop.load_torch_state(keras.optimizers.SGD(), state, variables)
    with pytest.raises(ValueError, match="kernel"):
        ko.interop.load_torch_state(adamw(), state, variables, transpose="kernel")


def test_a_convolution_in_torchs_layout_is_refused_with_the_way_out():
    entry = dict.fromkeys(("exp_avg", "exp_avg_sq"), np.ones((4, 2, 3)))
    state = {"state": {0: entry}, "param_groups": [{"params": [0]}]}
    kernel = variable(np.ones((3, 2, 4)), name="kernel")
    for transpose, message in ((None, "Permute"), ("kernel", "matrices only")):
        with pytest.raises(ValueError, match=message):
            ko.interop.load_torch_state(adamw(), state, [kernel], transpose)


def test_carry_state_names_an_argument_that_is_no_optimizer():
    with pytest.raises(ValueError, match="`old_optimizer` must be an optimizer"):
        ko.carry_state(None, adamw(), make_variables())


def unfreeze_after(count, nest, dtype="float32"):
    """Train the second variable alone, then both; also give the steps as one run sees them."""
    steps = [[None, head] for _, head in gradients(count)] + gradients(6, start=count + 1)
    variables, old, new = make_variables(dtype), nest(ours), nest(ours)
    train(old, variables[1:], [grads[1:] for grads in steps[:count]])
    ko.carry_state(old, new, variables)
    assert new.built
    train(new, variables, steps[count:])
    return new, variables, steps


def test_carry_state_equals_torch_with_the_body_frozen_at_first():
    _, variables, steps = unfreeze_after(100, adamw)
    assert_close(variables, torch_adamw().train(steps).weights)


@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
def test_carry_state_keeps_masters_copies_and_clocks_and_seeds_new_variables(dtype):
    optimizer, variables, steps = unfreeze_after(5, full_stack, dtype)
    Loop(full_stack).train(steps).check(optimizer, variables)


def test_carry_state_gives_a_new_variable_a_whole_window_of_its_present_value():
    def nest(o):
        return o.ModelAverage(adamw(o), min_average_window=7, max_average_window=7)

    optimizer, variables, steps = unfreeze_after(5, nest)
    Loop(nest).train(steps).check(optimizer, variables)


def test_carry_state_to_fewer_variables_and_a_new_rate():
    pair = Pair(adamw).train(gradients(3))
    new = ko.FusedAdam(0.01, weight_decay=0.1)
    ko.carry_state(pair.optimizer, new, pair.variables[1:])
    later = gradients(3, start=4)
    train(new, pair.variables[1:], [grads[1:] for grads in later])
    pair.loop.rule.learning_rate = 0.01
    pair.loop.train([[None, head] for _, head in later]).check(new, pair.variables)


@fused_only
def test_carried_state_is_a_copy_that_fit_cannot_take_from_the_old_optimizer():
    model, (x, y) = make_model(), make_data()
    old, new = adamw(), adamw()
    train(old, model.weights, gradients(3))
    before = snapshot(old.variables)
    ko.carry_state(old, new, model.trainable_variables)
    model.compile(optimizer=new, loss="mse")
    fit(model, x, y)
    assert_same(old.variables, before)
    Loop(adamw).train(gradients(3)).fit(x, y).check(new, model.weights)


def test_carry_state_to_another_period_of_accumulation_starts_a_new_sum():
    variables = make_variables()
    old = ko.FusedSGD(1.0, gradient_accumulation_steps=2)
    new = ko.FusedSGD(1.0, gradient_accumulation_steps=3)
    train(old, variables, gradients(3))
    before = snapshot(variables)
    ko.carry_state(old, new, variables)
    train(new, variables, [draw(7)] * 3)
    assert_close(variables, [w - g for w, g in zip(before, draw(7), strict=True)])
    assert number(new.iterations) == 2


def test_carry_state_refuses_a_group_with_other_slots():
    variables = make_variables()
    old, new = ko.FusedSGD(groups=[ko.Group("w1", momentum=0.9)]), ko.FusedSGD()
    train(old, variables, gradients(1))
    with pytest.raises(ValueError, match=r"cannot be carried for 'w1'"):
        ko.carry_state(old, new, variables)


@fused_only
@pytest.mark.parametrize("builds_first", [False, True])
@pytest.mark.parametrize("order", [(0, 1, 2), (2, 0, 1)])
def test_any_order_with_a_frozen_layer_resumes_trains_saves_and_loads(
    order, builds_first, tmp_path
):
    steps = [[None, *grads[1:]] for grads in gradients(5, [(4, 4)] * 3)]
    original = torch_adamw([draw(0, [(4, 4)] * 3)[i] for i in order])
    original.train([[grads[i] for i in order] for grads in steps[:3]])
    model = new_model()
    model.layers[0].trainable = False
    model.compile(adamw(), "mse")
    variables = [model.layers[i].kernel for i in order]
    for each, value in zip(variables, original.weights, strict=True):
        each.assign(value)
    if builds_first:
        model.optimizer.build(model.trainable_variables)
    ko.interop.load_torch_state(model.optimizer, original.optimizer.state_dict(), variables, "")
    model.save(tmp_path / "run.keras")
    loaded = keras.saving.load_model(tmp_path / "run.keras")
    original.train([[grads[i] for i in order] for grads in steps[3:]])
    for each in (model, loaded):
        train(each.optimizer, each.trainable_variables, [grads[1:] for grads in steps[3:]])
        assert_close([each.layers[i].kernel for i in order], original.weights)
        fit(each, np.eye(4), np.eye(4))
    assert_close(model.weights, loaded.weights)


@pytest.mark.once
def test_maxima_that_the_rule_cannot_use_get_a_warning():
    state, variables = checkpoint_of(torch_adamw(amsgrad=True).train(gradients(2)))
    with pytest.warns(UserWarning, match="amsgrad=True"):
        ko.interop.load_torch_state(adamw(), state, variables)
