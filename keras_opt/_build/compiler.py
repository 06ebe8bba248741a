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

HASH_LENGTH = 16
SCRATCH = "building-"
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
        return sorted(path for folder in self._folders for path in SOURCES.glob(f"{folder}/*.cc"))

    @property
    def _folders(self) -> list[str]:
        return ["core", "cuda"] if self.name == "core" else [self.name]

    @property
    def file_name(self) -> str:
        """Holds a hash of all that goes in, so that a stale library is never found."""
        identity = (platform.machine(), sys.platform, _COMMON_FLAGS, self.flags, self.built_for)
        digest = hashlib.sha256(f"{identity!r}{self.printed_source}".encode())
        headers = {path for folder in self._folders for path in SOURCES.glob(f"{folder}/*.h")}
        of_core = ("*.h",) if self.name == "loop" else _API_HEADERS
        headers.update(path for pattern in of_core for path in SOURCES.glob(f"core/{pattern}"))
        for path in [*self.sources, *sorted(headers)]:
            digest.update(path.read_bytes())
        return f"{self.name}-{digest.hexdigest()[:HASH_LENGTH]}.so"


_API_HEADERS = ("api.h", "buffer.h", "pool.h")

CORE = Library("core", CORE_FLAGS, link_flags=("-ldl",))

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


def cache_folder() -> Path:
    if chosen := os.environ.get("KERAS_OPT_CACHE"):
        return Path(chosen)
    return Path(os.environ.get("XDG_CACHE_HOME") or os.path.expanduser("~/.cache")) / "keras_opt"


def candidates(library: Library) -> Iterator[Path]:
    """Files to try in turn: the wheel's, the cache's, and last a fresh build."""
    for version in (library.built_for, *library.also_fitting):
        name = dataclasses.replace(library, built_for=version).file_name
        paths = PREBUILT / name, cache_folder() / name
        yield from (path for path in paths if sealed_content(path) is not None)
    command = compiler()
    if not library.printed_source:  # a loop takes too little time to be worth a line
        _say(f"compiling its {library.name} library. It takes up to a minute, and is done once.")
    if _is_writable(cache_folder()):
        built = build(library, cache_folder(), command)
        kept = _KEPT_LOOPS if library.printed_source else _KEPT_BUILDS
        prune(cache_folder(), f"{library.name}-", ".so", kept)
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


def sealed_content(path: Path) -> bytes | None:
    """What the file held when it was sealed, or None if it is damaged."""
    try:
        sealed = path.read_bytes()
    except OSError:  # missing, or in another user's home
        return None
    size = hashlib.sha256().digest_size
    content = sealed[:-size]
    return content if hashlib.sha256(content).digest() == sealed[-size:] else None


def prune(folder: Path, prefix: str, suffix: str, kept: int) -> None:
    """Removes the oldest files with these around their hash, and what killed builds have left."""
    with contextlib.suppress(OSError):  # another process may be doing the same
        files = folder.glob(f"{prefix}{'[0-9a-f]' * HASH_LENGTH}{suffix}")
        for path in sorted(files, key=os.path.getmtime, reverse=True)[kept:]:
            path.unlink()
        for scratch in folder.glob(f"{SCRATCH}*"):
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


def compile_flags(library: Library) -> list[str]:
    # Assertions quote their file's path, which would put the builder's folders into a wheel.
    folders = [SOURCES.parent, *(f[8:] for f in library.include_flags if f.startswith("-isystem"))]
    maps = [f"-ffile-prefix-map={folder}=." for folder in folders]
    return [*_COMMON_FLAGS, *_BASELINE, *maps, *library.flags, *library.include_flags]


def build(library: Library, folder: Path, command: Sequence[str]) -> Path:
    """Builds aside and renames, so that no process ever sees a half-written library."""
    with tempfile.TemporaryDirectory(dir=folder, prefix=SCRATCH) as scratch:
        flags, sources = compile_flags(library), library.sources
        if library.printed_source:
            sources = [Path(scratch, f"{library.name}.cc")]
            sources[0].write_text(library.printed_source)

        def compile_one(source: Path) -> str:
            target = str(Path(scratch, f"{source.stem}.o"))
            _run([*command, *flags, "-c", str(source), "-o", target])
            return target

        with ThreadPoolExecutor(os.cpu_count()) as pool:
            objects = list(pool.map(compile_one, sources))
        linked = Path(scratch, library.file_name)
        link_flags = [*library.link_flags, *_SYMBOLS_FOUND_AT_LOAD]
        _run([*command, "-shared", *objects, *link_flags, "-o", str(linked)])
        seal(linked)
        return linked.replace(folder / linked.name)


def _run(command: Sequence[str]) -> None:
    try:
        done = subprocess.run(command, capture_output=True, text=True, errors="replace")
    except OSError as error:  # as for a script with no `#!` line
        done = subprocess.CompletedProcess(command, 1, "", str(error))
    if done.returncode:
        errors = [line for line in done.stderr.splitlines() if "error" in line]
        detail = errors[0] if errors else done.stderr.strip()[-300:] or f"status {done.returncode}"
        raise BuildError(
            f"{command[0]} failed ({detail}). Point CXX at a C++17 compiler that works"
        )


if __name__ == "__main__":  # `make demo` compiles while it installs. TensorFlow must load first.
    _AHEAD_OF_IMPORT = {"core": lambda: CORE, "jax": jax_binding, "torch": torch_binding}
    if sys.argv[1] in _AHEAD_OF_IMPORT:
        with contextlib.suppress(BuildError):  # the first import tries again, and gives the reason
            next(candidates(_AHEAD_OF_IMPORT[sys.argv[1]]()))
