"""Choosing and checking a device's route. The CPU's own route stands in for a GPU's."""

import dataclasses
import warnings

import keras
import numpy as np
import pytest

import keras_opt as ko
from keras_opt import _verification
from keras_opt._backend import compiler, kernels, native
from keras_opt._backend.common import SPREAD, KernelRoute, no_kernel_for
from keras_opt._core import native as core
from tests.support import BACKEND, assert_close, tensor, variable

only = pytest.mark.only
pytestmark = [only(path="fused"), pytest.mark.uses_keras_ops]

CHECKED = KernelRoute("test route", needs_check=True)


@pytest.fixture(autouse=True)
def new_device(monkeypatch):
    """A device that no optimizer has used yet, under KERAS_OPT_KERNELS=auto."""
    fresh = {"_passed": set(), "_failed": {}, "_told": set(), "obstacles_met": [], "mode": "auto"}
    for name, value in fresh.items():
        monkeypatch.setattr(kernels, name, value)
    offer(monkeypatch, CHECKED)


def offer(monkeypatch, *routes):
    monkeypatch.setattr(native, "routes", lambda place: routes)


def spoil(monkeypatch, fault):
    """Makes the kernels a little wrong, in one of their jobs."""
    measure, update = core.measure, core.update

    def wrong_update(work):
        if work.formula.kernel == fault:
            work = dataclasses.replace(work, rate=work.rate * 1.01)
        update(dataclasses.replace(work, stages=work.stages[:1]) if fault == "stages" else work)

    monkeypatch.setattr(core, "update", wrong_update)
    if fault == "measure":
        monkeypatch.setattr(core, "measure", lambda *args: measure(*args) * 1.01)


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


def test_a_right_route_is_checked_once_when_the_optimizer_is_built(monkeypatch):
    checked = []
    monkeypatch.setattr(kernels, "check", lambda route, place, kernel: checked.append(kernel))
    ko.FusedAdam().build([variable([1.0])])
    assert checked == ["keep", "adam"]
    assert warnings_of_two_optimizers() == []
    assert checked == ["keep", "adam"]
    assert "FusedAdam: fused (test route)" in ko.kernel_report()


@only("torch")
@pytest.mark.parametrize("kernel", _verification._TRIALS)
def test_the_right_kernel_passes_its_check_and_a_wrong_one_fails(kernel, monkeypatch):
    assert kernels.choose([variable([1.0])], kernel).route == CHECKED
    kernels._passed.clear()
    spoil(monkeypatch, "stages" if kernel == "keep" else kernel)
    assert kernels.choose([variable([1.0])], kernel).route is None


@pytest.mark.parametrize(
    ("fault", "make"),
    [
        ("adam", ko.FusedAdam),
        pytest.param("measure", ko.FusedAdam, marks=only("torch")),
        pytest.param("rowwise_adagrad", ko.RowwiseAdagrad, marks=only("torch")),
        pytest.param("lazy_adam", ko.LazyAdam, marks=only("torch")),
    ],
)
def test_a_wrong_route_never_trains_and_warns_once(fault, make, monkeypatch):
    spoil(monkeypatch, fault)
    (message,) = warnings_of_two_optimizers(make)
    assert "test route gives wrong numbers" in message
    assert "Upgrade" in message
    assert "FusedAdam: keras.ops (its test route gives wrong numbers" in ko.kernel_report()


@only("torch")
def test_a_wrong_route_is_an_error_at_every_try_under_fused(monkeypatch):
    spoil(monkeypatch, "adam")
    kernels.mode = "fused"
    optimizer, weights = ko.FusedAdam(), variable([1.0])
    with pytest.raises(RuntimeError, match="wrong numbers"):
        optimizer.build([weights])
    with pytest.raises(RuntimeError, match="wrong numbers"):
        optimizer.apply([tensor([1.0])], [weights])
    assert_close([weights], [np.ones(1)])


def unbuildable():
    raise compiler.BuildError("nvcc was not found. Install it")


def test_all_routes_failing_make_one_warning_with_each_reason(monkeypatch):
    offer(monkeypatch, KernelRoute("first", lambda: 1 / 0), KernelRoute("second", unbuildable))
    (message,) = warnings_of_two_optimizers()
    assert "its first does not run here (division by zero)" in message
    assert "nvcc was not found. Install it" in message


def test_a_missing_route_gives_way_to_the_next_even_under_fused(monkeypatch):
    offer(monkeypatch, KernelRoute("first", unbuildable), KernelRoute("second"))
    kernels.mode = "fused"
    assert warnings_of_two_optimizers() == []
    assert "FusedAdam: fused (second" in ko.kernel_report()
    assert "Passed over: nvcc was not found" in ko.kernel_report()


@pytest.mark.parametrize(("obstacle", "count"), [(no_kernel_for("tpu"), 1), (SPREAD, 0)])
def test_other_devices_use_keras_ops(obstacle, count, monkeypatch):
    monkeypatch.setattr(native, "survey", lambda variables: obstacle)
    monkeypatch.delattr(core, "update")
    assert len(warnings_of_two_optimizers()) == count
    assert f"FusedAdam: keras.ops ({obstacle.reason})" in ko.kernel_report()


@only("torch")
def test_variables_on_two_devices_are_an_obstacle():
    with keras.device("meta"):
        elsewhere = keras.Variable("zeros", (1,))
    assert native.survey([variable([1.0]), elsewhere]) == SPREAD
    assert native.survey([elsewhere]) == no_kernel_for("meta")


@only("tensorflow", "jax")
def test_the_check_escapes_a_trace_in_which_the_optimizer_is_built():
    weights, choices = variable([1.0]), []

    def traced():
        with keras.StatelessScope():
            choices.append(kernels.choose([weights]))

    if BACKEND == "jax":
        import jax

        jax.jit(traced)()
    else:
        import tensorflow as tf

        native._open_xla("CPU")  # which the test route leaves out
        tf.function(traced, jit_compile=True, autograph=False).get_concrete_function()
    assert [choice.route for choice in choices] == [CHECKED]


@only("jax")
def test_the_pallas_kernels_pass_the_check(monkeypatch):
    from keras_opt._backend.jax.pallas import Pallas

    # Without a GPU, compiled Pallas cannot run: that is how a JAX that lacks it behaves.
    compiled = KernelRoute("compiled", needs_check=True, pallas=Pallas())
    interpreted = KernelRoute("interpreted", needs_check=True, pallas=Pallas(interpret=True))
    offer(monkeypatch, compiled, interpreted)
    choice = kernels.choose([variable([1.0])])
    assert (choice.route, choice.is_alarming) == (interpreted, False)
    assert "its compiled does not run here" in choice.reasons[0]
