"""A pytest plugin under which the process's tensors count as being on a GPU.

The bindings' calls reach the core's real launch code, which is built with the sanitizers, and
that calls a stand-in for the driver (custom_ops/tests/cuda). In place of NVRTC, g++ compiles each
kernel's printed source against a shim. `make gpu-check` says how to start such a process.
"""

import ctypes
import re
import subprocess
import types
from ctypes import c_int64, c_void_p
from pathlib import Path
from unittest import mock

import pytest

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
settings = Settings.in_dll(ctypes.CDLL(BUILD / "libcuda.so.1", ctypes.RTLD_GLOBAL), "shim_settings")
core = ctypes.CDLL(BUILD / "core.so")


def reset():
    ctypes.memset(ctypes.addressof(settings), 0, ctypes.sizeof(settings))
    for name in ("measure", "update", "check_ids"):
        setattr(settings, name, ctypes.cast(core[f"ko_{name}"], c_void_p))
    settings.driver_version, settings.devices, settings.architectures = 12040, 2, (75, 75)
    settings.allocations_allowed = -1


class HostCompiler:
    """Stands in for NVRTC."""

    path, version, architectures = "g++", (12, 4), (70, 75, 80, 90)

    def __str__(self):
        return "NVRTC 12.4"


def image_for_the_shim(compiler, kind, source):
    from keras_opt._build import cache
    from keras_opt._kernels.native.cuda_source import COMMON

    names = re.findall(r"KO_KERNEL\((\w+)", source) or COMMON.kernels
    text = source + "".join(f"SHIM_KERNEL({name})\n" for name in names)
    path = BUILD / f"kernel-{cache.digest(text)}.cc"
    if not path.exists():
        path.write_text(text)
    library = path.with_suffix(".so")
    make = ["make", "-s", "-C", ROOT / "custom_ops/tests/cuda", f"BUILD={BUILD}", library]
    # The compiler must not run under the sanitizer that this process has preloaded.
    subprocess.run(["env", "-u", "LD_PRELOAD", "-u", "MAKEFLAGS", *make], check=True)
    return bytes(library)


@pytest.fixture(autouse=True, scope="session")
def simulated_gpu():
    """Gives what it has replaced."""
    from keras_opt._backend import gpus, native
    from keras_opt._build import loader, nvrtc

    real = types.SimpleNamespace(installed=nvrtc.installed, image=nvrtc.Compiler.image)
    cpu_paths, compilers = native.paths, [HostCompiler()]

    def paths(place):
        (on_cpu,) = cpu_paths(place)
        return [gpus.path("simulated GPU", "any version", on_cpu.open)]

    reset()
    with (
        mock.patch.object(loader, "core", return_value=core),
        mock.patch.object(native, "paths", paths),
        mock.patch.object(nvrtc, "installed", return_value=compilers),
        mock.patch.object(nvrtc.Compiler, "image", image_for_the_shim),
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
