"""Asks NVIDIA's driver for its GPUs, and loads compiled kernels. The core launches them."""

import contextlib
import ctypes
import functools
from collections.abc import Sequence
from ctypes import POINTER, byref, c_char_p, c_int, c_uint, c_void_p
from typing import Any, NamedTuple

from keras_opt._build.compiler import BuildError

# The parameters of each function. tests/gpu/headers.py checks them against NVIDIA's header.
FUNCTIONS: dict[str, tuple[type, ...]] = {
    "cuDriverGetVersion": (POINTER(c_int),),
    "cuGetErrorName": (c_int, POINTER(c_char_p)),
    "cuInit": (c_uint,),
    "cuDeviceGetCount": (POINTER(c_int),),
    "cuDeviceGet": (POINTER(c_int), c_int),
    "cuDeviceGetName": (c_char_p, c_int, c_int),
    "cuDeviceGetAttribute": (POINTER(c_int), c_int, c_int),
    "cuLibraryLoadData": (POINTER(c_void_p), c_void_p, *(c_void_p, c_void_p, c_uint) * 2),
    "cuLibraryGetKernel": (POINTER(c_void_p), c_void_p, c_char_p),
    "cuKernelGetFunction": (POINTER(c_void_p), c_void_p),
    "cuDevicePrimaryCtxGetState": (c_int, POINTER(c_uint), POINTER(c_int)),
    "cuDevicePrimaryCtxRetain": (POINTER(c_void_p), c_int),
    "cuDevicePrimaryCtxRelease_v2": (c_int,),
    "cuCtxPushCurrent_v2": (c_void_p,),
    "cuCtxPopCurrent_v2": (POINTER(c_void_p),),
}
CONSTANTS = {
    "CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MAJOR": 75,
    "CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MINOR": 76,
}

# By the major version of CUDA, the first release of the driver that supports it.
FIRST_RELEASE = {12: 525, 13: 580}
_FILE = "libcuda.so.1"
_INSTALL = f"Install NVIDIA's driver, release {FIRST_RELEASE[12]} or later"


class Gpu(NamedTuple):
    device: int
    name: str
    architecture: int  # 75 for sm_75

    def __str__(self) -> str:
        return f"{self.name} (sm_{self.architecture})"


@functools.cache
def _library() -> ctypes.CDLL:
    try:
        return ctypes.CDLL(_FILE)
    except OSError as error:
        raise BuildError(
            f"no NVIDIA driver was found. {_INSTALL}, and start a container with `--gpus all`"
        ) from error


def _call(name: str, *arguments: object, fix: str = "See whether `nvidia-smi` works") -> None:
    function = _library()[name]
    function.argtypes = FUNCTIONS[name]
    if status := function(*arguments):
        text = c_char_p()
        _library().cuGetErrorName(status, byref(text))
        raise BuildError(f"{name} gives {text.value.decode() if text.value else status}. {fix}")


def _integer(name: str, *arguments: object) -> int:
    result = c_int()
    _call(name, byref(result), *arguments)
    return result.value


def version() -> tuple[int, int]:
    """The newest CUDA that the driver supports."""
    major, minor = divmod(_integer("cuDriverGetVersion") // 10, 100)
    if major < min(FIRST_RELEASE):
        raise BuildError(f"NVIDIA's driver supports only CUDA {major}.{minor}. {_INSTALL}")
    return major, minor


def gpus() -> list[Gpu]:
    """The GPUs that this process can see."""
    version()
    _call("cuInit", 0, fix="See whether `nvidia-smi` lists a GPU, and check CUDA_VISIBLE_DEVICES")
    return [_gpu(_integer("cuDeviceGet", i)) for i in range(_integer("cuDeviceGetCount"))]


def _gpu(device: int) -> Gpu:
    name = ctypes.create_string_buffer(256)
    _call("cuDeviceGetName", name, len(name), device)
    major, minor = (_integer("cuDeviceGetAttribute", each, device) for each in CONSTANTS.values())
    return Gpu(device, name.value.decode(), 10 * major + minor)


# The driver may read an image as late as a kernel's first launch.
_images: list[bytes] = []


def load(image: bytes, names: Sequence[str]) -> list[c_void_p]:
    """Loads a cubin or PTX for good, and returns kernel handles that work in any context."""
    fix = "Upgrade NVIDIA's driver"
    _images.append(image)
    library, kernels = c_void_p(), [c_void_p() for _ in names]
    _call("cuLibraryLoadData", byref(library), image, None, None, 0, None, None, 0, fix=fix)
    for kernel, name in zip(kernels, names, strict=True):
        _call("cuLibraryGetKernel", byref(kernel), library, name.encode(), fix=fix)
    return kernels


def copy_to(gpu: Gpu, kernels: Sequence[c_void_p]) -> None:
    """Loads `kernels` onto `gpu` now, if the framework uses that GPU.

    Otherwise the first launch would load them. Loading waits for the GPU while it holds a driver
    lock, which can hang a step that runs on several GPUs.
    """
    is_in_use, context = c_int(), c_void_p()
    _call("cuDevicePrimaryCtxGetState", gpu.device, byref(c_uint()), byref(is_in_use))
    if not is_in_use.value:  # a context of our own would take memory on another process's GPU
        return
    with contextlib.ExitStack() as undo:
        _call("cuDevicePrimaryCtxRetain", byref(context), gpu.device)
        undo.callback(_call, "cuDevicePrimaryCtxRelease_v2", gpu.device)
        _call("cuCtxPushCurrent_v2", context)
        undo.callback(_call, "cuCtxPopCurrent_v2", byref(context))
        for kernel in kernels:
            _call("cuKernelGetFunction", byref(c_void_p()), kernel, fix="Upgrade NVIDIA's driver")
