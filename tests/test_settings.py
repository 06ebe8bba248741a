"""A setting takes effect, or it raises."""

import importlib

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


@once
@pytest.mark.parametrize(
    ("make", "exclusion", "message"),
    [
        (lambda model: {}, {"var_names": ["bias", "dense"]}, r"'dense'.*Group"),
        (lambda model: {}, {"var_list": [keras.Variable([1.0])]}, "var_list"),
        (lambda model: {"groups": [ko.Group(lambda v: False, beta_1=0.5)]}, {}, "no variable"),
        (lambda model: {"groups": [ko.Group(make_model(), beta_1=0.5)]}, {}, "no variable"),
    ],
    ids=["name", "list", "function", "other_model"],
)
def test_a_selection_of_nothing_is_refused(make, exclusion, message):
    model = make_model()
    optimizer = ko.Lookahead(ko.FusedAdam(weight_decay=0.1, **make(model)))
    optimizer.exclude_from_weight_decay(**exclusion)
    with pytest.raises(ValueError, match=message):
        optimizer.build(model.weights)
    assert not optimizer.built


@once
def test_frozen_layers_and_missing_biases_are_no_mistake():
    layers = [keras.layers.Dense(2, use_bias=False) for _ in "ab"]
    model = keras.Sequential([keras.Input((2,)), *layers])
    layers[0].trainable = False
    optimizer = ko.FusedAdam(groups=[ko.no_decay(), *ko.layerwise_decay(layers, 0.5)])
    optimizer.exclude_from_weight_decay(var_names=["bias"])
    optimizer.build(model.trainable_variables)
    assert optimizer.built


@pytest.mark.parametrize("steps_per_execution", [1, 2])
def test_a_setting_from_a_callback_reaches_the_compiled_step(steps_per_execution):
    def change(epoch, logs):
        model.optimizer.weight_decay, model.optimizer.k = 0.5 * epoch, 2 + epoch

    if steps_per_execution > 1 and BACKEND == "torch":
        pytest.skip("torch compiles nothing")
    model = make_model(wrapped(ours), steps_per_execution=steps_per_execution)
    loop, (x, y) = Loop(wrapped), make_data(2)
    fit(model, x, y, epochs=2, callbacks=[keras.callbacks.LambdaCallback(on_epoch_begin=change)])
    loop.fit(x, y).rule.options["weight_decay"] = 0.5
    loop.levels[1].option = {"k": 3}.get
    loop.fit(x, y).check(model.optimizer, model.weights)


@pytest.mark.only("jax")
def test_a_setting_reaches_a_step_under_the_users_own_jit():
    import jax

    optimizer, weight = ko.FusedSGD(1.0), variable([1.0])
    optimizer.build([weight])
    step, state = jax.jit(optimizer.stateless_apply), [v.value for v in optimizer.variables]
    assert_same(step(state, [tensor([0.0])], [weight.value])[0], [np.ones(1)])
    optimizer.weight_decay = 0.5
    assert_same(step(state, [tensor([0.0])], [weight.value])[0], [np.full(1, 0.5)])


@pytest.mark.only("tensorflow")
def test_a_setting_that_the_users_own_function_would_ignore_is_refused():
    import tensorflow as tf

    def compiled():
        return tf.function(lambda: optimizer.apply([tensor([0.0])], [weight]))

    optimizer, weight = ko.FusedSGD(1.0), variable([1.0])
    (step := compiled())()
    with pytest.raises(ValueError, match=r"tf\.function.*weight_decay"):
        optimizer.weight_decay = 0.5
    del step
    optimizer.weight_decay = 0.5
    compiled()()
    assert_same([weight], [np.full(1, 0.5)])


@pytest.mark.only("jax", "tensorflow")
def test_a_rate_that_python_computes_is_followed_by_fit_and_refused_by_ones_own_step():
    rates, data = [0.5], make_data(1)
    model, plain = make_model(ko.FusedSGD(lambda: rates[-1])), make_model(ko.FusedSGD(0.5))
    for rate in (0.5, 0.125):
        rates.append(rate)
        plain.optimizer.learning_rate = rate
        for each in (model, plain):
            fit(each, *data)
    assert_close(model.weights, plain.weights)
    optimizer, values = model.optimizer, [v.value for v in model.weights]
    compiler = importlib.import_module(BACKEND)
    step = (compiler.jit if BACKEND == "jax" else compiler.function)(optimizer.stateless_apply)
    with pytest.raises(ValueError, match=r"callable.*LearningRateSchedule"):
        step([v.value for v in optimizer.variables], values, values)


@pytest.mark.only("tensorflow")
def test_fit_refuses_a_loss_with_no_gradient():
    model = make_model()
    model.compile(ko.FusedAdam(), lambda y, out: keras.ops.cast(out > y, "float32"))
    with pytest.raises(ValueError, match="No variable has a gradient"):
        fit(model, *make_data(1))


@pytest.mark.only("jax")
def test_the_loss_scale_under_jit_must_come_from_the_state():
    import jax

    optimizer = ko.FP16Optimizer(ko.FusedAdam(), scale_window=1)
    optimizer.build([variable([1.0])])

    @jax.jit
    def step(weights, state):
        grads = jax.grad(lambda w: optimizer.stateless_scale_loss(state, 2 * w[0].sum()))(weights)
        return optimizer.stateless_apply(state, grads, weights)

    with pytest.raises(RuntimeError, match="stateless_scale_loss"):
        jax.jit(optimizer.scale_loss)(1.0)
    weights, state = [tensor([1.0])], [v.value for v in optimizer.variables]
    for _ in range(3):
        weights, state = step(weights, state)
    optimizer.set_weights(state)
    assert_close([optimizer.gradient_norm], [np.float32(2.0)])
