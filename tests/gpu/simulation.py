"""A pytest plugin under which the process's tensors count as being on a GPU.

The bindings' calls reach the core's real launch code, which is built with the sanitizers, and
that calls a stand-in for the driver (custom_ops/tests/cuda). It runs the PTX that NVRTC makes of
each kernel. `make gpu-check` says how to start such a process.
"""

import ctypes
import multiprocessing
import os
import types
from concurrent.futures import ProcessPoolExecutor
from ctypes import c_int64, c_void_p
from pathlib import Path
from unittest import mock

import pytest

from tests.gpu import ptx

ROOT = Path(__file__).parents[2]
BUILD = ROOT / "build" / "gpu" / "simulation"


class Settings(ctypes.Structure):
    """The twin of that in stand_in.h."""

    _fields_ = (
        *((name, c_void_p) for name in ("measure", "update", "check_ids")),
        *((name, c_int64) for name in ("driver_version", "devices")),
        ("architectures", c_int64 * 3),
        *((name, c_int64) for name in ("device", "uses_default_stream", "tries_all_orders")),
        *((name, c_int64) for name in ("runs_in_place", "allocations_allowed", "launch_error")),
        *((name, c_int64) for name in ("copy_error", "drops_work", "launches", "parcels")),
        *((name, c_int64) for name in ("threads", "sorting_blocks", "scratch_bytes")),
    )


# Before the package is imported, so that the bindings find its entry points ahead of the core's.
settings = Settings.in_dll(
    ctypes.CDLL(BUILD / "libcuda.so.1", ctypes.RTLD_GLOBAL), "simulated_settings"
)
core = ctypes.CDLL(BUILD / "core.so")


def reset():
    ctypes.memset(ctypes.addressof(settings), 0, ctypes.sizeof(settings))
    for name in ("measure", "update", "check_ids"):
        setattr(settings, name, ctypes.cast(core[f"ko_{name}"], c_void_p))
    settings.driver_version, settings.devices, settings.architectures = 12040, 2, (90, 90)
    settings.allocations_allowed = -1


# NVRTC is slow under the sanitizer, and version 13 crashes when it finds the stand-in.
os.environ.pop("LD_PRELOAD", None)
APART = ProcessPoolExecutor(1, multiprocessing.get_context("spawn"))


def ptx_of(compiler, kind, source):
    """It is kept between runs, unlike what is in the package's cache."""
    if not (path := BUILD / f"{compiler.file_name(kind, source)}.ptx").exists():
        arguments = compiler.nvrtc.path, source, compiler.target.replace("sm_", "compute_")
        scratch = path.with_suffix(f".{os.getpid()}")
        scratch.write_bytes(APART.submit(ptx.by_nvrtc, *arguments).result())
        scratch.replace(path)
    return path.read_text()


@pytest.fixture(autouse=True, scope="session")
def simulated_gpu():
    """Gives what it has replaced."""
    from keras_opt._backend import gpus, native
    from keras_opt._build import loader, nvrtc

    real = types.SimpleNamespace(image=nvrtc.Compiler.image)
    cpu_paths = native.paths

    def paths(place):
        (on_cpu,) = cpu_paths(place)
        return [gpus.path("simulated GPU", "any version", on_cpu.open)]

    reset()
    with (
        mock.patch.object(loader, "core", return_value=core),
        mock.patch.object(native, "paths", paths),
        mock.patch.object(nvrtc.Compiler, "image", lambda *x: ptx.listing(ptx_of(*x)).encode()),
    ):
        yield real


@pytest.fixture(autouse=True)
def gpu(monkeypatch, tmp_path):
    """The stand-in's settings, which a test may change."""
    from keras_opt._build import cache

    # No check counts as passed from an earlier run.
    monkeypatch.setattr(cache, "cache_folder", lambda: tmp_path)
    reset()
    return settings
