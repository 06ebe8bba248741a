"""Finds or builds the native libraries.

The build hook loads this file by its path, so it imports the standard library alone.
"""

import contextlib
import dataclasses
import hashlib
import importlib.util
import os
import platform
import re
import shlex
import shutil
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

PACKAGE = Path(__file__).resolve().parent.parent
PREBUILT = PACKAGE / "_lib"
# A wheel carries the sources inside the package; a checkout has them beside it.
SOURCES = next(
    (home / "custom_ops" for home in (PACKAGE, PACKAGE.parent) if (home / "custom_ops").is_dir()),
    PACKAGE / "custom_ops",
)

# Never -ffast-math: it would remove the overflow check. Without contraction into fused
# multiply-adds, every instruction set gives the same bits.
CORE_FLAGS = ("-O3", "-fno-math-errno", "-fno-trapping-math", "-ffp-contract=off")
_COMMON_FLAGS = ("-std=c++17", "-fPIC", "-fvisibility=hidden", "-DNDEBUG")
# Whatever the compiler's default: a wheel, an image or a cache may be used on another processor.
# The core chooses its wider instructions when it runs.
_BASELINE = ("-march=x86-64",) if platform.machine() == "x86_64" else ()
_SYMBOLS_FOUND_AT_LOAD = ("-undefined", "dynamic_lookup") if sys.platform == "darwin" else ()

_HASH_LENGTH = 16
_SCRATCH = "building-"
# Of each library, the cache keeps enough for several releases and frameworks side by side.
_KEPT_BUILDS, _KEPT_LOOPS = 16, 1024
_LONGEST_BUILD_SECONDS = 24 * 60 * 60


class BuildError(RuntimeError):
    """A library cannot be built. The message gives the reason and the fix."""


class NoCompiler(BuildError):
    """There is no C++ compiler to try."""


@dataclasses.dataclass(frozen=True)
class Library:
    name: str
    flags: Sequence[str]
    # Paths differ between machines, so these two are no part of the library's identity.
    include_flags: Sequence[str] = ()
    link_flags: Sequence[str] = ()
    built_for: str = ""  # the framework's version, where its ABI is not stable
    also_fitting: Sequence[str] = ()  # other values of `built_for` whose builds will do
    printed_source: str = ""  # in place of a folder of sources

    @property
    def sources(self) -> list[Path]:
        if self.is_cuda:
            return [*sorted(SOURCES.glob("cuda/*.cu")), SOURCES / "core" / "program.cc"]
        return sorted((SOURCES / self.name).glob("*.cc"))

    @property
    def is_cuda(self) -> bool:
        return self.name == "cuda"

    @property
    def file_name(self) -> str:
        """Holds a hash of all that goes in, so that a stale library is never found."""
        identity = (platform.machine(), sys.platform, _COMMON_FLAGS, self.flags, self.built_for)
        digest = hashlib.sha256(f"{identity!r}{self.printed_source}".encode())
        headers = {*SOURCES.glob("core/*.h"), *SOURCES.glob(f"{self.name}/*.h")}
        if self.is_cuda:
            headers -= set(SOURCES.glob("core/cpu*.h"))
            headers |= set(SOURCES.glob("cuda/*.cuh"))
        elif self.name not in ("core", "loop"):
            headers -= set(SOURCES.glob("core/*.h")) - {SOURCES / "core" / h for h in _API_HEADERS}
        for path in [*self.sources, *sorted(headers)]:
            digest.update(path.read_bytes())
        return f"{self.name}-{digest.hexdigest()[:_HASH_LENGTH]}.so"


_API_HEADERS = ("api.h", "pool.h")

CORE = Library("core", CORE_FLAGS)

# By the core's name for the instruction set. custom_ops/core/cpu.h has the same lists.
_VECTOR_FLAGS = {
    "baseline": (),
    "AVX2": ("-mavx2",),
    "AVX-512": ("-mavx2", "-mavx512f", "-mavx512vl", "-mavx512bw", "-mavx512dq"),
}


def loop_library(source: str, instruction_set: str) -> Library:
    """One rule's loop. Unlike the core, it is built for one instruction set."""
    flags = (*CORE_FLAGS, *_VECTOR_FLAGS[instruction_set])
    return Library("loop", flags, (f"-I{SOURCES / 'core'}",), printed_source=source)


def _package_folder(name: str) -> Path:
    spec = importlib.util.find_spec(name)
    if spec is None or spec.origin is None:
        raise BuildError(f"{name} is not installed. Install it, and build with no isolation")
    return Path(spec.origin).parent


def torch_binding() -> Library:
    # Its symbols come from the torch that is already loaded, so no path is recorded.
    home = _package_folder("torch")
    return Library(
        "torch",
        ("-O2", "-DTORCH_TARGET_VERSION=0x020A000000000000"),
        (f"-isystem{home / 'include'}",),
        (f"-L{home / 'lib'}", "-ltorch_cpu", "-ldl"),
    )


def jax_binding() -> Library:
    # A handler of the wrong FFI version registers, and then JAX cannot start at all. XLA refuses
    # any that is newer than itself, and has so far accepted the two versions before its own.
    headers = _package_folder("jaxlib") / "include"
    api = (headers / "xla/ffi/api/c_api.h").read_text()
    major, minor = map(int, re.findall(r"#define XLA_FFI_API_M(?:AJ|IN)OR (\d+)", api))
    own, *older = (f"XLA FFI {major}.{minor - back}" for back in range(3))
    return Library("jax", ("-O2",), (f"-isystem{headers}",), built_for=own, also_fitting=older)


def tensorflow_binding(
    compile_flags: Sequence[str], link_flags: Sequence[str], version: str
) -> Library:
    includes = [f"-isystem{flag[2:]}" for flag in compile_flags if flag.startswith("-I")]
    others = [flag for flag in compile_flags if not flag.startswith("-I")]
    return Library("tensorflow", ("-O1", *others), includes, link_flags, version)


def tensorflow_xla_binding(binding: Library) -> Library:
    """Apart from `binding`, as XLA's headers are slow to compile. It runs only while XLA does."""
    runtime = [flag.replace("_framework", "_cc") for flag in binding.link_flags if flag[:2] == "-l"]
    # They include these two libraries by paths that TensorFlow's own flags leave out.
    folders = ("highwayhash", "farmhash_archive/src")
    hashes = [f"{flag}/external/{folder}" for flag in binding.include_flags for folder in folders]
    return dataclasses.replace(
        binding,
        include_flags=(*binding.include_flags, *hashes),
        name="tensorflow_xla",
        flags=(*binding.flags, "-O0"),
        link_flags=(*binding.link_flags, *runtime),
    )


def tensorflow_xla_handlers(binding: Library) -> Library:
    """JAX's handlers, built against the XLA that is inside TensorFlow."""
    return Library("jax", ("-O2",), binding.include_flags, built_for=binding.built_for)


def cuda_library() -> Library:
    """Open it after the core, with which it then registers. Only building it needs nvcc."""
    flags = (
        "-O2",
        "--fmad=false",  # as in the core
        "-gencode=arch=compute_80,code=sm_80",
        "-gencode=arch=compute_90,code=[sm_90,compute_90]",  # newer GPUs compile the PTX
    )
    # A private runtime, which cannot clash with the framework's whatever its version.
    return Library("cuda", flags, link_flags=("--cudart=static", "-Xlinker=--exclude-libs=ALL"))


def cache_folder() -> Path:
    if chosen := os.environ.get("KERAS_OPT_CACHE"):
        return Path(chosen)
    return Path(os.environ.get("XDG_CACHE_HOME") or os.path.expanduser("~/.cache")) / "keras_opt"


def candidates(library: Library) -> Iterator[Path]:
    """Files to try in turn: the wheel's, the cache's, and last a fresh build."""
    for version in (library.built_for, *library.also_fitting):
        name = dataclasses.replace(library, built_for=version).file_name
        yield from filter(_is_whole, (PREBUILT / name, cache_folder() / name))
    command = compiler_for(library)
    if not library.printed_source:  # a loop takes too little time to be worth a line
        _say(f"compiling its {library.name} library, once.")
    if _is_writable(cache_folder()):
        built = build(library, cache_folder(), command)
        _prune(cache_folder(), library)
        yield built
        return
    _say(f"cannot keep its {library.name} library in {cache_folder()}; set KERAS_OPT_CACHE.")
    with tempfile.TemporaryDirectory() as folder:
        yield build(library, Path(folder), command)


def _say(message: str) -> None:
    print(f"keras_opt: {message}", file=sys.stderr, flush=True)


def seal(path: Path) -> None:
    """Appends a hash of the file to it. Loading a damaged library would crash rather than fail."""
    with path.open("r+b") as file:
        file.write(hashlib.sha256(file.read()).digest())
        file.flush()
        os.fsync(file.fileno())


def _is_whole(path: Path) -> bool:
    try:
        content = path.read_bytes()
    except OSError:  # missing, or in another user's home
        return False
    size = hashlib.sha256().digest_size
    return hashlib.sha256(content[:-size]).digest() == content[-size:]


def _prune(folder: Path, library: Library) -> None:
    """Removes the oldest builds of `library`'s kind, and what killed builds have left."""
    with contextlib.suppress(OSError):  # another process may be doing the same
        builds = folder.glob(f"{library.name}-{'[0-9a-f]' * _HASH_LENGTH}.so")
        newest_first = sorted(builds, key=os.path.getmtime, reverse=True)
        for path in newest_first[_KEPT_LOOPS if library.printed_source else _KEPT_BUILDS :]:
            path.unlink()
        for scratch in folder.glob(f"{_SCRATCH}*"):
            if time.time() - scratch.stat().st_mtime > _LONGEST_BUILD_SECONDS:
                shutil.rmtree(scratch)


def _is_writable(folder: Path) -> bool:
    try:
        folder.mkdir(parents=True, exist_ok=True)
        tempfile.TemporaryFile(dir=folder).close()
    except OSError:
        return False
    return True


def _command_in(setting: str) -> list[str]:
    """The words of an environment variable. A blank one counts as unset."""
    try:
        return shlex.split(os.environ.get(setting, ""))
    except ValueError as error:
        raise BuildError(
            f"{setting}={os.environ[setting]!r} is not a command ({error}). Correct it"
        ) from error


def compiler() -> list[str]:
    chosen = _command_in("CXX")
    for command in [chosen] if chosen else [["c++"], ["g++"], ["clang++"]]:
        if shutil.which(command[0]):
            return command
    missing = f"CXX={os.environ['CXX']!r} was not found" if chosen else "no C++ compiler was found"
    raise NoCompiler(f"{missing}. Install g++ or clang++, or point CXX at one")


def nvcc() -> list[str]:
    fix = "Install the CUDA toolkit, 12.1 or later, and point CUDA_HOME or NVCC at it"
    if command := _command_in("NVCC"):
        if not shutil.which(command[0]):
            raise BuildError(f"NVCC={os.environ['NVCC']!r} was not found. {fix}")
        return command
    home = os.environ.get("CUDA_HOME")
    found = (home and shutil.which(Path(home, "bin", "nvcc"))) or shutil.which("nvcc")
    if not found:
        raise BuildError(f"nvcc was not found. {fix}")
    return [str(found)]


def cuda_choice() -> bool | None:
    """Whether a wheel or `--build` must hold the CUDA library. None leaves it to finding nvcc."""
    setting = os.environ.get("KERAS_OPT_BUILD_CUDA", "")
    if setting not in ("", "0", "1"):
        raise BuildError(f"KERAS_OPT_BUILD_CUDA must be 0, 1 or unset. Received: {setting!r}")
    return setting == "1" if setting else None


def has_nvcc() -> bool:
    try:
        return bool(os.environ.get("NVCC", "").strip() or nvcc())  # a mistyped one gets an error
    except BuildError:
        return False


def compiler_for(library: Library) -> list[str]:
    return nvcc() if library.is_cuda else compiler()


def compile_flags(library: Library) -> list[str]:
    # Assertions quote their file's path, which would put the builder's folders into a wheel.
    folders = [SOURCES.parent, *(f[8:] for f in library.include_flags if f.startswith("-isystem"))]
    host = [*_COMMON_FLAGS, *_BASELINE]
    if library.is_cuda:
        host = [f"-Xcompiler={flag}" if flag.startswith(("-f", "-m")) else flag for flag in host]
    else:
        host += [f"-ffile-prefix-map={folder}=." for folder in folders]
    return [*host, *library.flags, *library.include_flags]


def build(library: Library, folder: Path, command: Sequence[str]) -> Path:
    """Builds aside and renames, so that no process ever sees a half-written library."""
    with tempfile.TemporaryDirectory(dir=folder, prefix=_SCRATCH) as scratch:
        flags, sources = compile_flags(library), library.sources
        if library.printed_source:
            sources = [Path(scratch, f"{library.name}.cc")]
            sources[0].write_text(library.printed_source)

        def compile_one(source: Path) -> str:
            target = str(Path(scratch, f"{source.stem}.o"))
            _run([*command, *flags, "-c", str(source), "-o", target], library)
            return target

        with ThreadPoolExecutor(os.cpu_count()) as pool:
            objects = list(pool.map(compile_one, sources))
        linked = Path(scratch, library.file_name)
        link_flags = [*library.link_flags, *_SYMBOLS_FOUND_AT_LOAD]
        _run([*command, "-shared", *objects, *link_flags, "-o", str(linked)], library)
        seal(linked)
        return linked.replace(folder / linked.name)


def _run(command: Sequence[str], library: Library) -> None:
    try:
        done = subprocess.run(command, capture_output=True, text=True, errors="replace")
    except OSError as error:  # as for a script with no `#!` line
        done = subprocess.CompletedProcess(command, 1, "", str(error))
    if done.returncode:
        errors = [line for line in done.stderr.splitlines() if "error" in line]
        detail = errors[0] if errors else done.stderr.strip()[-300:] or f"status {done.returncode}"
        fix = (
            "Point NVCC at the nvcc of CUDA 12.1 or later, and NVCC_CCBIN at a g++ that it supports"
            if library.is_cuda
            else "Point CXX at a C++17 compiler that works"
        )
        raise BuildError(f"{command[0]} failed ({detail}). {fix}")
