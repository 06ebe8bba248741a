"""Which frameworks can use a GPU here. It imports none of them into this process."""

import ctypes
import importlib.util
import os
import subprocess
import sys
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor

PROBES = {
    "torch": "import torch; assert torch.cuda.is_available()",
    "jax": "import jax; assert jax.default_backend() == 'gpu'",
    "tensorflow": "import tensorflow as tf; assert tf.config.list_physical_devices('GPU')",
}

# Else JAX and TensorFlow each take nearly all of the GPU's memory as they start.
SHARING = {"XLA_PYTHON_CLIENT_PREALLOCATE": "false", "TF_FORCE_GPU_ALLOW_GROWTH": "true"}


def has_gpu() -> bool:
    try:
        driver = ctypes.CDLL("libcuda.so.1")
    except OSError:
        return False
    count = ctypes.c_int(0)
    failed = driver.cuInit(0) or driver.cuDeviceGetCount(ctypes.byref(count))
    return not failed and count.value > 0


def sees_gpu(backend: str) -> bool:
    command = [sys.executable, "-c", PROBES[backend]]
    return subprocess.run(command, env=os.environ | SHARING, capture_output=True).returncode == 0


def backends_in_use(wanted: Sequence[str], is_dry_run: bool) -> list[str]:
    """Those of `wanted`, or of all, that can run here. Exits if there is none."""
    if unknown := set(wanted) - set(PROBES):
        sys.exit(f"Unknown backends {sorted(unknown)}. Choose from {list(PROBES)}.")
    if not (is_dry_run or has_gpu()):
        sys.exit("No NVIDIA GPU was found. `make gpu-check` tests the CUDA kernels without one.")
    installed = [name for name in wanted or PROBES if importlib.util.find_spec(name)]
    with ThreadPoolExecutor() as pool:
        verdicts = [True] * len(installed) if is_dry_run else list(pool.map(sees_gpu, installed))
    usable = [name for name, sees in zip(installed, verdicts, strict=True) if sees]
    if not usable:
        sys.exit(f"{sys.executable} has no framework that sees the GPU. Set PYTHON to another.")
    if left_out := [name for name in wanted or PROBES if name not in usable]:
        print(f"Left out, as not installed or built without CUDA: {', '.join(left_out)}")
    return usable
