"""Turn measurements into `table.md` and `chart.png`.

    python -m benchmarks.report build/bench/measurements.json

Where several files hold the same job and backend, the last one counts.
"""

import argparse
import json
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path

import matplotlib.figure

from benchmarks.figures import BACKENDS, PARTS, Figure, Job
from benchmarks.timing import IDLE_LOAD

Output = Mapping[str, float]
Results = dict[str, dict[str, Output | None]]  # by job and backend; None if it failed to run

FOLDER = Path("build/bench")
NAMES = {"torch": "torch", "jax": "JAX", "tensorflow": "TensorFlow"}
STYLES = {"torch": ("o", "#d55e00"), "jax": ("s", "#0072b2"), "tensorflow": ("D", "#009e73")}
CHARTED = ("adam", "stack", "reference", "embedding", "pretrained", "import")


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
            return "no peer" if backend in self.outputs and backend in self.figure.bars else ""
        is_fine = value < 0.1 or any(1 < bar < 1.05 for bar in self.figure.bars.values())
        text = f"{value:.3f}" if is_fine else f"{value:.2f}"
        is_busy = self.outputs[backend].get("other_load", 0) > IDLE_LOAD
        return (f"**{text}**" if self.misses(backend, value) else text) + " (busy)" * is_busy

    def target(self) -> str:
        bars = [f"{self.figure.bars[b]:g}" if b in self.figure.bars else "-" for b in BACKENDS]
        return " / ".join(bars) if len(set(bars)) > 1 else bars[0].strip("-")


def key(job: Job) -> str:
    return f"{job.command} ({job.path})"


def rows_of(results: Results, parts: Sequence[str]) -> Iterator[Row]:
    for job in (job for part in parts for job in PARTS[part] if key(job) in results):
        yield from (Row(job.title, figure, results[key(job)]) for figure in job.figures)


def table(results: Results) -> str:
    lines = [["work", "figure", *NAMES.values(), "target"], ["---"] * (len(BACKENDS) + 3)]
    previous = None
    for row in rows_of(results, list(PARTS)):
        work, previous = "" if row.work == previous else row.work, row.work
        lines.append([work, row.figure.label, *map(row.cell, BACKENDS), row.target()])
    return "".join(f"| {' | '.join(line)} |\n" for line in lines)


def chart(rows: Sequence[Row]) -> matplotlib.figure.Figure:
    picture = matplotlib.figure.Figure((9, 1.4 + 0.27 * len(rows)), layout="constrained")
    axes = picture.subplots()
    for shift, (backend, (marker, color)) in zip((-0.2, 0, 0.2), STYLES.items(), strict=True):
        style = {"marker": marker, "color": color, "markersize": 5, "linestyle": ""}
        axes.plot([], [], label=NAMES[backend], **style)
        for y, row in enumerate(rows):
            if (value := row.value(backend)) is not None:
                fill = "white" if row.misses(backend, value) else color
                axes.plot(value, y + shift, markerfacecolor=fill, **style)
    axes.axvline(1, color="black", linewidth=0.8)
    axes.set_xscale("log")
    axes.xaxis.set_major_formatter("{x:g}")
    axes.set_xlabel("ratio of times; lower is better, and a hollow mark misses its target")
    labels = [f"{row.work}: {row.figure.label}".replace("`", "") for row in rows]
    axes.set_yticks(range(len(rows)), labels, fontsize=8)
    axes.set_ylim(len(rows) - 0.5, -0.5)
    axes.grid(alpha=0.25)
    picture.legend(loc="outside upper right", ncols=len(BACKENDS), frameon=False)
    return picture


def write(results: Results, folder: Path) -> None:
    folder.mkdir(parents=True, exist_ok=True)
    (folder / "measurements.json").write_text(json.dumps(results, indent=1) + "\n")
    (folder / "table.md").write_text(table(results))
    if rows := list(rows_of(results, CHARTED)):
        chart(rows).savefig(folder / "chart.png", dpi=100)
    print(f"{table(results)}\nWritten to {folder}. A bold figure misses its target.")


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("files", nargs="+", type=Path)
    results: Results = {}
    for file in parser.parse_args().files:
        for job, outputs in json.loads(file.read_text()).items():
            results.setdefault(job, {}).update(outputs)
    write(results, FOLDER)


if __name__ == "__main__":
    main()
