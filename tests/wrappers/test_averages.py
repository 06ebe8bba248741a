"""The three averages, `averaged()` and `assign_average()`."""

import keras
import numpy as np
import pytest

import keras_opt as ko
from tests.models import (
    BATCH,
    Interrupted,
    Loop,
    Pair,
    assert_rounded,
    averages,
    draw,
    fit,
    full_stack,
    gradients,
    make_data,
    make_model,
    make_variables,
    mean_squared_error,
    ours,
    overwrite,
    scaled,
    train,
)
from tests.support import assert_close, assert_same, snapshot, tensor, to_numpy, variable

fused_only = pytest.mark.only(path="fused")
AVERAGES = ["ExponentialAverage", "StochasticWeightAverage", "ModelAverage"]


def average(name, **options):
    return lambda o: getattr(o, name)(o.FusedAdam(0.1), **options)


@pytest.mark.parametrize(
    ("name", "options"),
    [
        ("ExponentialAverage", {}),
        ("ExponentialAverage", {"decay": 0.0}),
        ("ExponentialAverage", {"decay": 0.3, "warmup": True}),
        ("ExponentialAverage", {"decay": 0.6, "every": 2, "start_step": 2}),
        ("StochasticWeightAverage", {}),
        ("StochasticWeightAverage", {"every": 3, "start_step": 1}),
        ("ModelAverage", {}),
        ("ModelAverage", {"min_average_window": 1, "max_average_window": 1}),
        (
            "ModelAverage",
            {"average_window_rate": 0.6, "min_average_window": 2, "max_average_window": 3},
        ),
    ],
    ids=str,
)
def test_the_average_after_every_update(name, options):
    pair = Pair(average(name, **options))
    for grads in gradients(9):
        pair.train([grads]).check()


@pytest.mark.parametrize("name", AVERAGES)
def test_before_the_first_sample_the_average_is_the_current_weights(name):
    optimizer, variables = average(name)(ours), make_variables()
    optimizer.build(variables)
    for target, value in zip(variables, draw(50), strict=True):
        target.assign(tensor(value))
    assert_same(averages(optimizer, variables), draw(50))
    optimizer.assign_average()
    assert_same(variables, draw(50))


@fused_only
def test_averaged_works_on_a_model_that_was_only_compiled():
    model = make_model(average("ExponentialAverage")(ours))
    assert_same(averages(model.optimizer, model.weights), draw(0))


@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
def test_looking_at_the_average_never_changes_training(dtype):
    watched, unwatched = Pair(full_stack, dtype), Pair(full_stack, dtype)
    for grads in gradients(5):
        averages(watched.train([grads]).optimizer, watched.variables)
        unwatched.train([grads])
    assert_same(watched.variables, unwatched.variables)
    assert_same(watched.optimizer.variables, unwatched.optimizer.variables)


def test_the_outermost_average_is_the_one_shown():
    def nest(o):
        inner = o.ExponentialAverage(o.FusedAdam(0.1), decay=0.1)
        return o.Lookahead(o.StochasticWeightAverage(inner, start_step=0), k=2)

    Pair(nest).train(gradients(5)).check()


@pytest.mark.only("jax")
def test_model_average_is_unchanged_by_banking_its_sum_in_a_long_window():
    import jax

    updates, rate = 16384 + 100, 2.0**-14
    rule = keras.optimizers.SGD(rate)
    optimizer = ko.ModelAverage(rule, min_average_window=20000, max_average_window=20000)
    weight = variable(np.zeros(4))
    optimizer.build([weight])

    def step(_, carried):
        return optimizer.stateless_apply(carried[1], [-jax.numpy.ones(4)], carried[0])

    start = [weight.value], [v.value for v in optimizer.variables]
    weights, state = jax.lax.fori_loop(0, updates, step, start)
    for target, value in zip([weight, *optimizer.variables], [*weights, *state], strict=True):
        target.assign(value)
    total = np.cumsum(np.arange(1, 16385, dtype="float32") * np.float32(rate))[-1]
    total += np.arange(16385, updates + 1).sum() * rate
    assert_close(averages(optimizer, [weight]), [np.full(4, total / updates)])


@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
def test_assign_average_also_moves_masters_and_slow_weights(dtype):
    pair = Pair(full_stack, dtype).train(gradients(4))
    pair.optimizer.assign_average()
    overwrite(pair.loop.weights, pair.loop.average)
    lookahead = pair.loop.levels[2]
    overwrite(lookahead.copy, pair.loop.weights)
    pair.check()
    pair.train(gradients(3, start=5)).check()


def test_two_fits_of_one_epoch_equal_one_of_two():
    nest = average("ExponentialAverage", decay=0.9)
    model, loop, (x, y) = make_model(nest(ours)), Loop(nest), make_data()
    for _ in range(2):
        fit(model, x, y)
        loop.fit(x, y).check(model.optimizer, model.weights)


@fused_only
def test_the_average_outlives_evaluate_predict_and_an_interruption():
    class InterruptEvaluation(keras.callbacks.Callback):
        def on_test_batch_end(self, batch, logs=None):
            if batch == 1:
                raise Interrupted

    model, loop, (x, y) = make_model(full_stack(ours)), Loop(full_stack), make_data()
    options = {"batch_size": BATCH, "verbose": 0}
    fit(model, x, y)
    trained = snapshot(model.weights)

    with model.optimizer.averaged():
        loss = model.evaluate(x, y, **options)
        predictions = model.predict(x, **options)
    assert loss == pytest.approx(mean_squared_error(loop.fit(x, y).average, x, y), rel=2e-5)
    assert np.mean((predictions - y) ** 2) == pytest.approx(loss, rel=2e-5)
    assert_same(model.weights, trained)

    with pytest.raises(Interrupted), model.optimizer.averaged():
        model.evaluate(x, y, callbacks=[InterruptEvaluation()], **options)
    assert_same(model.weights, trained)

    fit(model, x, y)
    loop.fit(x, y).check(model.optimizer, model.weights)

    # JAX donates the weights to each call, so an average that shared their memory would be gone.
    model.optimizer.assign_average()
    model.evaluate(x, y, **options)
    assert_close(model.weights, loop.average)
    assert_close(averages(model.optimizer, model.weights), loop.average)


def test_a_step_inside_averaged_is_refused_and_changes_nothing():
    pair = Pair(full_stack).train(gradients(2))
    grads = scaled(pair.optimizer, draw(3), pair.variables)
    before = snapshot([*pair.variables, *pair.optimizer.variables])
    with pair.optimizer.averaged():
        with pytest.raises(RuntimeError, match="averaged"):
            pair.optimizer.apply(grads, pair.variables)
        assert_close(pair.variables, pair.loop.average)
    assert_same([*pair.variables, *pair.optimizer.variables], before)
    pair.train(gradients(2, start=3)).check()


def test_an_already_compiled_step_inside_averaged_is_refused_too():
    model, (x, y) = make_model(full_stack(ours)), make_data()
    fit(model, x, y)
    with pytest.raises(Exception, match="averaged"), model.optimizer.averaged():
        fit(model, x, y)
    loop = Loop(full_stack).fit(x, y)
    loop.check(model.optimizer, model.weights)
    fit(model, x, y)
    loop.fit(x, y).check(model.optimizer, model.weights)


@pytest.mark.only("jax", path="fused")
def test_averaged_explains_that_jax_holds_the_weights_within_an_epoch():
    optimizer = average("ExponentialAverage")(ours)

    class Peek(keras.callbacks.Callback):
        def on_train_batch_end(self, batch, logs=None):
            averages(optimizer, [])

    with pytest.raises(RuntimeError, match=r"callback\.model|self\.model|state_sync"):
        fit(make_model(optimizer), *make_data(), callbacks=[Peek()])


@fused_only
def test_a_callback_sees_the_average_after_each_batch():
    seen = []

    class Peek(keras.callbacks.Callback):
        def on_train_batch_end(self, batch, logs=None):
            seen.append(averages(self.model.optimizer, self.model.weights))

    nest = average("StochasticWeightAverage")
    model, loop, (x, y) = make_model(nest(ours)), Loop(nest), make_data()
    fit(model, x, y, callbacks=[Peek()])
    for got, inputs, targets in zip(seen, np.split(x, 4), np.split(y, 4), strict=True):
        assert_close(got, loop.fit(inputs, targets).average)
    loop.check(model.optimizer, model.weights)


@fused_only
@pytest.mark.parametrize("nest", [lambda o: o.FusedAdam(), lambda o: o.Lookahead(o.FusedAdam())])
def test_a_nesting_with_no_average_says_so(nest):
    optimizer, variables = nest(ours), make_variables()
    train(optimizer, variables, gradients(1))
    before = to_numpy(variables[0])
    with pytest.raises(ValueError, match="ExponentialAverage"):
        averages(optimizer, variables)
    with pytest.raises(ValueError, match="ExponentialAverage"):
        optimizer.assign_average()
    assert_same(variables[:1], [before])


def test_a_long_sum_is_set_aside_before_it_swallows_new_terms():
    """The state is put where 16,383 updates leave it, if the weight's mean was 1,024."""
    w, before = variable([0.5]), 16383
    optimizer = ko.ModelAverage(
        ko.FusedSGD(), min_average_window=before + 3, max_average_window=before + 3
    )
    optimizer.build([w])
    state = {v.name: v for v in optimizer.variables if v.path.startswith(optimizer.name)}
    state["recent_0"].assign(tensor([before * 1024]))
    state["open_samples"].assign(before)
    optimizer._state.calls.assign(before)

    train(optimizer, [w], [[[0.0]]] * 2)
    assert_same([state["recent_0"]], [np.array([0.5])])  # beside the long sum it would be lost
    train(optimizer, [w], [[[0.0]]] * 2)  # the window closes, and the next one opens
    assert_close(averages(optimizer, [w]), [np.array([(before * 1024 + 2) / (before + 4)])])


@pytest.mark.parametrize("dtype", ["float32", "float64"])
def test_a_decay_of_zero_forgets_a_far_larger_average_exactly(dtype):
    w, optimizer = variable([1e30], dtype), ko.ExponentialAverage(ko.FusedSGD(), decay=0.0)
    train(optimizer, [w], [[[0.0]]])
    w.assign(tensor([1.0], dtype))
    train(optimizer, [w], [[[0.0]]])
    assert_same(averages(optimizer, [w]), [np.array([1.0])])


@fused_only
def test_an_average_that_is_nan_does_not_cost_the_training_weights():
    nest = lambda o: o.ExponentialAverage(o.FusedAdam(0.05))  # noqa: E731
    model, plain, (x, y) = make_model(nest(ours)), make_model(nest(ours)), make_data()
    fit(model, x, y)
    (average,) = (v for v in model.optimizer.variables if v.name == "average_1")
    average.assign(tensor(np.full(4, np.nan)))
    fit(model, x, y, callbacks=[ko.callbacks.UseAverage()])
    assert np.isnan(to_numpy(model.weights[1])).all()
    history = fit(model, x, y, callbacks=[ko.callbacks.UseAverage()])
    assert_close(history["loss"], fit(plain, x, y, epochs=3)["loss"][2:])


@pytest.mark.parametrize("rule", [ko.FusedSGD, keras.optimizers.SGD])
def test_a_bfloat16_weight_has_a_float32_average(rule):
    weight = variable(np.ones(4), "bfloat16")
    optimizer = ko.ExponentialAverage(rule(1.0), decay=0.999, warmup=False)
    for gradient in (0, -1, *[0] * 19):
        optimizer.apply([tensor(np.full(4, gradient), "bfloat16")], [weight])
    assert_rounded(averages(optimizer, [weight]), [np.full(4, 2 - 0.999**20)], "bfloat16")


@pytest.mark.parametrize("mode", ["iteration", "counter", "table"])
def test_an_ensembles_average_is_the_current_row_until_that_is_blended(mode):
    optimizer = ko.EnsembleRowwiseAdagrad(0.1, step_ema=5, step_mode=mode)
    table, step = variable(np.ones((3, 4))), [ko.SparseRows([1], np.ones((1, 4)))]
    for _ in range(3):
        optimizer.apply(step, [table])
    assert_same(averages(optimizer, [table]), [table])
    for _ in range(4):
        optimizer.apply(step, [table])
    assert_same(averages(optimizer, [table]), [optimizer.state_of(table)["slow"]])
    assert averages(optimizer, [table])[0][1, 0] > to_numpy(table)[1, 0]


@pytest.mark.parametrize("name", ["ExponentialAverage", "StochasticWeightAverage"])
def test_a_long_average_takes_samples_that_float32_would_round_away(name):
    options = {"decay": 1 - 1e-6} if name == "ExponentialAverage" else {}
    optimizer, weight = getattr(ours, name)(ko.FusedSGD(1.0), **options), variable([1.0])
    optimizer.apply([tensor([0.0])], [weight])
    # Just before the sample that stands for 1,031.
    count = 1031 * (10_000 if options else 1000)
    next(v for v in optimizer.variables if v.name == "samples").assign(count - 1)
    optimizer.apply([tensor([-(2.0**-7)])], [weight])
    share = 1031 * (1e-6 if options else 1 / count)
    assert_close(averages(optimizer, [weight]), [np.array([1 + share * 2.0**-7])], 0, 6e-8)
