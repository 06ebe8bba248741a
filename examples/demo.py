"""Train a classifier and a recommender on real data, with stock Keras and with keras_opt."""

import argparse
import json
import os
import subprocess
import sys
from pathlib import Path

from rich import box
from rich.console import Console
from rich.table import Column, Table

BACKENDS = ("tensorflow", "torch", "jax")
LEGEND = """\
digits       FusedAdam against AdamW, on scikit-learn's handwritten digits
recommender  SparseEmbedding and SparseDense(RowwiseAdagrad, FusedAdam) against
             Embedding, Adagrad and Adam, on MovieLens ratings
step         the median of a whole training step: forward, backward and update"""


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
    step = Column("step", justify="right")
    table = Table("example", "backend", "optimizer", "held out", step, "path", box=box.SIMPLE_HEAD)
    for result in sorted(results, key=lambda result: result["example"]):
        table.add_row(
            result["example"],
            result["backend"],
            result["optimizer"],
            result["held_out"],
            f"{result['step_ms']:.1f} ms",
            result["path"],
            style="bold" if result["optimizer"] == "keras_opt" else None,
        )
    return table


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--backend", nargs="+", choices=BACKENDS, default=BACKENDS)
    backends = parser.parse_args().backend

    print(LEGEND, end="\n\n", flush=True)
    results = [result for backend in backends for result in compare_on(backend)]
    Console().print(tabulate(results))


if __name__ == "__main__":
    main()
