"""Run the benchmarks, each in a process of its own, and write docs/performance.md from them.

    python -m benchmarks.run [--part adam stack] [--backend jax]

A part prints its table, and leaves the page alone. Every ratio compares two measurements from one
process. The exit status is 1 if a benchmark fails to run; a missed target shows in the table only.
"""

import argparse
import json
import os
import subprocess
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from benchmarks import page, report
from benchmarks.figures import BACKENDS, ON_THE_PAGE, PARTS, Job
from benchmarks.timing import IDLE_LOAD, OtherLoad

ROOT = Path(__file__).parent.parent
KERAS_HUB = ROOT / ".venv" / "keras-hub"  # see requirements-keras-hub.txt
# Keras imports TensorFlow on any backend if it can, which takes seconds.
WITHOUT_TENSORFLOW = """import runpy, sys
sys.modules["tensorflow"], sys.argv = None, sys.argv[1:]
runpy.run_module(sys.argv[0], run_name="__main__", alter_sys=True)"""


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
    launch = ["-m"] if backend == "tensorflow" else ["-c", WITHOUT_TENSORFLOW]
    start = time.perf_counter()
    child = subprocess.run(
        [sys.executable, *launch, f"benchmarks.{module}", *arguments],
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
    parser.add_argument("--part", nargs="+", choices=PARTS, default=ON_THE_PAGE)
    parser.add_argument("--backend", nargs="+", choices=BACKENDS, default=BACKENDS)
    arguments = parser.parse_args()

    warn_if_busy()
    jobs = [job for part in arguments.part for job in PARTS[part]]
    runs = [
        (job, backend) for job in jobs for backend in arguments.backend if backend in job.backends
    ]
    results: report.Results = {report.key(job): {} for job in jobs}

    def run(job: Job, backend: str) -> None:
        results[report.key(job)][backend] = run_job(job, backend)
        report.save(results)

    for job, backend in (each for each in runs if each[0].is_timed):
        run(job, backend)
    with ThreadPoolExecutor(2) as pool:
        list(pool.map(lambda each: run(*each), (x for x in runs if not x[0].is_timed)))
    print(report.table(results, arguments.part))
    if {*arguments.part} >= {*ON_THE_PAGE} and {*arguments.backend} == {*BACKENDS}:
        page.write(results)
    sys.exit(any(None in outputs.values() for outputs in results.values()))


if __name__ == "__main__":
    main()
