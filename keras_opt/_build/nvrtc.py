"""Finds NVRTC, the compiler that the frameworks' CUDA packages install, and compiles with it."""

import ctypes
import dataclasses
import functools
import os
import shutil
import sys
from collections.abc import Iterator, Sequence
from ctypes import POINTER, byref, c_char_p, c_int, c_size_t, c_void_p
from pathlib import Path
from typing import Any, NamedTuple

from keras_opt._build import cache
from keras_opt._build.compiler import SOURCES, BuildError
from keras_opt._build.driver import FIRST_RELEASE

_STRINGS = POINTER(c_char_p)
# The parameters of each function. tests/gpu/headers.py checks them against NVIDIA's header.
FUNCTIONS: dict[str, tuple[type, ...]] = {
    "nvrtcVersion": (POINTER(c_int), POINTER(c_int)),
    "nvrtcGetNumSupportedArchs": (POINTER(c_int),),
    "nvrtcGetSupportedArchs": (POINTER(c_int),),
    "nvrtcCreateProgram": (POINTER(c_void_p), c_char_p, c_char_p, c_int, _STRINGS, _STRINGS),
    "nvrtcCompileProgram": (c_void_p, c_int, _STRINGS),
    "nvrtcDestroyProgram": (POINTER(c_void_p),),
    **{f"nvrtcGet{x}Size": (c_void_p, POINTER(c_size_t)) for x in ("ProgramLog", "CUBIN", "PTX")},
    **{f"nvrtcGet{x}": (c_void_p, c_char_p) for x in ("ProgramLog", "CUBIN", "PTX")},
}

OLDEST_ARCHITECTURE = 70  # the sort kernel needs the `match` instruction
INSTALL = "`pip install --upgrade nvidia-cuda-nvrtc-cu12`"

# Fused multiply-adds are off, as in the CPU core.
_OPTIONS = ("--std=c++17", "--fmad=false", "--device-as-default-execution-space")
_STANDARD_HEADERS = ("cmath", "cstdint", "cstring")
# Where pip installs each major version. 12 comes first because it works with older drivers.
_IN_PACKAGES = {12: "nvidia/cuda_nvrtc/lib", 13: "nvidia/cu13/lib"}


class Compiled(NamedTuple):
    cubin: bytes  # empty for a target that is only PTX
    ptx: bytes
    log: str


class Nvrtc:
    def __init__(self, path: Path) -> None:
        # NVRTC loads its builtins library by name, and the dynamic loader does not search NVRTC's
        # folder. So load that library first.
        if path.is_absolute():
            for builtins in path.parent.glob("libnvrtc-builtins.so.*"):
                ctypes.CDLL(str(builtins))
        self.path, self._library = path, ctypes.CDLL(str(path))
        major, minor, count = c_int(), c_int(), c_int()
        self._call("nvrtcVersion", byref(major), byref(minor))
        self._call("nvrtcGetNumSupportedArchs", byref(count))
        known = (c_int * count.value)()
        self._call("nvrtcGetSupportedArchs", known)
        self.version, self.architectures = (major.value, minor.value), sorted(known)

    def __str__(self) -> str:
        return "NVRTC {}.{}".format(*self.version)

    def _status_of(self, name: str, *arguments: object) -> int:
        function = self._library[name]
        function.argtypes = FUNCTIONS[name]
        return function(*arguments)

    def _call(self, name: str, *arguments: object) -> None:
        if status := self._status_of(name, *arguments):
            raise BuildError(f"{name} gives error {status}. Run {INSTALL}")

    def _output(self, program: c_void_p, kind: str) -> bytes:
        size = c_size_t()
        self._call(f"nvrtcGet{kind}Size", program, byref(size))
        content = ctypes.create_string_buffer(size.value)
        if size.value:
            self._call(f"nvrtcGet{kind}", program, content)
        return content.raw

    def compile(self, source: str, target: str, more_options: Sequence[str] = ()) -> Compiled:
        """`target` is a name such as "sm_75", or "compute_75" for PTX alone."""
        options = [*_OPTIONS, f"--gpu-architecture={target}", f"-I{SOURCES / 'cuda'}"]
        options += more_options
        program, count = c_void_p(), len(_STANDARD_HEADERS)
        headers = count, _strings(['#include "standard.cuh"'] * count), _strings(_STANDARD_HEADERS)
        self._call("nvrtcCreateProgram", byref(program), source.encode(), b"kernel.cu", *headers)
        try:
            status = self._status_of(
                "nvrtcCompileProgram", program, len(options), _strings(options)
            )
            log = self._output(program, "ProgramLog").rstrip(b"\0").decode(errors="replace")
            if status:
                errors = [line for line in log.splitlines() if "error" in line]
                raise BuildError(
                    f"{self} failed for {target} ({errors[0] if errors else log or status}). "
                    f"Run {INSTALL}, and report this if it persists"
                )
            return Compiled(self._output(program, "CUBIN"), self._output(program, "PTX"), log)
        finally:
            self._call("nvrtcDestroyProgram", byref(program))


def _strings(texts: Sequence[str]) -> ctypes.Array[c_char_p]:
    return (c_char_p * len(texts))(*map(os.fsencode, texts))


def _places() -> Iterator[Path]:
    """Candidate NVRTC files: in pip packages, in CUDA toolkits, then bare names for the loader."""
    nvcc = shutil.which("nvcc")
    toolkits = [os.environ.get("CUDA_HOME"), nvcc and Path(nvcc).parent.parent, sys.prefix]
    in_toolkits = [Path(home, lib) for home in toolkits if home for lib in ("lib64", "lib")]
    names = {major: f"libnvrtc.so.{major}" for major in _IN_PACKAGES}
    files = [
        Path(entry, _IN_PACKAGES[major], names[major]) for major in names for entry in sys.path
    ]
    files += (folder / name for name in names.values() for folder in in_toolkits)
    yield from (file.absolute() for file in files if os.path.isfile(file))
    yield from map(Path, names.values())


@functools.cache
def installed() -> list[Nvrtc]:
    """The first NVRTC found of each major version, in order of preference."""
    found: dict[str, Nvrtc] = {}
    for path in _places():
        try:
            found[path.name] = found.get(path.name) or Nvrtc(path)
        except OSError:
            continue
    if not found:
        raise BuildError(f"NVRTC was not found. Run {INSTALL}")
    return list(found.values())


@dataclasses.dataclass(frozen=True)
class Compiler:
    """An NVRTC and the target that it compiles for."""

    nvrtc: Nvrtc
    target: str

    def file_name(self, kind: str, source: str) -> str:
        digest = cache.digest(source, _OPTIONS, self.nvrtc.version, self.target, sources_digest())
        return f"{kind}-{self.target}-{digest}.{'cubin' if self._gives_cubin else 'ptx'}"

    @property
    def _gives_cubin(self) -> bool:
        return self.target.startswith("sm_")

    def image(self, kind: str, source: str) -> bytes:
        """The cubin or PTX of `source`. It is read from the cache, or compiled and cached."""
        name = self.file_name(kind, source)
        if (image := cache.read(name)) is None:
            compiled = self.nvrtc.compile(source, self.target)
            cache.write(name, image := compiled.cubin if self._gives_cubin else compiled.ptx)
        return image


@functools.cache
def sources_digest() -> str:
    paths = sorted([*SOURCES.glob("core/*.h"), *SOURCES.glob("cuda/*.*h")])
    return cache.digest(*(path.read_bytes() for path in paths))


def compiler_for(architecture: int, driver: tuple[int, int] | None = None) -> Compiler:
    """`driver` is the CUDA version of the GPU's driver, or None to build for another machine."""
    name = f"sm_{architecture}"
    if architecture < OLDEST_ARCHITECTURE:
        raise BuildError(
            f"a GPU of kind {name} is too old. Use one of sm_{OLDEST_ARCHITECTURE} or later"
        )
    usable = [each for each in installed() if driver is None or each.version[0] <= driver[0]]
    if not usable:
        only = installed()[0]
        raise BuildError(
            f"{only} needs release {FIRST_RELEASE[only.version[0]]} or later of NVIDIA's driver. "
            f"Upgrade the driver, or run {INSTALL}"
        )
    for nvrtc in usable:
        if architecture in nvrtc.architectures:
            return Compiler(nvrtc, name)
    # The GPU is newer than NVRTC, so emit PTX for the driver to compile. The driver cannot compile
    # PTX from an NVRTC that is newer than itself.
    usable.sort(key=lambda each: each.version)
    for nvrtc in reversed(usable):
        older = [each for each in nvrtc.architectures if each < architecture]
        if older and driver and nvrtc.version <= driver:
            return Compiler(nvrtc, f"compute_{older[-1]}")
    raise BuildError(f"{usable[-1]} does not know a GPU of kind {name}. Run {INSTALL}")
