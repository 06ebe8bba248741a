"""Finds or builds the native libraries.

The build hook loads this file by its path, so it imports the standard library alone.
"""

import contextlib
import dataclasses
import functools
import hashlib
import importlib.util
import os
import platform
import re
import shlex
import shutil
import stat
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
_SCRATCH, _SCRATCH_MARK = "building-", "made-by-keras_opt"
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
    home = os.environ.get("XDG_CACHE_HOME") or "~/.cache"
    return _real_path(os.path.expanduser(os.environ.get("KERAS_OPT_CACHE") or f"{home}/keras_opt"))


@functools.cache  # so that a later `chdir`, or a changed link, does not move the cache
def _real_path(path: str) -> Path:
    return Path(os.path.realpath(path))


def exposure(path: Path) -> str | None:
    """How a user other than this one or root could have written `path`, with the fix, or None.

    `path` is absolute and has no links. It is checked from the root down, so that nobody can swap
    a part after its check. Raises OSError if a part is missing.
    """
    for part in (*reversed(path.parents), path):
        status = part.lstat()
        if stat.S_ISLNK(status.st_mode):
            return f"{part} is a symbolic link. Remove it"
        if status.st_uid not in (0, os.geteuid()):
            return f"{part} belongs to another user. Make it yours or root's"
        # In a sticky folder such as /tmp, others can add entries but cannot replace ours.
        if part != path and status.st_mode & stat.S_ISVTX:
            continue
        by_group = status.st_mode & stat.S_IWGRP and not _has_private_group(part, status.st_gid)
        if by_group or status.st_mode & stat.S_IWOTH:
            fix = f"Run `chmod go-w {shlex.quote(str(part))}`"
            return f"other users can write to {part}. {fix} if it is yours alone"
    return None


def _has_private_group(path: Path, group_id: int) -> bool:
    """Whether the group is this user alone, as on systems whose default umask is 002."""
    import grp  # Windows has neither module
    import pwd

    try:
        user, group = pwd.getpwuid(os.geteuid()), grp.getgrgid(group_id)
        # With an access control list, the group's bits stand for other users too.
        has_list = "system.posix_acl_access" in os.listxattr(path)
    except (KeyError, OSError, AttributeError):
        return False
    is_own = (group_id, group.gr_name) == (user.pw_gid, user.pw_name)
    # Containers often put their users in root's group.
    return is_own and group_id != 0 and set(group.gr_mem) <= {user.pw_name} and not has_list


_explained: set[Path] = set()  # the caches of which the user has been told


def _explain_once(folder: Path, problem: str) -> None:
    if folder not in _explained:
        _explained.add(folder)
        _say(f"{problem}, or point KERAS_OPT_CACHE at a folder that only you can write to.")


def _is_trusted(path: Path, folder: Path) -> bool:
    if problem := exposure(path):
        _explain_once(folder, f"compiling again, as it cannot trust its cache: {problem}")
    return problem is None


def cached_content(path: Path) -> bytes | None:
    """The content of a file in the cache, or None if it is missing, damaged or not trusted."""
    with contextlib.suppress(OSError):
        if _is_trusted(path.parent, path.parent) and _is_trusted(path, path.parent):
            return _sealed_content(path)
    return None


def can_keep_files(folder: Path) -> bool:
    """Creates the cache if it is missing. Returns whether it is trusted and writable."""
    try:
        for part in (*reversed(folder.parents), folder):
            if not part.exists():
                part.mkdir(0o755, exist_ok=True)  # `parents=True` would leave them to the umask
        if not _is_trusted(folder, folder):
            return False
        tempfile.TemporaryFile(dir=folder).close()
    except OSError:
        return False
    return True


def candidates(library: Library) -> Iterator[Path]:
    """Files to try in turn: the wheel's, the cache's, and last a fresh build."""
    if sys.platform == "win32":
        raise NoCompiler("they cannot be built for Windows. To have them, run under WSL 2")
    folder = cache_folder()
    for version in (library.built_for, *library.also_fitting):
        name = dataclasses.replace(library, built_for=version).file_name
        # Whoever can write the wheel's libraries can write this code too.
        if _sealed_content(PREBUILT / name) is not None:
            yield PREBUILT / name
        if cached_content(folder / name) is not None:
            yield folder / name
    command = compiler()
    if can_keep_files(folder):
        if not library.printed_source:  # a loop takes too little time to be worth a line
            _say(f"compiling its {library.name} library. It takes up to a minute, and is done once.")
        built = build(library, folder, command)
        kept = _KEPT_LOOPS if library.printed_source else _KEPT_BUILDS
        prune(folder, f"{library.name}-", ".so", kept)
        yield built
        return
    _explain_once(folder, f"compiling for this process alone. Make {folder} writable")
    with tempfile.TemporaryDirectory() as temporary:
        folder = Path(temporary).resolve()
        if problem := exposure(folder):
            raise BuildError(f"it has no safe folder to compile in: {problem}, or set TMPDIR")
        yield build(library, folder, command)


def _say(message: str) -> None:
    print(f"keras_opt: {message}", file=sys.stderr, flush=True)


def seal_beside(path: Path) -> Path:
    return path.with_name(f"{path.name}.sha256")


def place_sealed(path: Path, folder: Path) -> Path:
    """Moves a file into `folder`, and keeps its hash beside it.

    Loading a damaged library would crash rather than fail. Bytes at the library's own end would
    break its signature on macOS.
    """
    seal_beside(path).write_bytes(hashlib.sha256(path.read_bytes()).digest())
    for each in (seal_beside(path), path):
        each.chmod(each.stat().st_mode & ~(stat.S_IWGRP | stat.S_IWOTH))  # whatever the umask
        with each.open("rb") as file:
            os.fsync(file.fileno())
        each.replace(folder / each.name)
    return folder / path.name


def _sealed_content(path: Path) -> bytes | None:
    """What the file holds, or None if it is damaged."""
    try:
        content, seal = path.read_bytes(), seal_beside(path).read_bytes()
    except OSError:  # missing, or in another user's home
        return None
    return content if hashlib.sha256(content).digest() == seal else None


@contextlib.contextmanager
def scratch_in(folder: Path) -> Iterator[Path]:
    """A private folder, marked so that `prune` knows it if this process is killed."""
    with tempfile.TemporaryDirectory(dir=folder, prefix=_SCRATCH) as scratch:
        Path(scratch, _SCRATCH_MARK).touch()
        yield Path(scratch)


def prune(folder: Path, prefix: str, suffix: str, kept: int) -> None:
    """Removes the oldest files with these around their hash, and what killed builds have left.

    The folder may hold the user's own files under any name, so only a seal or a mark counts.
    """
    with contextlib.suppress(OSError):  # another process may be doing the same
        files = folder.glob(f"{prefix}{'[0-9a-f]' * HASH_LENGTH}{suffix}")
        for path in sorted(files, key=os.path.getmtime, reverse=True)[kept:]:
            if not path.is_symlink() and _sealed_content(path) is not None:
                path.unlink()
                seal_beside(path).unlink(missing_ok=True)
        for mark in list(folder.glob(f"{_SCRATCH}*/{_SCRATCH_MARK}")):
            if time.time() - mark.stat().st_mtime > _LONGEST_BUILD_SECONDS:
                shutil.rmtree(mark.parent)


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
    fix = "Run `xcode-select --install`" if sys.platform == "darwin" else "Install g++ or clang++"
    raise NoCompiler(f"{missing}. {fix}, or point CXX at one")


def compile_flags(library: Library) -> list[str]:
    # Assertions quote their file's path, which would put the builder's folders into a wheel.
    folders = [SOURCES.parent, *(f[8:] for f in library.include_flags if f.startswith("-isystem"))]
    maps = [f"-ffile-prefix-map={folder}=." for folder in folders]
    return [*_COMMON_FLAGS, *_BASELINE, *maps, *library.flags, *library.include_flags]


def build(library: Library, folder: Path, command: Sequence[str]) -> Path:
    """Builds aside and renames, so that no process ever sees a half-written library."""
    with scratch_in(folder) as scratch:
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
        return place_sealed(linked, folder)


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
