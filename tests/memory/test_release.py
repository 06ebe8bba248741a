"""`release_gradients` gives the bits of the plain step, and frees each gradient on torch."""

import keras
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

import keras_opt as ko
from tests.models import BATCH, Interrupted, fit, make_data
from tests.rules.table import RULES
from tests.support import assert_close, assert_same, snapshot, tensor
from tests.twins.calls import NAMES

pytestmark = pytest.mark.usefixtures("tiny_buckets")
on_torch = pytest.mark.only("torch")
X, Y = make_data()
MAKERS = {name: x.make for name, x in RULES.items() if x.is_dense and name != "prodigy"}
MAKERS |= {name: getattr(ko.optimizers, name) for name in NAMES}


def network(optimizer=None, dtype=None):
    keras.utils.set_random_seed(0)
    layers = [keras.layers.Dense(4, "tanh", dtype=dtype) for _ in range(3)]
    model = keras.Sequential([keras.Input((3,)), *layers])
    if optimizer:
        model.compile(optimizer, "mse")
        optimizer.build(model.trainable_variables)
    return model


def assert_same_runs(make, change=lambda model: None, dtype=None, **options):
    models = [network(make(release_gradients=x), dtype) for x in (True, False)]
    for model in models:
        change(model)
        fit(model, X, Y, epochs=2, **options)
    assert_same(*([*model.weights, *model.optimizer.variables] for model in models))
    if keras.backend.backend() == "torch":
        assert all(variable.value.grad is None for variable in models[0].trainable_variables)


def loss_of(model, x=X):
    return (model(x[:BATCH]) - tensor(Y[:BATCH])).square().mean()


def gradients_of(model):
    return [variable.value.grad for variable in model.trainable_variables]


@pytest.mark.parametrize("make", MAKERS.values(), ids=MAKERS)
def test_every_dense_rule_gives_the_same_bits(make):
    assert_same_runs(make)


WRAPPERS = [
    lambda inner: ko.Lookahead(inner, k=2),
    lambda inner: ko.ExponentialAverage(inner, 0.5),
    lambda inner: ko.ModelAverage(inner, 0.5, max_average_window=2),
]
OPTIONS = {
    "gradient_accumulation_steps": st.sampled_from([2, 3]),
    "learning_rate": st.just(keras.optimizers.schedules.CosineDecay(0.1, 8)),
    "use_ema": st.just(True),
    "state_dtype": st.just("int8"),
    "master_weights": st.just(False),
    "loss_scale_factor": st.just(4.0),
}


@on_torch
@given(
    rule=st.sampled_from([ko.FusedAdam, ko.FusedLamb, ko.FusedMuon, ko.optimizers.Nadam]),
    options=st.fixed_dictionaries({}, optional=OPTIONS),
    clip=st.sampled_from([{}, {"clipnorm": 0.1}, {"clipvalue": 0.05}]),
    wrappers=st.lists(st.sampled_from(WRAPPERS), max_size=2),
    dtype=st.sampled_from([None, "bfloat16"]),
    is_constrained=st.booleans(),
)
def test_any_mix_of_options_and_wrappers_gives_the_same_bits(
    rule, options, clip, wrappers, dtype, is_constrained
):
    def make(**release):
        small = (
            {"accumulation_dtype": "bfloat16"}
            if dtype and "gradient_accumulation_steps" in options
            else {}
        )
        optimizer = rule(**options, **clip, **small, **release)
        for wrap in wrappers:
            optimizer = wrap(optimizer)
        return optimizer

    def constrain(model):
        model.weights[2].constraint = keras.constraints.MaxNorm(0.5) if is_constrained else None

    assert_same_runs(make, constrain, dtype)


@on_torch
def test_tables_and_a_monitor_get_what_they_would():
    runs = []
    for releases in (True, False):
        keras.utils.set_random_seed(0)
        layers = [ko.layers.SparseEmbedding(2, 3, combiner="sum"), *network().layers]
        model, monitor = (
            keras.Sequential([keras.Input((3,), dtype="int32"), *layers]),
            ko.callbacks.Monitor(every=2),
        )
        halves = ko.SparseDense(ko.RowwiseAdagrad(0.1), ko.FusedAdam(release_gradients=releases))
        model.compile(ko.ExponentialAverage(halves), "mse")
        fit(model, (X > 0).astype("int32"), Y, callbacks=[monitor])
        norms = [[*sample["layer_gradient_norms"].values()] for sample in monitor.history]
        runs.append([*model.weights, np.array(norms)])
    assert_same(*runs)


@on_torch
def test_a_gradient_is_freed_before_the_pass_reaches_the_first_layer():
    model, seen = network(ko.FusedSGD(0.5, release_gradients=True)), []
    before, last = snapshot(model.weights), model.weights[-2]
    model.weights[0].value.register_hook(
        lambda _: seen.extend([last.value.grad, *snapshot([last])])
    )
    model.optimizer.scale_loss(loss_of(model)).backward()
    model.optimizer.apply(gradients_of(model))
    assert seen[0] is None
    assert_same(seen[1:], [last])
    assert not np.array_equal(seen[1], before[-2])


@on_torch
def test_in_a_gan_only_an_optimizers_own_pass_steps_it():
    runs = []
    for releases in (True, False):
        maker = network(ko.FusedAdam(0.1, release_gradients=releases))
        critic = network(ko.FusedAdam(0.1, release_gradients=releases))
        for _ in range(3):
            fake = maker(X[:BATCH])[:, :3]
            # Scaled early and never run, as a loss for the logs might be.
            critic.optimizer.scale_loss(loss_of(critic))
            for model, inputs in ((maker, fake), (critic, fake.detach())):
                model.zero_grad()
                model.optimizer.scale_loss(loss_of(critic, inputs)).backward()
                model.optimizer.apply(gradients_of(model))
        runs.append([*maker.weights, *critic.weights])
    assert_same(*runs)


@on_torch
@pytest.mark.parametrize("way", ["unscaled", "autograd.grad"])
def test_a_loop_that_passes_the_gradients_gets_the_plain_step(way):
    import torch

    models = [network(ko.FusedAdam(0.1, release_gradients=x)) for x in (True, False)]
    for model in models * 2:
        loss = loss_of(model) if way == "unscaled" else model.optimizer.scale_loss(loss_of(model))
        model.optimizer.apply(torch.autograd.grad(loss, [v.value for v in model.weights]))
    assert_same(*([*model.weights, *model.optimizer.variables] for model in models))


@on_torch
def test_a_pass_that_raises_halfway_counts_as_a_step_for_the_variables_that_it_reached():
    def fail(gradient):
        raise Interrupted

    model, plain = (
        network(ko.Lookahead(ko.FusedAdam(0.1, release_gradients=x), k=2)) for x in (True, False)
    )
    before, hook = snapshot(model.weights), model.weights[1].value.register_hook(fail)
    with pytest.raises(Interrupted):
        model.optimizer.scale_loss(loss_of(model)).backward()
    hook.remove()
    moved = [
        not np.array_equal(*pair) for pair in zip(snapshot(model.weights), before, strict=True)
    ]
    assert [model.optimizer.state_of(v)["steps"] for v in model.weights] == moved
    assert 0 < sum(moved) < len(moved)

    loss_of(plain).backward()
    plain.optimizer.apply(
        [g if x else None for g, x in zip(gradients_of(plain), moved, strict=True)]
    )
    for each in (model, plain):
        fit(each, X, Y)
    assert_same(
        [*model.weights, *model.optimizer.variables], [*plain.weights, *plain.optimizer.variables]
    )


@on_torch
def test_gradients_that_come_too_late_are_refused():
    model = network(optimizer := ko.FusedAdam(release_gradients=True))
    optimizer.scale_loss(loss_of(model)).backward()
    with pytest.raises(ValueError, match="gradient_accumulation_steps"):
        optimizer.scale_loss(loss_of(model)).backward()
    optimizer.scale_loss(loss_of(model)).backward()
    loss_of(model).backward()
    with pytest.raises(ValueError, match="another gradient"):
        optimizer.apply(gradients_of(model))
    assert int(optimizer.iterations) == optimizer.state_of(model.weights[0])["steps"] == 2


def test_under_clipnorm_a_bad_batch_is_skipped_and_a_run_of_them_stops():
    model, plain = (
        network(ko.FusedAdam(0.1, clipnorm=0.1, release_gradients=x)) for x in (True, False)
    )
    for each in (model, plain):
        fit(each, *make_data(spoiled=[1]))
    assert_close(model.weights, plain.weights)
    assert int(model.optimizer.skipped_steps) == 1
    with pytest.raises(FloatingPointError):
        fit(model, X, Y * np.nan)


@pytest.mark.parametrize("releases", [True, False])
def test_a_released_run_resumes_with_the_option_or_without(releases, tmp_path):
    def new(releases):
        return network(ko.FusedAdam(0.1, gradient_accumulation_steps=3, release_gradients=releases))

    unbroken, resumed = new(True), new(releases)
    fit(unbroken, X, Y)
    unbroken.save_weights(tmp_path / "run.weights.h5")
    resumed.load_weights(tmp_path / "run.weights.h5")
    for model in (unbroken, resumed):
        fit(model, X, Y)
    assert_same(resumed.weights, unbroken.weights)


@pytest.mark.once
@pytest.mark.parametrize(
    ("make", "advice"),
    [
        (lambda **on: ko.FusedAdam(global_clipnorm=1.0, **on), "Use `clipnorm`"),
        (lambda **on: ko.FusedAdam(skip_nonfinite=True, **on), "Use `clipnorm`"),
        (lambda **on: ko.FP16Optimizer(ko.FusedAdam(**on)), "bfloat16"),
        (lambda **on: keras.optimizers.LossScaleOptimizer(ko.FusedAdam(**on)), "bfloat16"),
        (lambda **on: ko.SparseDense(ko.LazyAdam(), ko.FusedAdam(**on), 1.0), "Use `clipnorm`"),
        (ko.Prodigy, "state_dtype"),
    ],
)
def test_what_needs_all_gradients_first_is_refused(make, advice):
    with pytest.raises(ValueError, match=f"(?s)release_gradients.*{advice}"):
        fit(network(make(release_gradients=True)), X, Y)
