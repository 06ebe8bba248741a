"""Random arguments and random nestings."""

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import keras_opt as ko
from tests.models import Pair, averages, draw, overflowing
from tests.support import assert_close, reference_path


def optional(**strategies):
    return st.fixed_dictionaries({}, optional=strategies)


def between(low, high):
    return st.integers(0, 1000).map(lambda n: low + (high - low) * n / 1000)


clipping = st.dictionaries(
    st.sampled_from(["clipvalue", "clipnorm", "global_clipnorm"]), between(0.25, 5), max_size=1
)
accumulation = st.sampled_from([None, None, 2, 3])
adam_options = st.fixed_dictionaries(
    {
        "learning_rate": between(0.001, 0.2),
        "beta_1": between(0, 0.99),
        "beta_2": between(0.5, 0.9999),
        "epsilon": st.sampled_from([1e-8, 1e-3, 0.5]),
        "weight_decay": st.sampled_from([0.0, 0.01, 0.07]),
        "adam_w_mode": st.booleans(),
        "amsgrad": st.booleans(),
        "gradient_accumulation_steps": accumulation,
    },
    optional={
        "groups": st.lists(
            st.builds(
                ko.Group,
                st.sampled_from(["w0", "w1"]),
                learning_rate_scale=between(0, 2),
                weight_decay=between(0, 0.1),
            ),
            max_size=1,
        )
    },
)
sgd_options = st.fixed_dictionaries(
    {"learning_rate": between(0.001, 0.2), "momentum": between(0, 0.9)}
)
sampling = {"every": st.integers(1, 3), "start_step": st.integers(0, 3)}
wrappers = st.one_of(
    st.tuples(
        st.just("Lookahead"),
        st.fixed_dictionaries(
            {
                "k": st.integers(1, 4),
                "alpha": between(0.1, 1),
                "slow_start": st.sampled_from(["before_first_step", "after_first_step"]),
            }
        ),
    ),
    st.tuples(
        st.just("ExponentialAverage"),
        optional(decay=between(0, 0.99), warmup=st.booleans(), **sampling),
    ),
    st.tuples(st.just("StochasticWeightAverage"), optional(**sampling)),
    st.tuples(
        st.just("ModelAverage"),
        st.fixed_dictionaries(
            {
                "average_window_rate": between(0.1, 1),
                "min_average_window": st.integers(1, 2),
                "max_average_window": st.integers(2, 4),
            }
        ),
    ),
)
scaler_options = optional(
    scale_window=st.integers(2, 4), tolerance=st.sampled_from([0.0, 0.3]), threshold=st.just(32.0)
)


@st.composite
def runs(draw_from, missing=True, overflows=False):
    """Six to nine steps, with some gradients left out and some steps spoiled."""
    kinds = ["whole"] * 3 + ["no kernel", "no bias"] * missing + ["overflow"] * overflows
    steps = []
    for seed, kind in enumerate(
        draw_from(st.lists(st.sampled_from(kinds), min_size=6, max_size=9))
    ):
        kernel, bias = overflowing(np.nan) if kind == "overflow" else draw(seed + 1)
        steps.append([None if kind == "no kernel" else kernel, None if kind == "no bias" else bias])
    return steps


@given(adam_options, clipping, st.booleans(), st.sampled_from([None, 16.0]), runs())
def test_fused_adam_equals_a_numpy_loop(options, clip, bias_correction, factor, steps):
    def nest(o):
        return o.FusedAdam(
            **options, **clip, bias_correction=bias_correction, loss_scale_factor=factor
        )

    Pair(nest).train(steps).check()


@pytest.mark.only(path="fused")
@settings(max_examples=20)
@given(st.data())
def test_any_nesting_gives_the_same_numbers_on_both_paths(data):
    stock = data.draw(st.sampled_from([False, False, False, True]), "stock rule")
    rule_options = data.draw(sgd_options if stock else adam_options) | data.draw(clipping)
    layers = data.draw(st.lists(wrappers, min_size=1, max_size=4))
    if has_scaler := data.draw(st.booleans(), "scaler"):
        place = data.draw(st.integers(0, len(layers)))
        layers = [*layers[:place], ("FP16Optimizer", data.draw(scaler_options)), *layers[place:]]
    has_master = has_scaler or not stock
    dtype = data.draw(st.sampled_from(["float32", "bfloat16"] if has_master else ["float32"]))
    steps = data.draw(runs(missing=not stock, overflows=has_scaler))

    def nest(o):
        optimizer = (o.SGD if stock else o.FusedAdam)(**rule_options)
        for name, options in layers:
            optimizer = getattr(o, name)(optimizer, **options)
        return optimizer

    fused = Pair(nest, dtype).train(steps)
    with reference_path():
        reference = Pair(nest, dtype).train(steps)
    fused.check()
    reference.check()
    assert_close(fused.optimizer.variables, reference.optimizer.variables)
    if dtype == "float32":
        assert_close(fused.variables, reference.variables)
        if fused.loop.averager:
            assert_close(*(averages(run.optimizer, run.variables) for run in (fused, reference)))
