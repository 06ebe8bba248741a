"""`make gpu-test`: parity, streams, the sanitizer and the benchmarks, within a time limit."""

import argparse
import os
import platform
import re
import shutil
import signal
import subprocess
import sys
import time
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from importlib import metadata
from pathlib import Path

from tests.gpu.devices import SHARING, backends_in_use

SITE = Path("build/gpu-site").resolve()
PYTEST = (sys.executable, "-m", "pytest", "-p", "no:cacheprovider", "--tb=short", "--maxfail=10")
FINDINGS = r"^(?:Backend|FusedAdam:|Passed over:|NVRTC:|Driver:|GPU|keras_opt cannot).*"
SANITIZED = "numbers and not float64 and (int8 or full_stack or ema_in_place or ensemble_iteration)"

TESTS_END = 0.74  # the share of the time after which they leave the benchmarks their turn


class Checks:
    def __init__(self, is_dry_run: bool, minutes: float) -> None:
        self.is_dry_run, self.seconds = is_dry_run, 60 * minutes
        self.findings: list[str] = []  # for the report
        self.started = time.monotonic()
        self.outcomes: dict[str, str] = {}

    def elapsed(self) -> float:
        return time.monotonic() - self.started

    def run(self, name: str, command: Sequence[str], end: float = TESTS_END, **more: str) -> str:
        """Prints and returns the command's output, and notes how it ended."""
        paths = filter(None, [os.getcwd(), str(SITE), os.environ.get("PYTHONPATH")])
        settings = {"PYTHONPATH": os.pathsep.join(paths), "PYTHONUNBUFFERED": "1"}
        settings |= {"CUDA_VISIBLE_DEVICES": ""} if self.is_dry_run else {}
        with subprocess.Popen(
            command,
            env=os.environ | settings | {"KERAS_OPT_KERNELS": "fused"} | more,
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT,
            text=True,
            start_new_session=True,  # so that its own children can be stopped with it
        ) as process:
            try:
                limit = None if self.is_dry_run else max(end * self.seconds - self.elapsed(), 1)
                output = process.communicate(timeout=limit)[0]
                self.outcomes[name] = "FAILED" if process.returncode else "passed"
            except (subprocess.TimeoutExpired, KeyboardInterrupt):
                os.killpg(process.pid, signal.SIGKILL)
                output = process.communicate()[0]
                self.outcomes[name] = "FAILED: stopped before it was done"
        print(f"== {name}: {self.outcomes[name]}, at {self.elapsed():.0f} s\n{output}", flush=True)
        return output

    def has_failed(self) -> bool:
        return any(outcome.startswith("FAILED") for outcome in self.outcomes.values())

    def prepare(self, backends: Sequence[str], wheels: str | None) -> None:
        shutil.rmtree(SITE, ignore_errors=True)
        if wheels:
            install = (sys.executable, "-m", "pip", "install", "-q", "--no-index", "--no-deps")
            self.run(
                "wheels", [*install, f"--target={SITE}", *map(str, Path(wheels).glob("*.whl"))]
            )
        # In turn, so that no library is built twice.
        for backend in backends:
            report = [sys.executable, "-m", "keras_opt", "--build"]
            output = self.run(f"{backend} kernels", report, KERAS_BACKEND=backend, **SHARING)
            self.findings += re.findall(FINDINGS, output, re.MULTILINE)

    def test(self, backend: str, file: str) -> None:
        self.run(f"{backend} {file}", [*PYTEST, file], KERAS_BACKEND=backend, **SHARING)

    def sanitize(self, backend: str, tool: str) -> None:
        name = f"compute-sanitizer {tool}"
        if self.is_dry_run or not shutil.which("compute-sanitizer"):
            self.outcomes[name] = "skipped: it needs a GPU and compute-sanitizer on the PATH"
            return
        # Only our kernels are watched. Without its cache, each of torch's tensors has own bounds.
        options = [f"--tool={tool}", "--error-exitcode=1", "--kernel-name", "kns=ko_"]
        command = ["compute-sanitizer", *options, *PYTEST, "tests/gpu/parity.py", "-k", SANITIZED]
        settings = {"KERAS_BACKEND": backend, "PYTORCH_NO_CUDA_MEMORY_CACHING": "1", **SHARING}
        if "Device not supported" in self.run(name, command, **settings):
            self.outcomes[name] = "skipped: it does not support this device"

    def test_all(self, backends: Sequence[str]) -> None:
        files = ("tests/test_reference_cases.py", "tests/gpu/parity.py", "tests/gpu/lookups.py")
        jobs = [(self.test, backend, file) for backend in backends for file in files]
        if "torch" in backends and not self.is_dry_run:
            jobs.append((self.test, "torch", "tests/gpu/streams.py"))
        jobs += [
            (self.sanitize, backends[0], tool) for tool in ("memcheck", "synccheck", "racecheck")
        ]
        with ThreadPoolExecutor(max((os.cpu_count() or 1) // 2, 1)) as pool:
            list(pool.map(lambda job: job[0](*job[1:]), jobs))


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("backends", nargs="*", help="by default, all that see a GPU")
    parser.add_argument("--wheels", help="a folder that `make gpu-wheels` has filled")
    parser.add_argument("--dry-run", action="store_true", help="try this script out on the CPU")
    parser.add_argument("--small", action="store_true", help="fit the benchmarks in 16 GB")
    parser.add_argument("--minutes", type=float, default=9.5, help="when to stop at the latest")
    options = parser.parse_args()
    checks = Checks(options.dry_run, options.minutes)
    backends = backends_in_use(options.backends, options.dry_run)
    checks.prepare(backends, options.wheels)
    if not checks.has_failed():
        checks.test_all(backends)
        benchmarks = [sys.executable, "-m", "benchmarks.gpu", *["--dry-run"] * options.dry_run]
        benchmarks += ["--small"] * options.small
        checks.findings.append(checks.run("benchmarks", [*benchmarks, *backends], end=1))
    packages = ((x.name, x.version) for x in metadata.distributions())
    versions = sorted({f"{x} {v}" for x, v in packages if x.startswith(("keras", *backends))})
    print("== Report", f"Python {platform.python_version()}, {', '.join(versions)}", sep="\n")
    print(*checks.findings, sep="\n")
    for name, outcome in checks.outcomes.items():
        print(f"{name}: {outcome}")
    if options.dry_run:
        print("This was a dry run: nothing ran on a GPU.")
    return int(checks.has_failed())


if __name__ == "__main__":
    sys.exit(main())
