"""Choosing, checking and giving up the native path, on the simulated GPU and on every backend."""

import re
import warnings

import keras
import numpy as np
import pytest

import keras_opt as ko
from keras_opt._backend import gpus, sparse
from keras_opt._build import compiler, driver, nvrtc
from keras_opt._kernels import check
from keras_opt._kernels.native import cuda
from keras_opt._kernels.selection import selector
from tests.backends import test_execution_modes
from tests.backends.test_selection import assert_trains_rightly, warnings_of_two_optimizers
from tests.support import assert_close, reference_path, snapshot, variable

only = pytest.mark.only


def new_process(monkeypatch, mode="fused"):
    fresh = {"_passed": set(), "_failed": {}, "_told": set(), "obstacles_met": [], "mode": mode}
    for name, value in fresh.items():
        monkeypatch.setattr(selector, name, value)
    monkeypatch.setattr(cuda, "_loaded", set())
    cuda._load_one.cache_clear()
    monkeypatch.setattr(gpus, "served", getattr(gpus.served, "__wrapped__", gpus.served))


def no_driver(gpu, patch, real):
    patch(driver, "_library", driver._library.__wrapped__)
    patch(driver, "_FILE", "libcuda.so.absent")


def no_nvrtc(gpu, patch, real):
    patch(nvrtc, "_places", list)
    patch(nvrtc, "installed", nvrtc.installed.__wrapped__)


def failing_compiler(gpu, patch, real):
    patch(nvrtc.Compiler, "image", real.image)
    patch(nvrtc, "_OPTIONS", (*nvrtc._OPTIONS, "-Dint32_t=?"))


def foreign_image(gpu, patch, real):
    """The stand-in cannot load a real cubin."""
    patch(nvrtc.Compiler, "image", real.image)


def setting(**values):
    return lambda gpu, patch, real: [setattr(gpu, name, x) for name, x in values.items()]


FAILURES = {
    "no NVRTC": (no_nvrtc, "NVRTC was not found.*pip install"),
    "no driver": (no_driver, "no NVIDIA driver.*Install"),
    "an old driver": (setting(driver_version=11080), r"only CUDA 11\.8.*525"),
    "an NVRTC too new": (
        lambda gpu, patch, real: patch(nvrtc, "installed", nvrtc.installed()[1:].copy),
        "580.*pip install",
    ),
    "no GPU": (setting(devices=0), "NO_DEVICE.*CUDA_VISIBLE_DEVICES"),
    "an old GPU": (setting(architectures=(61, 61)), "sm_61 is too old.*sm_70"),
    "an unknown GPU": (
        setting(architectures=(150, 150), driver_version=12020),
        "not know.*sm_150.*pip",
    ),
    "its own GPU is old": (
        setting(devices=3, device=2, architectures=(90, 90, 61)),
        "GPU 2.*python -m keras_opt",
    ),
    "a failed compile": (failing_compiler, "failed for sm_90.*error.*pip install"),
    "a failed load": (foreign_image, "NO_BINARY.*Upgrade"),
    "a failed launch": (setting(launch_error=1), "LAUNCH_FAILED.*Upgrade"),
    "wrong numbers": (setting(drops_work=1), "wrong numbers.*Upgrade"),
}
# The others fail in Python, before any binding has a part.
IN_A_BINDING = ("a failed launch", "wrong numbers")


@pytest.mark.uses_keras_ops
@pytest.mark.parametrize(
    "name", [pytest.param(x, marks=() if x in IN_A_BINDING else only("torch")) for x in FAILURES]
)
def test_a_failure_ends_in_keras_ops_with_one_warning_or_under_fused_in_an_error(
    name, gpu, simulated_gpu, monkeypatch
):
    cause, complaint = FAILURES[name]
    new_process(monkeypatch, "auto")
    cause(gpu, monkeypatch.setattr, simulated_gpu)
    (message,) = warnings_of_two_optimizers()
    assert re.search(complaint, message)
    selector.mode, selector._told = "fused", set()
    with pytest.raises(RuntimeError, match=f"KERAS_OPT_KERNELS=fused.*{complaint}"):
        assert_trains_rightly()


@only("torch")
@pytest.mark.uses_keras_ops
def test_a_format_that_does_not_compile_fails_too(monkeypatch):
    new_process(monkeypatch, "auto")
    image = nvrtc.Compiler.image

    def no_int8(self, kind, source):
        if "Int8Slot" in source:
            raise compiler.BuildError("NVRTC failed. Upgrade it")
        return image(self, kind, source)

    monkeypatch.setattr(nvrtc.Compiler, "image", no_int8)
    (message,) = warnings_of_two_optimizers(lambda rate: ko.FusedAdam(rate, state_dtype="int8"))
    assert "NVRTC failed" in message


@only("torch")
def test_a_pass_is_kept_for_the_next_process_until_the_driver_changes(monkeypatch, gpu):
    checked = []
    monkeypatch.setattr(check, "check", lambda passes, place, formula: checked.append(formula))
    for gpu.driver_version, count in [(12040, 2), (12040, 2), (12060, 4)]:
        new_process(monkeypatch)
        assert_trains_rightly()
        assert len(checked) == count


@only("torch")
def test_the_report_names_what_was_found_and_what_is_wrong(gpu):
    gpu.architectures = (75, 61)
    assert re.match(r"NVRTC: 12\.5 \(.*libnvrtc.*\), 13\.0 ", gpus.report())
    assert gpus.report().splitlines()[1:] == [
        "Driver: supports CUDA 12.4",
        "GPU 0: Stand-in (sm_75); NVRTC 12.5 compiles for sm_75",
        "GPU 1: Stand-in (sm_61); a GPU of kind sm_61 is too old. Use one of sm_70 or later",
    ]


def recommender(**compiling):
    keras.utils.set_random_seed(0)
    layers = [ko.layers.SparseEmbedding(9, 4, combiner="sum"), keras.layers.Dense(1)]
    model = keras.Sequential([keras.Input((2,), dtype="int32"), *layers])
    both = ko.SparseDense(ko.RowwiseAdagrad(0.1), ko.FusedAdam(0.1), global_clipnorm=1.0)
    model.compile(ko.FP16Optimizer(ko.ExponentialAverage(both)), "mse", **compiling)
    return model


IDS, LABELS = np.arange(16).reshape(8, 2) % 9, np.ones((8, 1))


@pytest.mark.parametrize(
    "jit_compile", [False, pytest.param(True, marks=only("jax", "tensorflow"))]
)
def test_fit_gives_the_numbers_of_keras_ops(jit_compile):
    def trained():
        model = recommender(jit_compile=jit_compile)
        model.fit(IDS, LABELS, batch_size=4, shuffle=False, verbose=0)
        return snapshot([*model.weights, *model.optimizer.variables])

    got = trained()
    assert "FusedAdam: fused (simulated GPU)" in ko.kernel_report()
    with reference_path():
        assert_close(got, trained())


def test_a_gradient_of_another_type_gets_its_own_kernel():
    weights, optimizer = variable([1.0]), ko.FusedAdam(0.25)
    for dtype in ("float32", "bfloat16"):
        optimizer.apply([keras.ops.ones(1, dtype)], [weights])
    assert_close([weights], [np.array([0.5])])


@only("jax")
@pytest.mark.parametrize("bad_id", [9, -3])
def test_a_bad_id_is_reported_by_a_later_call(bad_id):
    import jax

    layer = ko.layers.SparseEmbedding(9, 4)
    layer.build()
    look_up = jax.jit(layer)
    for report in (lambda: look_up(np.array([1])).block_until_ready(), sparse.warn_of_dropped_ids):
        with warnings.catch_warnings(action="error"):
            assert not look_up(np.array([bad_id])).any()
        with pytest.warns(RuntimeWarning, match=f"Id {bad_id} is out of range") as caught:
            report()
        assert len(caught) == 1


@only("jax")
def test_a_driver_that_fails_to_send_the_ids_does_not_fail_the_step(gpu):
    import jax

    layer, gpu.copy_error = ko.layers.SparseEmbedding(9, 4), 1
    layer.build()
    with pytest.warns(RuntimeWarning, match="cannot report ids.*LAUNCH_FAILED"):
        assert jax.jit(layer)(np.array([1])).any()


@only("torch")
def test_torch_compile_traces_a_first_step_whole_and_once():
    test_execution_modes.test_torch_compile_traces_the_step_whole_and_once()
