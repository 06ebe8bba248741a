"""`make install-check`: installs from each source beside each backend alone, and trains there."""

import argparse
import os
import platform
import re
import shutil
import subprocess
import sys
import tempfile
import time
import zipfile
from pathlib import Path

ROOT = Path(__file__).resolve().parents[2]
BACKENDS = ("jax", "torch", "tensorflow")
SOURCES = ("wheel", "sdist", "git")
TRAIN = Path(__file__).with_name("train.py")
# An empty PATH hides every compiler.
NO_COMPILER = {"PATH": os.devnull, "CXX": ""}
# The functions of custom_ops/core/cpu.h that run only on a processor that has their instructions.
DISPATCHED = re.compile("run_avx2|run_avx512|F16c")


def require(condition, complaint):
    if not condition:
        sys.exit(f"install-check failed: {complaint}")


def run(*command, error=None, **options):
    """The command's output. It must succeed, or else fail with `error` in that output."""
    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.STDOUT, "text": True}
    done = subprocess.run(command, **pipes, **options)
    as_expected = done.returncode and error in done.stdout if error else not done.returncode
    expected = f"fail with {error!r}" if error else "succeed"
    require(as_expected, f"{' '.join(map(str, command))} should {expected}:\n{done.stdout}")
    return done.stdout


class User:
    """Someone with one framework, a home of their own, and none of our settings."""

    def __init__(self, backend, venv, home):
        self.backend, self.venv, self.home = backend, venv, home
        self.cache = home / ".cache" / "keras_opt"
        home.mkdir()
        if not venv.exists():
            run(sys.executable, "-m", "venv", venv)

    def python(self, *arguments, error=None, **settings):
        ours = ("KERAS_", "PYTHON", "XDG_CACHE_HOME")
        inherited = {name: value for name, value in os.environ.items() if not name.startswith(ours)}
        environment = {**inherited, "HOME": self.home, "KERAS_BACKEND": self.backend, **settings}
        return run(
            self.venv / "bin/python", *arguments, error=error, env=environment, cwd=self.home
        )

    def install(self, url, pip_cache):
        wanted = [f"keras_opt[{self.backend}] @ {url}"]
        if (self.backend, sys.platform, platform.machine()) == ("tensorflow", "linux", "x86_64"):
            wanted = [f"keras_opt @ {url}", "tensorflow-cpu"]  # the extra's is far larger
        # pip keeps its own home, for its settings.
        settings = {"HOME": Path.home()}
        self.python("-m", "pip", "uninstall", "--yes", "keras_opt", **settings)
        # With the cache, pip compiles each source once for all three backends.
        options = ("--constraint", ROOT / "requirements-dev.txt", "--cache-dir", pip_cache)
        self.python("-m", "pip", "install", *options, *wanted, **settings)
        shutil.rmtree(self.cache, ignore_errors=True)


def from_the_wheel(user):
    """The release needs a compiler only for TensorFlow."""
    if user.backend == "tensorflow":
        user.python(TRAIN)
        return
    user.python(TRAIN, "--every-rule", **NO_COMPILER)
    require(not user.cache.exists(), "the release wheel compiled something")
    user.python("-m", "keras_opt", KERAS_BACKEND="", error="set KERAS_BACKEND")


def from_the_sdist(user):
    """The first import builds the binding. Where it cannot, the script must notice."""
    output = user.python(TRAIN, error="fell back to keras.ops", **NO_COMPILER)
    require("Install g++" in output, f"the fallback came without its warning:\n{output}")
    user.python(TRAIN)


def from_git(user):
    """A container image: `--build`, and from then on no compiler and no writing."""
    built = ready(user.python("-m", "keras_opt", "--build"))
    written = user.cache.stat().st_mtime_ns  # as root writes despite the mode
    user.cache.chmod(0o555)
    found = ready(user.python("-m", "keras_opt", "--build", **NO_COMPILER))
    require(set(found) == set(built), f"--build left {built}, but a later process finds {found}")
    # torch.compile needs a compiler for its own code.
    user.python(TRAIN, *["--jit-compile"] * (user.backend != "torch"), **NO_COMPILER)
    require(user.cache.stat().st_mtime_ns == written, "a run after --build wrote to the cache")
    user.cache.chmod(0o755)
    names = sorted({path.name.split("-")[0] for path in built})
    return f"--build left {', '.join(names)}"


def ready(output):
    return [Path(path) for path in re.findall(r"^Ready: (.*)$", output, re.MULTILINE)]


def check_release(wheel, scratch):
    """Its libraries owe nothing to the machine that built them."""
    with zipfile.ZipFile(wheel) as archive:
        names = [name for name in archive.namelist() if name.endswith(".so")]
        libraries = [Path(archive.extract(name, scratch)) for name in names]
    for library in libraries:
        for folder in (ROOT, Path(sys.prefix), Path(tempfile.gettempdir())):
            is_named = os.fsencode(f"{folder}/") in library.read_bytes()
            require(not is_named, f"{library.name} holds a path under {folder}")
        # A loop is built for one instruction set, and is looked for by that set's name.
        if platform.machine() == "x86_64" and not library.name.startswith("loop-"):
            stray = [name for name in users_of_avx(library) if not DISPATCHED.search(name)]
            require(not stray, f"{library.name} uses AVX without asking the processor: {stray}")
    kinds = sorted({library.name.split("-")[0] for library in libraries})
    require("loop" in kinds, "the wheel holds no rule's loop")
    print(f"{wheel.name}: {', '.join(kinds)}")


def users_of_avx(library):
    listing = run("objdump", "--disassemble", "--no-show-raw-insn", library)
    functions = re.findall(r"^\w+ <(.*)>:\n((?:.+\n)*)", listing, re.MULTILINE)
    require(functions, f"objdump shows no function in {library.name}")
    return [name for name, body in functions if ":\tv" in body]  # all AVX mnemonics start so


def repository_url(folder):
    """A repository of the working tree, so that what is not yet committed is checked too."""
    names = run("git", "ls-files", "-z", "--cached", "--others", "--exclude-standard", cwd=ROOT)
    for name in names.split("\0"):
        if (ROOT / name).is_file():
            (folder / name).parent.mkdir(parents=True, exist_ok=True)
            shutil.copy(ROOT / name, folder / name)
    git = ("git", "-c", "user.name=check", "-c", "user.email=", "-c", "commit.gpgsign=false")
    for command in (["init"], ["add", "."], ["commit", "--message=Snapshot"]):
        run(*git, *command, cwd=folder)
    # pip 23 takes a URL without a host for a mistyped path.
    url = folder.as_uri().replace("file://", "git+file://localhost", 1)
    return f"{url}@{run('git', 'rev-parse', 'HEAD', cwd=folder).strip()}"


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--backends", nargs="+", choices=BACKENDS, default=BACKENDS)
    parser.add_argument("--sources", nargs="+", choices=SOURCES, default=SOURCES)
    parser.add_argument("--venvs", type=Path, help="keep the environments here, for the next run")
    options = parser.parse_args()
    (wheel,), (sdist,) = ROOT.glob("dist/*.whl"), ROOT.glob("dist/*.tar.gz")
    with tempfile.TemporaryDirectory(prefix="keras_opt-") as folder:
        scratch = Path(folder)
        check_release(wheel, scratch / "release")
        stories = {
            "wheel": (from_the_wheel, wheel.as_uri()),
            "sdist": (from_the_sdist, sdist.as_uri()),
            "git": (from_git, repository_url(scratch / "repository")),
        }
        for backend in options.backends:
            venv = (options.venvs or scratch).resolve() / f"venv-{backend}"
            user = User(backend, venv, scratch / f"home of {backend}")
            for source in options.sources:
                story, url = stories[source]
                start = time.monotonic()
                user.install(url, scratch / "pip")
                note, seconds = story(user) or "", time.monotonic() - start
                print(f"{backend} from {source}: fused, {seconds:.0f} s. {note}", flush=True)


if __name__ == "__main__":
    main()
