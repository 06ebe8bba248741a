"""Run the benchmarks, each in a process of its own, and write one table and one chart.

    python -m benchmarks.run --part adam stack --backend jax

Every ratio compares two measurements from one process. The exit status is 1 if a benchmark
fails to run; a missed target shows in the table only.
"""

import argparse
import json
import os
import subprocess
import sys
import time
from pathlib import Path

from benchmarks import report
from benchmarks.figures import BACKENDS, PARTS, Job
from benchmarks.timing import IDLE_LOAD, OtherLoad

ROOT = Path(__file__).parent.parent
KERAS_HUB = ROOT / ".venv" / "keras-hub"  # see requirements-keras-hub.txt


def note(message: str) -> None:
    print(message, file=sys.stderr, flush=True)


def warn_if_busy() -> None:
    load = OtherLoad()
    time.sleep(1)
    if (cores := load.cores()) > IDLE_LOAD:
        note(f"Other work keeps {cores:.1f} cores busy. Stop it, or the times will mean little.")


def run_job(job: Job, backend: str) -> report.Output | None:
    """The job's output, or None if it failed."""
    module, *arguments = job.command.split()
    environment = {**os.environ, "KERAS_BACKEND": backend, "KERAS_OPT_KERNELS": job.path}
    if job.needs_keras_hub:
        environment["PYTHONPATH"] = str(KERAS_HUB)
    start = time.perf_counter()
    child = subprocess.run(
        [sys.executable, "-m", f"benchmarks.{module}", *arguments],
        cwd=ROOT,
        env=environment,
        capture_output=True,
        text=True,
    )
    if child.returncode:
        note(f"{backend}: {job.command} failed with status {child.returncode}\n{child.stderr}")
        return None
    note(f"{backend}: {job.command} took {time.perf_counter() - start:.0f} s")
    return json.loads(child.stdout.splitlines()[-1])


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("--part", nargs="+", choices=PARTS, default=list(PARTS))
    parser.add_argument("--backend", nargs="+", choices=BACKENDS, default=BACKENDS)
    parser.add_argument("--out", type=Path, default=report.FOLDER, help="the folder to write to")
    arguments = parser.parse_args()

    warn_if_busy()
    results: report.Results = {}
    for job in (job for part in arguments.part for job in PARTS[part]):
        backends = [backend for backend in arguments.backend if backend in job.backends]
        results[report.key(job)] = {backend: run_job(job, backend) for backend in backends}
    report.write(results, arguments.out)
    sys.exit(any(None in outputs.values() for outputs in results.values()))


if __name__ == "__main__":
    main()
