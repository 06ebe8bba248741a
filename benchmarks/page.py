"""Writes the tables of docs/performance.md and its chart, from the last whole run.

    python -m benchmarks.page

`benchmarks.run` does so itself. On the page, a comment names the parts that each table shows.
"""

import json
import os
import platform
import re
import subprocess
from importlib import metadata
from pathlib import Path

import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure

from benchmarks import report
from benchmarks.figures import BACKENDS, HELD_OUT, PARTS, TUNED_ON

PAGE = Path(__file__).parent.parent / "docs" / "performance.md"
COLORS = {"torch": "#d55e00", "jax": "#0072b2", "tensorflow": "#009e73"}
PACKAGES = {"Keras": "keras", "torch": "torch", "JAX": "jax", "TensorFlow": "tensorflow-cpu"}
PACKAGES |= {"FBGEMM": "fbgemm-gpu-cpu", "optax": "optax"}
# By the chart's label, the work in the tables.
STEPS = {
    "AdamW\n25M values": "AdamW, large",
    "AdamW, clipping, loss\nscaling and an average": "stack, large",
    "a `fit` step on a\ntable of 1M rows": "embedding, uniform ids",
}
PEAKS = {
    "stock AdamW": "stock `AdamW`",
    "our AdamW": "`FusedAdam` or the twin",
    "with int8 state": 'and `state_dtype="int8"`',
}


def machine() -> str:
    found = re.search(r"model name\s*: (.*)", Path("/proc/cpuinfo").read_text())
    versions = ", ".join(f"{name} {metadata.version(x)}" for name, x in PACKAGES.items())
    compiler = subprocess.check_output(["g++", "-dumpversion"], text=True).strip()
    processor = found[1] if found else platform.machine()
    where = f"{os.cpu_count()} cores ({processor})"
    return f"All figures are from one run on {where}, with {versions} and g++ {compiler}.\n"


def draw_bars(axes: Axes, labels: list[str], series: dict[str, tuple[str, list[float]]]) -> None:
    height = 0.8 / len(series)
    for i, (name, (color, values)) in enumerate(series.items()):
        places = np.arange(len(labels)) + (i + 0.5) * height - 0.4
        bars = axes.barh(places, values, height, color=color, label=name)
        axes.bar_label(bars, fmt=lambda x: f"{x:.{2 + (x > 1)}g}", padding=2, fontsize=9)
    axes.set_yticks(range(len(labels)), [label.replace("`", "") for label in labels])
    axes.invert_yaxis()
    axes.margins(x=0.18)
    axes.spines[["top", "right"]].set_visible(False)
    if len(series) > 1:
        axes.legend(loc="upper center", bbox_to_anchor=(0.4, -0.2), ncols=3, frameon=False)


def chart(results: report.Results) -> Figure:
    rows = {(row.work, row.figure.label): row for row in report.rows_of(results, list(PARTS))}
    picture = Figure((12, 3.7), layout="constrained")
    step, memory, training = picture.subplots(1, 3)

    def by_backend(axes: Axes, works: dict[str, str], label: str) -> None:
        series = {
            report.NAMES[x]: (COLORS[x], [rows[work, label].value(x) for work in works.values()])
            for x in BACKENDS
        }
        draw_bars(axes, list(works), series)

    by_backend(step, STEPS, "ours / stock Keras")
    step.set(title="Step time", xlabel="share of stock Keras's")
    by_backend(memory, PEAKS, "peak, bytes a parameter")
    memory.set(title="Peak memory of a training step", xlabel="bytes per parameter")

    race, workloads = results["race (fused)"]["jax"], [*TUNED_ON, *HELD_OUT]
    columns = {"steps": ("#555555", "steps"), "wall time on JAX": ("#aaaaaa", "time")}
    shares = {
        name: (color, [race[f"{x} tuned {share}"] for x in workloads])
        for name, (color, share) in columns.items()
    }
    draw_bars(training, workloads, shares)
    training.set(title="The preset, on six small models", xlabel="share of a tuned AdamW's")
    return picture


def write(results: report.Results) -> None:
    def filled(found: re.Match[str]) -> str:
        content = machine() if found[2] == "machine" else report.table(results, found[2].split())
        return f"{found[1]}\n\n{content}\n<!-- end -->"

    marks = re.compile(r"(<!-- bench: ([\w ]+) -->).*?<!-- end -->", re.DOTALL)
    PAGE.write_text(marks.sub(filled, PAGE.read_text()))
    chart(results).savefig(PAGE.with_suffix(".png"), dpi=100)


if __name__ == "__main__":
    write(json.loads(report.MEASUREMENTS.read_text()))
