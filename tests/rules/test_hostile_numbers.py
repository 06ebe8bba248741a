"""Numbers and shapes at the edge of what float32 and the kernels hold, on both paths."""

import keras
import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import keras_opt as ko
from keras_opt._backend import native
from tests.models import draw, number
from tests.support import (
    BACKEND,
    assert_close,
    assert_same,
    reference_path,
    snapshot,
    tensor,
    to_numpy,
    variable,
)

pytestmark = pytest.mark.only(path="fused")

SHAPE = (3, 4)
EVENTS = {"step_ema": 2, "step_swap": 3}
RULES = {
    "adam": lambda **o: ko.FusedAdam(0.05, weight_decay=0.1, **o),
    "amsgrad": lambda **o: ko.FusedAdam(0.05, amsgrad=True, **o),
    "bfloat16_adam": lambda **o: ko.FusedAdam(0.05, state_dtype="bfloat16", **o),
    "int8_adam": lambda **o: ko.FusedAdam(0.05, state_dtype="int8", **o),
    "lazy_adam": lambda **o: ko.LazyAdam(0.05, **o),
    "adagrad": lambda **o: ko.RowwiseAdagrad(0.05, weight_decay=0.1, max_norm=2.0, **o),
    "partial": lambda **o: ko.PartialRowwiseAdam(0.05, weight_decay=0.1, **o),
    "iteration": lambda **o: ko.EnsembleRowwiseAdagrad(0.05, **EVENTS, **o),
    "counter": lambda **o: ko.EnsembleRowwiseAdagrad(0.05, step_mode="counter", **EVENTS, **o),
    "table": lambda **o: ko.EnsembleRowwiseAdagrad(0.05, step_mode="table", **EVENTS, **o),
    "in_place": lambda **o: ko.EMAInPlaceRowwiseAdagrad(0.05, step_ema=2, tables="w0", **o),
}

# All three run the same kernels and formulas, and an eager step is by far the cheapest on torch.
every_rule = pytest.mark.parametrize(
    "rule", RULES if BACKEND == "torch" else ["int8_adam", "partial", "iteration"]
)
examples = settings(max_examples=12 if BACKEND == "torch" else 3)

NOT_FINITE = (np.inf, -np.inf, np.nan)
DENORMAL = (1e-45, -1e-39)
HOSTILE = (*NOT_FINITE, *DENORMAL, -0.0, 1e-25, 1e25, -3e38)
CLIPPING = ({}, {"clipvalue": 1.0}, {"clipnorm": 1.0}, {"global_clipnorm": 1.0})
spots = st.tuples(st.integers(0, 2), st.integers(0, 11), st.sampled_from(HOSTILE))


def matrix(seed, size=1.0):
    return draw(seed, [SHAPE])[0] * size


def as_gradient(values, is_sparse, dtype="float32"):
    values = tensor(values, dtype)
    return ko.SparseRows(np.array([2, 0, 1], "int32"), values) if is_sparse else values


def on_both_paths(run):
    fused = run()
    with reference_path():
        assert_close(fused, run())
    return fused


def weights_after(optimizer, gradients):
    w = variable(matrix(0), name="w0")
    for gradient in gradients:
        optimizer.apply([gradient], [w])
    return snapshot([w])


@every_rule
@examples
@given(st.lists(spots, min_size=1, max_size=3), st.sampled_from(CLIPPING), st.booleans())
def test_hostile_elements_reach_the_same_weights_on_both_paths(rule, places, clip, is_sparse):
    steps = [matrix(seed) for seed in (1, 2, 3)]
    for step, position, value in places:
        steps[step].flat[position] = value
    gradients = [as_gradient(step, is_sparse) for step in steps]
    (w,) = on_both_paths(lambda: weights_after(RULES[rule](**clip), gradients))
    if all(np.isfinite(value) for *_, value in places):
        assert np.abs(w).max() < 2.5  # they start under 2


@every_rule
@examples
@given(st.integers(0, 11), st.sampled_from(NOT_FINITE), st.booleans())
def test_under_a_scaler_a_step_that_is_not_finite_leaves_no_trace(rule, position, value, is_sparse):
    bad = matrix(9)
    bad.flat[position] = value
    steps = [as_gradient(step, is_sparse) for step in (matrix(1), bad, matrix(2))]

    def run(gradients):
        return weights_after(ko.FP16Optimizer(RULES[rule](), 1.0, threshold=1.0), gradients)

    assert_same(on_both_paths(lambda: run(steps)), run(steps[::2]))


@every_rule
@examples
@given(st.integers(64, 120), st.sampled_from(["clipnorm", "global_clipnorm"]), st.booleans())
def test_a_gradient_whose_squared_norm_overflows_is_clipped_like_any_other(
    rule, exponent, clip, is_sparse
):
    def run(size):
        optimizer = RULES[rule](**{clip: 1.0}, epsilon=0.1)
        weights = weights_after(optimizer, [as_gradient(matrix(1, size), is_sparse)])
        return [*weights, number(optimizer.gradient_norm) / size]

    assert_close(on_both_paths(lambda: run(2.0**exponent)), run(1.0))


@every_rule
@pytest.mark.parametrize("size", [1e-25, 1e-40])
def test_rows_whose_squares_vanish_move_as_rows_of_zeros_do(rule, size):
    def run(size):
        gradient = as_gradient(matrix(1, size), is_sparse=True)
        return weights_after(RULES[rule](global_clipnorm=1.0), [gradient] * 2)

    assert_close(on_both_paths(lambda: run(size)), run(0.0))


@every_rule
def test_both_paths_agree_on_whether_dense_denormals_touch_their_rows(rule):
    steps = [tensor(matrix(1)), tensor(matrix(2, 1e-40))]
    on_both_paths(lambda: weights_after(RULES[rule](), steps))


ODD_SHAPES = [(), (0,), (0, 4), (3, 0), (4,)]


@every_rule
@examples
@given(
    st.permutations(ODD_SHAPES),
    st.lists(st.sampled_from(["float32", "bfloat16", "float16"]), min_size=2, max_size=2),
    st.sampled_from([{}, {"clipnorm": 1.0}, {"gradient_accumulation_steps": 2}]),
)
def test_scalars_empty_variables_and_mixed_types_share_a_step(rule, shapes, dtypes, options):
    shapes = [SHAPE, *shapes]

    def run():
        # The matrix and its gradient have the drawn types.
        variables = [
            variable(w, "float32" if i else dtypes[0], f"w{i}")
            for i, w in enumerate(draw(0, shapes))
        ]
        optimizer = ko.FP16Optimizer(ko.Lookahead(RULES[rule](**options), k=2), init_scale=1.0)
        for seed in (1, 2):
            first, *others = draw(seed, shapes)
            optimizer.apply([tensor(first, dtypes[1]), *map(tensor, others)], variables)
        return snapshot(variables)

    for new, old in zip(on_both_paths(run), draw(0, shapes), strict=True):
        assert np.isfinite(new).all()
        assert old.size == 0 or (new != old).any()


@pytest.mark.only("torch")  # the other two have no strides
@every_rule
@pytest.mark.parametrize("is_sparse", [False, True])
def test_strided_variables_and_gradients_give_the_numbers_of_plain_ones(rule, is_sparse):
    def run():
        w, optimizer = variable(matrix(0), name="w0"), RULES[rule](clipnorm=1.0)
        optimizer.build([w])
        w.value.data = w.value.data.T.contiguous().T
        views = [tensor(matrix(1).T.copy()).T, tensor(matrix(2)[:1]).expand(SHAPE)]
        ids = keras.ops.convert_to_tensor([2, 9, 0, 9, 1, 9])[::2]
        for view in views:
            optimizer.apply([ko.SparseRows(ids, view) if is_sparse else view], [w])
        return snapshot([w])

    steps = [as_gradient(g, is_sparse) for g in (matrix(1), matrix(2)[[0, 0, 0]])]
    assert_close(on_both_paths(run), weights_after(RULES[rule](clipnorm=1.0), steps))


@every_rule
@examples
@given(st.integers(2**24 // 6, 2**31 // 6 - 2))
def test_clocks_stay_exact_where_float32_cannot_count(rule, cycles):
    def run(start):
        w = variable(matrix(0), name="w0")
        optimizer = ko.StochasticWeightAverage(
            ko.Lookahead(RULES[rule](), k=3), every=2, start_step=0
        )
        optimizer.build([w])
        for v in optimizer.variables:
            if v.name in ("iteration", "steps", "n_0", "e_0", "p_0"):
                v.assign(np.full(v.shape, start, "int32"))
        for seed in range(1, 5):
            optimizer.apply([as_gradient(matrix(seed), is_sparse=True)], [w])
        assert to_numpy(optimizer.iterations) == start + 4
        with optimizer.averaged():
            average = snapshot([w])
        return snapshot([w]) + average

    late = on_both_paths(lambda: run(6 * cycles))
    # All periods divide 6 and the bias corrections are 1, so only rounding noise can differ.
    if rule not in ("bfloat16_adam", "int8_adam"):
        assert_same(late, run(60_000))


def test_a_pass_that_is_cut_into_several_calls_gives_the_same_bits(monkeypatch):
    def run():
        variables = [variable(matrix(i), "bfloat16") for i in range(3)]
        optimizer = ko.Lookahead(RULES["int8_adam"](clipnorm=1.0, master_weights=False), k=2)
        for seed in (3, 6):
            optimizer.apply([tensor(matrix(seed + i)) for i in range(3)], variables)
        return snapshot([*variables, *optimizer.variables])

    whole = run()
    monkeypatch.setattr(native, "VARIABLES_PER_CALL", 2)
    assert_same(run(), whole)


def test_a_norm_beyond_float32_is_clipped_and_reported_as_infinite():
    w, optimizer = variable(np.zeros(2)), ko.FusedAdam(0.5, clipnorm=10.0)
    optimizer.apply([tensor([3e38, -3e38])], [w])
    np.testing.assert_allclose(to_numpy(w), [-0.5, 0.5], rtol=1e-6)
    assert to_numpy(optimizer.gradient_norm) == np.inf


def test_a_clipping_factor_too_small_for_float32_does_not_erase_the_gradient():
    """The factor would be 1e-50. Lion takes only the sign of what is left."""
    w = variable(np.zeros(4))
    ko.FusedLion(1.0, global_clipnorm=1e-12).apply([tensor([5e37, -5e37, 5e37, 0])], [w])
    assert_same([w], [np.array([-1.0, 1.0, -1.0, 0.0])])


@pytest.mark.parametrize("rule", [ko.Prodigy, ko.SparseFtrl])
def test_a_rule_that_rests_at_a_rate_of_0_ignores_a_huge_gradient(rule):
    w, optimizer = variable([[1.0, 2.0]]), rule(1.0)
    optimizer.apply([tensor([[1.0, -1.0]])], [w])
    w.assign([[5.0, -5.0]])  # far from its start, so that Prodigy's sum overflows too
    optimizer.learning_rate = 0.0
    floats = [w, *(each for each in optimizer.variables if each.dtype == "float32")]
    before = snapshot(floats)
    optimizer.apply([tensor([[3e38, -3e38]])], [w])
    assert_same(floats, before)


def test_a_resting_group_does_not_spoil_prodigys_estimate():
    def run(gradient):
        w, resting = variable([1.0, 2.0], name="w"), variable([1.0, 2.0], name="resting")
        optimizer = ko.Prodigy(groups=[ko.Group("resting", learning_rate_scale=0.0)], epsilon=0.0)
        for _ in range(3):
            optimizer.apply([tensor([1.0, -1.0]), tensor([gradient, -gradient])], [w, resting])
        return [w, resting]

    assert_same(run(1e20), [run(1.0)[0], np.float32([1.0, 2.0])])
