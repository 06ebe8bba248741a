"""The CUDA library next to each binding, with no GPU in sight. `make gpu-check` runs this."""

import ctypes
import math
import os
import shutil
from ctypes import c_char_p, c_double, c_int32, c_int64, c_void_p

import keras
import numpy as np
import pytest

import keras_opt as ko
from keras_opt._backend import compiler, loader
from tests.support import assert_close, tensor, variable

INT32, FLOAT32 = 4, 8
ACCUMULATE = [0, math.inf, 0, 0, 0, 1, 1, 0, 0, 0, 0, 1]  # one dense gradient; see program.h
Allocate = ctypes.CFUNCTYPE(c_void_p, c_void_p, c_int64)


class Buffer(ctypes.Structure):
    _fields_ = (("data", c_void_p), ("size", c_int64), ("rows", c_int64), ("dtype", c_int32))


class Span(ctypes.Structure):
    _fields_ = (("data", c_void_p), ("size", c_int64))


class Executor(ctypes.Structure):
    _fields_ = (
        ("context", c_void_p),
        ("parallel_for", c_void_p),
        ("allocate", Allocate),
        ("stream", c_void_p),
    )


def errors_of_device_calls(core):
    """What both entry points say to a well-formed call whose executor is a device's."""
    assert os.environ.get("CUDA_VISIBLE_DEVICES") == "", "a GPU would be given host memory"
    memory = np.zeros(1 << 12, "int64")
    executor = Executor(allocate=Allocate(lambda _, size: memory.ctypes.data))
    one, turns = Buffer(memory.ctypes.data, 1, 1, FLOAT32), Buffer(memory.ctypes.data, 1, 1, INT32)
    arrays = [
        (c_double * 2)(0, -1),
        (c_double * len(ACCUMULATE))(*ACCUMULATE),
        (Buffer * 1)(one),
        (Buffer * 4)(turns, one, one, one),
    ]
    measuring, updating, single, inputs = (Span(ctypes.addressof(x), len(x)) for x in arrays)
    core.ko_measure.restype = core.ko_update.restype = c_char_p
    result = Buffer(memory.ctypes.data, 2, 2, FLOAT32)
    return [
        core.ko_measure(measuring, single, result, executor).decode(),
        core.ko_update(b"accumulate", updating, single, inputs, executor).decode(),
    ]


@pytest.fixture(scope="module")
def library():
    return loader.load(compiler.cuda_library(), ctypes.CDLL)


def test_a_device_call_reaches_the_cuda_runtime_and_fails_cleanly(library):
    for error in errors_of_device_calls(ctypes.CDLL(None)):
        assert error.startswith("The keras_opt CUDA kernel did not run")
        assert "(cudaError" in error


def test_the_cpu_kernels_still_work_beside_it(library):
    weights = variable([1.0, 2.0])
    ko.FusedAdam(0.5, global_clipnorm=1.0).apply([tensor([3.0, -4.0])], [weights])
    assert_close([weights], [np.array([0.5, 2.5])])


def test_its_cuda_runtime_is_private(library):
    assert not hasattr(library, "cudaGetLastError")


@pytest.mark.once
def test_a_core_without_the_library_says_so(tmp_path):
    fresh = shutil.copy(next(compiler.candidates(compiler.CORE)), tmp_path / "fresh.so")
    for error in errors_of_device_calls(ctypes.CDLL(fresh)):
        assert "its CUDA library is not loaded" in error


@pytest.mark.once
@pytest.mark.parametrize("chosen", ["", "no-such-nvcc"])
def test_a_missing_nvcc_is_an_error_with_the_fix(chosen, monkeypatch, tmp_path):
    for name in ("PATH", "CUDA_HOME", "KERAS_OPT_CACHE"):
        monkeypatch.setenv(name, str(tmp_path))
    monkeypatch.setenv("NVCC", chosen)
    with pytest.raises(compiler.BuildError, match=r"not found\. Install the CUDA toolkit"):
        loader.load(compiler.cuda_library(), ctypes.CDLL)


@pytest.mark.only("torch")
@pytest.mark.parametrize("key", ["CPU", "CUDA"])
def test_torch_refuses_tensors_that_are_elsewhere(key):
    import torch

    keys = torch.DispatchKeySet(getattr(torch.DispatchKey, key))
    here, elsewhere = torch.ones(1), torch.ones(1, device="meta")
    inputs = [torch.ones(1, dtype=torch.int32), here, here, here]
    with pytest.raises((ValueError, RuntimeError), match="on different devices"):
        torch.ops.keras_opt.update.default.redispatch(
            keys, list(b"accumulate"), ACCUMULATE, [elsewhere], inputs
        )
    with pytest.raises((ValueError, RuntimeError), match="on different devices"):
        torch.ops.keras_opt.measure.default.redispatch(
            keys, [0, -1, 1, -1], [here, elsewhere], 2, False
        )


@pytest.mark.only("jax")
@pytest.mark.parametrize("name", ["keras_opt_measure_cuda", "keras_opt_update_cuda"])
def test_the_jax_handlers_ask_for_a_stream(name, library):
    import jax

    handlers = loader.load(compiler.jax_binding(), ctypes.CDLL)
    jax.ffi.register_ffi_target(f"{name}_on_cpu", jax.ffi.pycapsule(handlers[name]), platform="cpu")
    call = jax.ffi.ffi_call(f"{name}_on_cpu", jax.ShapeDtypeStruct((2, 1), "float32"))
    rule = {"rule": "keep"} if "update" in name else {}
    with pytest.raises(jax.errors.JaxRuntimeError, match="platform stream"):
        call(keras.ops.ones(3), program=np.array([0.0, -1.0]), **rule).block_until_ready()
