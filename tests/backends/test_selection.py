"""Choosing and checking a device's path. The CPU's own path stands in for a GPU's."""

import dataclasses
import functools
import warnings

import keras
import numpy as np
import pytest

import keras_opt as ko
from keras_opt._backend import native
from keras_opt._backend.paths import SPLIT_OVER_DEVICES, Path, no_kernel_for
from keras_opt._build import compiler
from keras_opt._kernels import check
from keras_opt._kernels.native import NativePasses
from keras_opt._kernels.selection import selector
from keras_opt._kernels.update import NO_RULE
from tests.rules.table import RULES
from tests.support import BACKEND, assert_close, tensor, variable

only = pytest.mark.only
pytestmark = [only(path="fused"), pytest.mark.uses_keras_ops]

CHECKED = Path("test path", needs_check=True)


@pytest.fixture(autouse=True)
def new_device(monkeypatch):
    """A device that no optimizer has used yet, under KERAS_OPT_KERNELS=auto."""
    fresh = {"_passed": set(), "_failed": {}, "_told": set(), "obstacles_met": [], "mode": "auto"}
    for name, value in fresh.items():
        monkeypatch.setattr(selector, name, value)
    offer(monkeypatch, CHECKED)


def offer(monkeypatch, *paths):
    monkeypatch.setattr(native, "paths", lambda place: paths)


def spoil(monkeypatch, fault):
    """Makes the kernels a little wrong, in one of their jobs."""
    measure, update = NativePasses.measure, NativePasses.update

    def wrong_update(self, work, inputs):
        if fault == ("rows" if work.formula.is_row_wise else "dense"):
            inputs = dataclasses.replace(inputs, rate=inputs.rate * 1.01)
        if fault == "wrappers":
            inputs = dataclasses.replace(inputs, actions=[type(a)() for a in inputs.actions])
        if fault == "rare events":  # they come a step late
            late = tuple(x + (x == 77) for x in work.formula.constants)
            formula = dataclasses.replace(work.formula, constants=late)
            work = dataclasses.replace(work, formula=formula)
        update(self, work, inputs)

    monkeypatch.setattr(NativePasses, "update", wrong_update)
    if fault == "measure":
        monkeypatch.setattr(NativePasses, "measure", lambda *args: measure(*args) * 1.01)


def assert_trains_rightly(make=ko.FusedAdam):
    weights = variable([[1.0], [2.0]])
    make(0.25).apply([tensor([[3.0], [-3.0]])], [weights])
    assert_close([weights], [np.array([[0.75], [2.25]])])


def warnings_of_two_optimizers(make=ko.FusedAdam):
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        assert_trains_rightly(make)
        assert_trains_rightly(make)
    return [str(warning.message) for warning in caught if "keras_opt" in str(warning.message)]


def test_a_right_path_is_checked_once_when_the_optimizer_is_built(monkeypatch):
    checked = []
    monkeypatch.setattr(check, "check", lambda passes, place, case: checked.append(case.formula))
    ko.FusedAdam(beta_1=0.5).build([variable([1.0])])
    assert [len(formula.slots) for formula in checked] == [0, 2]
    assert checked[0] is NO_RULE
    assert warnings_of_two_optimizers() == []
    assert len(checked) == 2
    assert "FusedAdam: fused (test path)" in ko.kernel_report()


def assert_only_the_right_kernel_passes(make, fault, monkeypatch):
    selector.mode = "fused"
    make().build([variable(np.ones((2, 2)), name="w0")])
    selector._passed.clear()
    spoil(monkeypatch, fault)
    with pytest.raises(RuntimeError, match="gives wrong numbers"):
        make().build([variable(np.ones((2, 2)), name="w0")])


@only("torch")
@pytest.mark.parametrize("name", RULES)
def test_each_rule_passes_its_check_and_a_wrong_kernel_fails(name, monkeypatch):
    fault = "dense" if RULES[name].is_dense else "rows"
    assert_only_the_right_kernel_passes(RULES[name].make, fault, monkeypatch)


@pytest.mark.parametrize(
    ("make", "dtype"),
    [
        (functools.partial(ko.FusedAdam, state_dtype="int8"), "float32"),
        (functools.partial(ko.FusedAdam, state_dtype="bfloat16"), "float32"),
        (functools.partial(ko.FusedAdam, master_weights=False), "bfloat16"),
        (ko.FusedAdam, "float16"),
        (ko.RowwiseAdagrad, "bfloat16"),
    ],
)
def test_a_kernel_that_is_wrong_only_in_small_formats_fails(make, dtype, monkeypatch):
    def wrong_update(self, work, inputs, update=NativePasses.update):
        if any(p.dtype != "float32" or p.slots[0].is_small for p in work.parameters if p.slots):
            inputs = dataclasses.replace(inputs, rate=inputs.rate * 1.1)
        update(self, work, inputs)

    selector.mode = "fused"
    make().build([variable(np.ones((2, 2)), dtype)])
    selector._passed.clear()
    monkeypatch.setattr(NativePasses, "update", wrong_update)
    with pytest.raises(RuntimeError, match="gives wrong numbers"):
        make().build([variable(np.ones((2, 2)), dtype)])


@only("torch")
def test_a_kernel_that_rounds_to_nearest_in_place_of_dithering_fails(monkeypatch):
    def undithered(self, work, inputs, update=NativePasses.update):
        update(self, dataclasses.replace(work, rounds_stochastically=False), inputs)

    selector.mode = "fused"
    monkeypatch.setattr(NativePasses, "update", undithered)
    with pytest.raises(RuntimeError, match="gives wrong numbers"):
        ko.FusedAdam(master_weights=False).build([variable([1.0], "bfloat16")])


@only("torch")
@pytest.mark.parametrize(
    ("name", "arguments"),
    [
        ("emainplace", {"step_ema": 77}),
        *(("ensemble", {"step_mode": mode, "step_swap": 77}) for mode in ("counter", "table")),
        ("ensemble", {"step_mode": "iteration", "step_ema": 77}),
    ],
)
def test_the_check_reaches_a_rules_rare_events(name, arguments, monkeypatch):
    make = functools.partial(RULES[name].make, **arguments)
    assert_only_the_right_kernel_passes(make, "rare events", monkeypatch)


@pytest.mark.parametrize(
    ("fault", "make"),
    [
        ("dense", ko.FusedAdam),
        pytest.param("wrappers", ko.FusedAdam, marks=only("torch")),
        pytest.param("measure", ko.FusedAdam, marks=only("torch")),
        pytest.param("rows", ko.RowwiseAdagrad, marks=only("torch")),
        pytest.param("rows", ko.LazyAdam, marks=only("torch")),
    ],
)
def test_a_wrong_path_never_trains_and_warns_once(fault, make, monkeypatch):
    spoil(monkeypatch, fault)
    (message,) = warnings_of_two_optimizers(make)
    assert "test path gives wrong numbers" in message
    assert "Upgrade" in message
    assert "FusedAdam: keras.ops (its test path gives wrong numbers" in ko.kernel_report()


@only("torch")
def test_a_wrong_path_is_an_error_at_every_try_under_fused(monkeypatch):
    spoil(monkeypatch, "dense")
    selector.mode = "fused"
    optimizer, weights = ko.FusedAdam(), variable([1.0])
    with pytest.raises(RuntimeError, match="wrong numbers"):
        optimizer.build([weights])
    with pytest.raises(RuntimeError, match="wrong numbers"):
        optimizer.apply([tensor([1.0])], [weights])
    assert_close([weights], [np.ones(1)])


def unbuildable():
    raise compiler.BuildError("NVRTC was not found. Install it")


def test_all_paths_failing_make_one_warning_with_each_reason(monkeypatch):
    offer(monkeypatch, Path("first", lambda: 1 / 0), Path("second", unbuildable))
    (message,) = warnings_of_two_optimizers()
    assert "its first does not run here (division by zero)" in message
    assert "NVRTC was not found. Install it" in message


def test_a_missing_path_gives_way_to_the_next_even_under_fused(monkeypatch):
    offer(monkeypatch, Path("first", unbuildable), Path("second"))
    selector.mode = "fused"
    assert warnings_of_two_optimizers() == []
    assert "FusedAdam: fused (second" in ko.kernel_report()
    assert "Passed over: NVRTC was not found" in ko.kernel_report()


@pytest.mark.parametrize(
    ("obstacle", "count"),
    [(no_kernel_for("mps"), 1), (no_kernel_for("TPU"), 0), (SPLIT_OVER_DEVICES, 0)],
)
def test_other_devices_use_keras_ops(obstacle, count, monkeypatch):
    monkeypatch.setattr(native, "device_of", lambda variables: obstacle)
    monkeypatch.delattr(NativePasses, "update")
    assert len(warnings_of_two_optimizers()) == count
    assert f"FusedAdam: keras.ops ({obstacle.reason})" in ko.kernel_report()


@only("torch")
def test_variables_on_two_devices_are_an_obstacle():
    with keras.device("meta"):
        elsewhere = keras.Variable("zeros", (1,))
    assert native.device_of([variable([1.0]), elsewhere]) == SPLIT_OVER_DEVICES
    assert native.device_of([elsewhere]) == no_kernel_for("meta")


@only("tensorflow", "jax")
def test_the_check_escapes_a_trace_in_which_the_optimizer_is_built():
    weights, choices = variable([1.0]), []

    def traced():
        with keras.StatelessScope():
            choices.append(selector.choose([weights]))

    if BACKEND == "jax":
        import jax

        jax.jit(traced)()
    else:
        import tensorflow as tf

        native.build_ahead()  # which the test path leaves out
        tf.function(traced, jit_compile=True, autograph=False).get_concrete_function()
    assert [choice.path for choice in choices] == [CHECKED]


@only("jax")
def test_the_pallas_kernels_pass_the_check(monkeypatch):
    from keras_opt._backend.jax.pallas import Pallas, is_supported

    if not is_supported():
        pytest.skip("this JAX is never offered the Pallas kernels")
    # Without a GPU, compiled Pallas cannot run: that is how a JAX that lacks it behaves.
    compiled = Path("compiled", needs_check=True, pallas=Pallas())
    interpreted = Path("interpreted", needs_check=True, pallas=Pallas(interpret=True))
    offer(monkeypatch, compiled, interpreted)
    choice = selector.choose([variable([1.0])])
    assert (choice.path, choice.is_alarming) == (interpreted, False)
    assert "its compiled does not run here" in choice.reasons[0]
