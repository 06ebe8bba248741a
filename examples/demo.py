"""Train a classifier and a recommender on real data, with stock Keras and with keras_opt."""

import argparse
import json
import os
import subprocess
import sys
from pathlib import Path

import numpy as np
from matplotlib.figure import Figure
from rich import box
from rich.console import Console
from rich.table import Column, Table

BACKENDS = ("tensorflow", "torch", "jax")
PICTURE, SMOOTHING = Path("build/demo.png"), 20
LEGEND = """\
diamonds     presets.from_scratch against optimizer="adam", for as many steps
recommender  SparseEmbedding and SparseDense(RowwiseAdagrad, FusedAdam) against
             Embedding, Adagrad and Adam, on MovieLens, with 500,000 rows
step         the median of a whole training step: forward, backward and update
peak         the most memory that the process has held, with the framework's own"""


def compare_on(backend: str) -> list[dict]:
    child = subprocess.run(
        [sys.executable, Path(__file__).with_name("compare.py")],
        env={"TF_CPP_MIN_LOG_LEVEL": "3", **os.environ, "KERAS_BACKEND": backend},
        stdout=subprocess.PIPE,
        text=True,
    )
    if child.returncode:
        sys.exit(f"The demo failed on {backend} with exit status {child.returncode}.")
    return json.loads(child.stdout.splitlines()[-1])


def tabulate(results: list[dict]) -> Table:
    step, peak = (Column(name, justify="right") for name in ("step", "peak"))
    table = Table(
        "example", "backend", "optimizer", "held out", step, peak, "path", box=box.SIMPLE_HEAD
    )
    for result in sorted(results, key=lambda result: result["example"]):
        table.add_row(
            result["example"],
            result["backend"],
            result["optimizer"],
            result["held_out"],
            f"{result['step_ms']:.1f} ms",
            f"{result['peak_mb']:,.0f} MB",
            result["path"],
            style=None if result["path"] == "stock" else "bold",
        )
    return table


def draw(results: list[dict], path: Path) -> None:
    picture = Figure((7, 4), layout="constrained")
    axes = picture.subplots()
    for result in (each for each in results if each["example"] == "diamonds"):
        means = np.convolve(result["losses"], np.full(SMOOTHING, 1 / SMOOTHING), "valid")
        steps = np.arange(len(means)) + SMOOTHING
        axes.plot(steps, means, label=f"{result['optimizer']} on {result['backend']}")
    axes.set(xlabel="step", ylabel=f"training loss, mean of {SMOOTHING} steps", title="diamonds")
    axes.legend()
    path.parent.mkdir(exist_ok=True)
    picture.savefig(path, dpi=100)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--backend", nargs="+", choices=BACKENDS, default=BACKENDS)
    backends = parser.parse_args().backend

    print(LEGEND, end="\n\n", flush=True)
    results = [result for backend in backends for result in compare_on(backend)]
    Console(width=100).print(tabulate(results))
    draw(results, PICTURE)
    print(f"The loss curves are in {PICTURE}")


if __name__ == "__main__":
    main()
