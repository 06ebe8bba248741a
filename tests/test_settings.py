"""A setting takes effect, or the user is told."""

import warnings

import keras
import numpy as np
import pytest

import keras_opt as ko
from tests.models import (
    Loop,
    Pair,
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
from tests.support import BACKEND, assert_close, assert_same, snapshot, tensor, variable

pytestmark = [pytest.mark.only(path="fused"), pytest.mark.filterwarnings("error::UserWarning")]
once = pytest.mark.once


def wrapped(o, **options):
    rule = o.FusedAdam(0.05, epsilon=0.5, **options)
    return o.ExponentialAverage(o.Lookahead(rule, k=2), decay=0.5)


@once
@pytest.mark.parametrize("is_built", [False, True], ids=["unbuilt", "built"])
@pytest.mark.parametrize(
    "name", ["clipvalue", "clipnorm", "global_clipnorm", "weight_decay", "beta_1"]
)
def test_a_rules_setting_on_a_wrapper_goes_to_the_rule(name, is_built):
    optimizer, variables = wrapped(ours), make_variables()
    if is_built:
        optimizer.build(variables)
    setattr(optimizer, name, 0.25)
    assert getattr(optimizer, name) == 0.25
    train(optimizer, variables, gradients(3))
    Loop(lambda o: wrapped(o, **{name: 0.25})).train(gradients(3)).check(optimizer, variables)


@once
def test_a_setting_reaches_a_stock_optimizer_and_both_halves():
    pair = ko.SparseDense(ko.RowwiseAdagrad(), keras.optimizers.SGD())
    ko.Lookahead(pair).clipvalue = 0.25
    assert pair.sparse.clipvalue == pair.dense.clipvalue == 0.25


def test_a_setting_between_two_eager_steps_takes_effect():
    pair = Pair(wrapped).train(gradients(2))
    pair.optimizer.beta_2 = pair.loop.rule.options["beta_2"] = 0.5
    pair.optimizer.inner_optimizer.weight_decay = pair.loop.rule.options["weight_decay"] = 0.5
    pair.train(gradients(2, start=3)).check()


@once
@pytest.mark.parametrize(
    ("name", "value"),
    [("beta_2", 1.5), ("epsilon", -1), ("k", 0), ("decay", 2), ("clipnorm", 0), ("alpha", "half")],
)
def test_a_value_out_of_range_is_refused_and_changes_nothing(name, value):
    pair = Pair(wrapped).train(gradients(1))
    with pytest.raises((ValueError, TypeError), match=name):
        setattr(pair.optimizer, name, value)
    pair.train(gradients(2, start=2)).check()


@once
def test_what_is_fixed_by_the_build_is_refused():
    pair = Pair(wrapped).train(gradients(1))
    with pytest.raises(ValueError, match=r"`state_dtype` cannot change.*carry_state"):
        pair.optimizer.state_dtype = "int8"
    assert pair.optimizer.state_dtype == "float32"
    pair.train(gradients(2, start=2)).check()


@once
def test_a_conflict_raises_at_the_next_step_unless_it_is_resolved_first():
    pair = Pair(lambda o: wrapped(o, clipnorm=1.0)).train(gradients(1))
    pair.optimizer.clipvalue = 0.5
    for use in (pair.optimizer.get_config, lambda: pair.train(gradients(1))):
        with pytest.raises(ValueError, match="only one of"):
            use()
    pair.optimizer.clipnorm = None
    pair.loop.rule.options.update(clipnorm=None, clipvalue=0.5)
    pair.train(gradients(2, start=2)).check()


@once
@pytest.mark.parametrize(
    ("conflict", "meaning"),
    [
        ({"clipnorm": 0.1, "global_clipnorm": 1.0}, {"global_clipnorm": 1.0}),
        ({"ema_overwrite_frequency": 2}, {}),
    ],
)
def test_a_conflict_that_an_old_config_holds_keeps_its_meaning(conflict, meaning):
    config = ko.FusedAdam(0.05, epsilon=0.5).get_config() | conflict | {"any_combination": True}
    optimizer, variables = ko.FusedAdam.from_config(config), make_variables()
    train(optimizer, variables, gradients(3))
    loop = Loop(lambda o: o.FusedAdam(0.05, epsilon=0.5, **meaning))
    loop.train(gradients(3)).check(optimizer, variables)


@once
@pytest.mark.parametrize("make", [ko.FusedAdam, lambda: wrapped(ours)])
def test_another_frameworks_name_for_a_setting_is_refused(make):
    with pytest.raises(AttributeError, match=r"no setting `lr`.*learning_rate"):
        make().lr = 0.5


@once
def test_a_new_first_scale_is_the_scale():
    optimizer = full_stack(ours)
    optimizer.init_scale = 8.0
    assert number(optimizer.loss_scale) == 8


@once
def test_new_groups_take_effect_and_the_old_cannot_be_edited():
    pair = Pair(lambda o: o.FusedAdam(0.05, groups=[ko.Group("w0", learning_rate_scale=0.5)]))
    pair.train(gradients(1))
    groups = [ko.Group("w0", learning_rate_scale=2.0)]
    pair.optimizer.groups = pair.loop.rule.options["groups"] = groups
    with pytest.raises(TypeError, match="does not support item assignment"):
        pair.optimizer.groups[0].options["learning_rate_scale"] = 1.0
    with pytest.raises(ValueError, match="learning_rate_scale"):
        pair.optimizer.groups = [ko.Group("w0", learning_rate_scale=-1.0)]
    pair.train(gradients(2, start=2)).check()


@once
def test_an_exclusion_that_matches_nothing_gets_a_warning():
    optimizer = ko.FusedAdam(weight_decay=0.1)
    optimizer.exclude_from_weight_decay(var_names=["dense/bias"])
    with pytest.warns(UserWarning, match="excludes no variable"):
        optimizer.build(make_model().weights)


def test_a_setting_after_fit_takes_effect_or_names_the_way():
    model, loop, (x, y) = make_model(wrapped(ours)), Loop(wrapped), make_data(2)
    fit(model, x, y)
    loop.fit(x, y).rule.options["weight_decay"] = 0.5
    if BACKEND == "torch":
        model.optimizer.weight_decay = 0.5
    else:
        with pytest.warns(UserWarning, match=r"make_train_function\(force=True\)"):
            model.optimizer.weight_decay = 0.5
        model.make_train_function(force=True)
    fit(model, x, y)
    loop.fit(x, y).check(model.optimizer, model.weights)


@pytest.mark.only("jax", "tensorflow")
def test_a_rate_that_python_computes_gets_a_warning_in_a_compiled_step():
    with pytest.warns(UserWarning, match="callable.*LearningRateSchedule"):
        fit(make_model(ko.FusedAdam(lambda: 0.5)), *make_data(1))


@once
@pytest.mark.parametrize("hook", ["update_step", "_clip_gradients"])
@pytest.mark.parametrize(
    ("base", "arguments"), [(ko.FusedSGD, ()), (ko.Lookahead, (keras.optimizers.SGD(),))]
)
def test_a_hook_that_is_never_called_is_refused(hook, base, arguments):
    subclass = type("Mine", (base,), {hook: lambda *_: None})
    with pytest.raises(TypeError, match=f"overrides `{hook}`"):
        subclass(*arguments)


def test_no_gradient_at_all_gets_a_warning():
    optimizer, variables = ko.FusedAdam(), make_variables()
    before = snapshot(variables)
    with pytest.warns(UserWarning, match="No variable has a gradient"):
        optimizer.apply([None, None], variables)
    assert_same(variables, before)


@pytest.mark.only("jax")
@pytest.mark.parametrize("is_stateless", [True, False])
def test_the_loss_scale_under_jit_follows_the_state_or_gets_a_warning(is_stateless):
    import jax

    optimizer = ko.FP16Optimizer(ko.FusedAdam(), scale_window=1)
    optimizer.build([variable([1.0])])

    @jax.jit
    def step(weights, state):
        def scaled_loss(weights):
            loss = 2 * weights[0].sum()
            if is_stateless:
                return optimizer.stateless_scale_loss(state, loss)
            return optimizer.scale_loss(loss)

        return optimizer.stateless_apply(state, jax.grad(scaled_loss)(weights), weights)

    weights, state = [tensor([1.0])], [v.value for v in optimizer.variables]
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        for _ in range(3):
            weights, state = step(weights, state)
    assert any("stateless_scale_loss" in str(w.message) for w in caught) != is_stateless
    optimizer.set_weights(state)
    assert_close([optimizer.gradient_norm], [np.float32(2.0 if is_stateless else 0.5)])


@pytest.mark.once
def test_a_setting_passes_through_keras_wrappers():
    ours, stock = ko.FusedAdam(), keras.optimizers.Adam(beta_1=np.float32(0.9))
    for inner in (ours, stock):
        optimizer = ko.Lookahead(keras.optimizers.LossScaleOptimizer(inner))
        optimizer.beta_1, optimizer.weight_decay = 0.5, 0.25
        assert (inner.beta_1, inner.weight_decay, optimizer.beta_1) == (0.5, 0.25, 0.5)


@pytest.mark.once
@pytest.mark.parametrize(("name", "value"), [("use_ema", True), ("gradient_accumulation_steps", 2)])
def test_what_a_built_stock_optimizer_has_no_state_for_is_refused(name, value):
    optimizer, weights = ko.Lookahead(keras.optimizers.SGD(1.0)), variable([1.0])
    optimizer.build([weights])
    with pytest.raises(ValueError, match="cannot change"):
        setattr(optimizer, name, value)
    optimizer.apply([tensor([1.0])], [weights])
    assert_close([weights], [np.zeros(1)])


@pytest.mark.once
def test_an_overridden_apply_inside_a_wrapper_is_refused():
    class Quiet(ko.FusedAdam):
        def apply(self, grads, trainable_variables=None):
            super().apply([g * 0 for g in grads], trainable_variables)

    with pytest.raises(TypeError, match=r"overrides `apply`.*outermost"):
        ko.Lookahead(Quiet())
