"""Draw the README's chart, docs/performance.png.

    python -m benchmarks.headline

The times are read from the tables of docs/performance.md, so update that page first. The sizes of
state are measured here.
"""

import re
from pathlib import Path

import keras
import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure

import keras_opt as ko
from benchmarks.figures import BACKENDS
from benchmarks.report import NAMES, STYLES

PAGE = Path(__file__).parent.parent / "docs" / "performance.md"
STEPS = {
    "AdamW\n25M values": "AdamW, large",
    "AdamW, clipping, loss\nscaling and an average": "stack, large",
    "a `fit` step on a\ntable of 1M rows": "embedding, uniform ids",
}
RULES = ("AdamW", "cautious AdamW", "schedule-free AdamW", "Muon", "SOAP")


def table_rows() -> list[list[str]]:
    """The cells of every table row. An empty first cell repeats the one above."""
    rows: list[list[str]] = []
    for line in re.findall(r"^\|(.*)\|$", PAGE.read_text().replace("*", ""), re.MULTILINE):
        first, *others = (cell.strip() for cell in line.split("|"))
        rows.append([first or rows[-1][0], *others])
    return rows


def bytes_per_parameter(optimizer: keras.Optimizer) -> float:
    matrix = keras.Variable(np.zeros((1024, 1024), "float32"))
    optimizer.build([matrix])
    return sum(ko.memory_report(optimizer).values()) / 1024**2


def draw_bars(axes: Axes, labels: list[str], series: dict[str, tuple[str, list[float]]]) -> None:
    height = 0.8 / len(series)
    for i, (name, (color, values)) in enumerate(series.items()):
        places = np.arange(len(labels)) + (i + 0.5) * height - 0.4
        bars = axes.barh(places, values, height, color=color, label=name)
        axes.bar_label(bars, fmt="%.3g", padding=2, fontsize=9)
    axes.set_yticks(range(len(labels)), [label.replace("`", "") for label in labels])
    axes.invert_yaxis()
    axes.margins(x=0.18)
    axes.spines[["top", "right"]].set_visible(False)
    if len(series) > 1:
        axes.legend(loc="upper center", bbox_to_anchor=(0.4, -0.2), ncols=3, frameon=False)


def main() -> None:
    rows = table_rows()
    picture = Figure((12, 3.7), layout="constrained")
    step, memory, training = picture.subplots(1, 3)

    against_stock = {row[0]: row[2:5] for row in rows if row[1] == "ours / stock Keras"}
    times = {
        NAMES[backend]: (STYLES[backend][1], [float(against_stock[x][i]) for x in STEPS.values()])
        for i, backend in enumerate(BACKENDS)
    }
    draw_bars(step, list(STEPS), times)
    step.set(title="Step time", xlabel="share of stock Keras's", xlim=(0, 1))

    optimizers = {
        "stock AdamW": keras.optimizers.AdamW(),
        "AdamW, bfloat16": ko.FusedAdam(state_dtype="bfloat16"),
        "AdamW, int8": ko.FusedAdam(state_dtype="int8"),
        "Muon, int8": ko.FusedMuon(state_dtype="int8"),
        "Adafactor": ko.FusedAdafactor(),
    }
    sizes = [round(bytes_per_parameter(each), 2) for each in optimizers.values()]
    draw_bars(memory, list(optimizers), {"state": ("#555555", sizes)})
    memory.set(title="Optimizer state", xlabel="bytes per parameter")

    steps_column, time_column = 3, 5
    races = [next(row for row in rows if row[0] == rule and len(row) == 10) for rule in RULES]
    columns = {"steps": ("#555555", steps_column), "wall time": ("#aaaaaa", time_column)}
    shares = {name: (color, [float(x[i]) for x in races]) for name, (color, i) in columns.items()}
    draw_bars(training, list(RULES), shares)
    training.set(title="To reach AdamW's loss", xlabel="share of AdamW's,\non a small transformer")

    picture.savefig(PAGE.with_suffix(".png"), dpi=100)


if __name__ == "__main__":
    main()
