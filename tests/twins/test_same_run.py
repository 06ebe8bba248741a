"""The same call gives the run of the installed Keras."""

import inspect

import keras
import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import keras_opt as ko
from tests.models import fit, gradients, make_data, make_model, make_variables
from tests.support import assert_close, snapshot, tensor
from tests.twins.calls import EVERYTHING, NAMES, SCHEDULE, UNUSUAL, step

each_twin = pytest.mark.parametrize("name", NAMES)
BOTH = keras.optimizers, ko.optimizers


def assert_same_run(name, arguments, shapes=((3, 4), (4,)), constraint=None, excluded=(), seed=1):
    runs = []
    for module in BOTH:
        optimizer, variables, run = (
            getattr(module, name)(**arguments),
            make_variables(shapes=shapes),
            [],
        )
        variables[0].constraint = constraint
        optimizer.exclude_from_weight_decay(var_names=list(excluded))
        for grads in gradients(8, shapes, seed):
            step(optimizer, variables, [grads])
            run += snapshot([*variables, optimizer.iterations, optimizer.learning_rate])
        optimizer.finalize_variable_values(variables)
        runs.append(run + snapshot(variables))
    # Keras rounds 0.999 to float32 before it takes it from 1, which is off by 1.3e-5 of a step.
    assert_close(runs[1], runs[0], atol=2e-5 if "learning_rate" in arguments else 5e-7, rtol=2e-6)


@pytest.mark.once
@each_twin
def test_the_signature_starts_with_that_of_keras(name):
    theirs, ours = (inspect.signature(getattr(x, name).__init__).parameters for x in BOTH)
    positional = [
        [(x.name, x.default) for x in each.values() if x.kind is x.POSITIONAL_OR_KEYWORD]
        for each in (ours, theirs)
    ]
    assert positional[0][:-1] == positional[1][:-1]
    assert positional[0][-1][0] == positional[1][-1][0] == "name"
    config, twin = (
        getattr(keras.optimizers, name)(name="x").get_config(),
        getattr(ko.optimizers, name)(name="x"),
    )
    assert config.items() <= twin.get_config().items()


@each_twin
def test_default_arguments(name):
    assert_same_run(name, {})


SHARED = st.fixed_dictionaries(
    {"learning_rate": st.sampled_from([0.1, 0.6, SCHEDULE])},
    optional={
        "weight_decay": st.sampled_from([0.3, 0.0]),
        "gradient_accumulation_steps": st.sampled_from([2, 3]),
        "loss_scale_factor": st.just(4.0),
    },
)
CLIPS = st.sampled_from([{}, {"clipnorm": 1.5}, {"clipvalue": 0.5}, {"global_clipnorm": 2.0}])
AVERAGES = st.sampled_from(
    [{}, *({"use_ema": True, "ema_momentum": 0.6, "ema_overwrite_frequency": n} for n in (None, 2))]
)


@each_twin
@settings(max_examples=settings().max_examples // 2)
@given(data=st.data(), shared=SHARED, clip=CLIPS, average=AVERAGES, seed=st.integers(1, 99))
def test_any_mix_of_arguments(name, data, shared, clip, average, seed):
    left_out = data.draw(st.sets(st.sampled_from(sorted(UNUSUAL[name]))))
    own = {key: value for key, value in UNUSUAL[name].items() if key not in left_out}
    # Applying this one twice is not the same as applying it once.
    constraint = data.draw(st.sampled_from([None, keras.constraints.MinMaxNorm(0, 1, rate=0.5)]))
    excluded = data.draw(st.sampled_from([(), ("w1",)]))
    assert_same_run(
        name, own | shared | clip | average, constraint=constraint, excluded=excluded, seed=seed
    )


@each_twin
def test_scalars_and_variables_of_three_axes(name):
    assert_same_run(name, {"learning_rate": 0.1, **UNUSUAL[name]}, shapes=((2, 3, 4), ()))


@each_twin
def test_everything_at_once_under_fit(name):
    runs = []
    for module in BOTH:
        arguments = UNUSUAL[name] | EVERYTHING | {"ema_overwrite_frequency": 2, "clipnorm": 1.0}
        model = make_model(getattr(module, name)(SCHEDULE, **arguments))
        model.weights[0].constraint = keras.constraints.MinMaxNorm(0, 1, rate=0.5)
        runs.append([np.array(fit(model, *make_data(5), epochs=2)["loss"]), *model.weights])
    assert_close(runs[1], runs[0], atol=2e-5)


@pytest.mark.parametrize(
    ("name", "arguments"),
    [
        ("SGD", {"nesterov": True, "clipnorm": 0.0, "gradient_accumulation_steps": 0}),
        ("SGD", {"learning_rate": -0.1, "weight_decay": -0.1, "clipvalue": -1}),
        ("Adam", {"amsgrad": 1, "use_ema": 0, "ema_momentum": 2, "ema_overwrite_frequency": 3}),
        ("Adam", {"learning_rate": lambda: 0.1, "epsilon": 0, "beta_1": np.float32(0.5)}),
        ("RMSprop", {"rho": 1.0, "momentum": 1, "epsilon": 1.0, "centered": None}),
    ],
)
def test_odd_arguments_that_keras_accepts(name, arguments):
    assert_same_run(name, arguments, excluded=["no_such_name"])


@pytest.mark.once
def test_the_old_decay_is_ignored_with_a_warning_as_in_keras():
    with pytest.warns(UserWarning, match="`decay` is ignored"):
        assert ko.optimizers.SGD(decay=1e-4).weight_decay is None


@pytest.mark.only("tensorflow")
@pytest.mark.parametrize("name", ["Adam", "Adagrad", "Ftrl"])
def test_repeated_ids_add_up_as_on_the_other_backends(name):
    import tensorflow as tf

    rows = tf.IndexedSlices(tensor(gradients(1)[0][0]), tf.constant([1, 0, 1]), tf.constant([3, 4]))
    runs = [make_variables()[:1] for _ in BOTH]
    for module, gradient, variables in zip(
        BOTH, (tf.convert_to_tensor(rows), rows), runs, strict=True
    ):
        getattr(module, name)(0.1).apply([gradient], variables)
    assert_close(*runs)
