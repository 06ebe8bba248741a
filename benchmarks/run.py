"""Run the benchmarks, each in a process of its own, and print one Markdown table.

    python -m benchmarks.run --part adam stack --backend jax

Every ratio compares two measurements from one process. The exit status is 1 if a benchmark
fails to run; a missed bar shows in the table only.
"""

import argparse
import json
import os
import subprocess
import sys
import time
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path

from benchmarks.figures import BACKENDS, PARTS, Figure, Job
from benchmarks.timing import IDLE_LOAD, OtherLoad

HEADER = ("work", "backend", "figure", "measured", "result", "bar", "met")
Output = Mapping[str, float]


def note(message: str) -> None:
    print(message, file=sys.stderr, flush=True)


def warn_if_busy() -> None:
    load = OtherLoad()
    time.sleep(1)
    if (cores := load.cores()) > IDLE_LOAD:
        note(f"Other work keeps {cores:.1f} cores busy. Stop it, or the times will mean little.")


def run_job(job: Job, backend: str) -> Output | None:
    """The job's output, or None if it failed."""
    module, *arguments = job.command.split()
    start = time.perf_counter()
    child = subprocess.run(
        [sys.executable, "-m", f"benchmarks.{module}", *arguments],
        cwd=Path(__file__).parent.parent,
        env={"KERAS_OPT_KERNELS": "fused", **os.environ, "KERAS_BACKEND": backend},
        capture_output=True,
        text=True,
    )
    if child.returncode:
        note(f"{backend}: {job.command} failed with status {child.returncode}\n{child.stderr}")
        return None
    note(f"{backend}: {job.command} took {time.perf_counter() - start:.0f} s")
    return json.loads(child.stdout.splitlines()[-1])


def measurements(figure: Figure, output: Output, unit: str) -> str:
    if figure.peer is None:
        return ""
    divisor = 1e6 if unit == "MB" else 1
    ours, peer = (output[name] / divisor for name in (figure.ours, figure.peer))
    return f"{ours:.2f} / {peer:.2f} {unit}".strip()


def table_rows(job: Job, backend: str, output: Output) -> Iterator[Sequence[str]]:
    caveat = " (busy machine)" if output.get("other_load", 0) > IDLE_LOAD else ""
    for figure in job.figures:
        names = (job.title, backend, figure.label)
        has_bar = backend in figure.bars
        bar = f"{figure.relation} {figure.bars[backend]:g}" if has_bar else ""
        value = figure.value(output)
        if value is not None:
            met = ("yes" if figure.meets_bar(value, backend) else "**no**") if has_bar else ""
            measured = measurements(figure, output, job.unit) + caveat
            yield (*names, measured, f"{value:.3f}", bar, met)
        elif has_bar:
            yield (*names, "the peer is not installed", "", bar, "unknown")


def markdown(rows: Sequence[Sequence[str]]) -> str:
    return "\n".join(f"| {' | '.join(row)} |" for row in (HEADER, ["---"] * len(HEADER), *rows))


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("--part", nargs="+", choices=PARTS, default=list(PARTS))
    parser.add_argument("--backend", nargs="+", choices=BACKENDS, default=BACKENDS)
    arguments = parser.parse_args()

    warn_if_busy()
    rows: list[Sequence[str]] = []
    failed = False
    for job in (job for part in arguments.part for job in PARTS[part]):
        for backend in arguments.backend:
            output = run_job(job, backend)
            if output is None:
                failed = True
                rows.append((job.title, backend, "", "failed to run", "", "", "**no**"))
            else:
                rows.extend(table_rows(job, backend, output))
    print(markdown(rows))
    sys.exit(int(failed))


if __name__ == "__main__":
    main()
