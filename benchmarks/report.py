"""Turns measurements into Markdown tables."""

import json
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path

from benchmarks.figures import BACKENDS, PARTS, Figure, Job
from benchmarks.timing import IDLE_LOAD

Output = Mapping[str, float]
Results = dict[str, dict[str, Output | None]]  # by job and backend; None if it failed to run

MEASUREMENTS = Path("build/bench/measurements.json")
NAMES = {"torch": "torch", "jax": "JAX", "tensorflow": "TensorFlow"}


@dataclass(frozen=True)
class Row:
    work: str
    figure: Figure
    outputs: Mapping[str, Output | None]

    def value(self, backend: str) -> float | None:
        output = self.outputs.get(backend)
        return self.figure.value(output) if output else None

    def misses(self, backend: str, value: float) -> bool:
        return backend in self.figure.bars and not self.figure.meets_bar(value, backend)

    def cell(self, backend: str) -> str:
        if backend in self.outputs and self.outputs[backend] is None:
            return "**failed**"
        if (value := self.value(backend)) is None:
            return "no peer" if self.outputs.get(backend) and backend in self.figure.bars else ""
        is_fine = value < 0.1 or any(1 < bar < 1.05 for bar in self.figure.bars.values())
        text = f"{value:.3f}" if is_fine else f"{value:.2f}"
        is_busy = self.outputs[backend].get("other_load", 0) > IDLE_LOAD
        return (f"**{text}**" if self.misses(backend, value) else text) + " (busy)" * is_busy

    def target(self) -> str:
        bars = [f"{self.figure.bars[b]:g}" if b in self.figure.bars else "-" for b in self.outputs]
        return " / ".join(bars) if len(set(bars)) > 1 else bars[0].strip("-")


def key(job: Job) -> str:
    return f"{job.command} ({job.path})"


def rows_of(results: Results, parts: Sequence[str]) -> Iterator[Row]:
    for job in (job for part in parts for job in PARTS[part] if key(job) in results):
        yield from (
            Row(figure.work or job.title, figure, results[key(job)]) for figure in job.figures
        )


def table(results: Results, parts: Sequence[str]) -> str:
    rows = list(rows_of(results, parts))
    backends = [x for x in BACKENDS if any(x in row.outputs for row in rows)]
    lines = [["work", "figure", *map(NAMES.get, backends), "target"], ["---"] * (len(backends) + 3)]
    previous = None
    for row in rows:
        work, previous = "" if row.work == previous else row.work, row.work
        lines.append([work, row.figure.label, *map(row.cell, backends), row.target()])
    return "".join(f"| {' | '.join(line)} |\n" for line in lines)


def save(results: Results) -> None:
    MEASUREMENTS.parent.mkdir(parents=True, exist_ok=True)
    MEASUREMENTS.write_text(json.dumps(results, indent=1) + "\n")
