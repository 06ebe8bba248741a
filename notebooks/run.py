"""Execute notebooks, each in a new kernel, and fail if a cell raises or gives a warning."""

import argparse
import itertools
import os
import re
import sys
import tempfile
from pathlib import Path

import nbformat
from jupyter_client import AsyncKernelManager
from nbclient import NotebookClient
from nbclient.exceptions import CellExecutionError, DeadKernelError

BACKENDS = ("tensorflow", "jax", "torch")
TIMEOUT_SECONDS = 1800
PYTHON_WARNING = re.compile(r":\d+: \w*Warning: ")
CELL_FOLDER = re.compile(r"/[\w/]*/ipykernel_\d+/")  # in messages that quote a cell's line


def execute(path: Path, backend: str, short: bool) -> nbformat.NotebookNode:
    environment = {**os.environ, "KERAS_BACKEND": backend, "NOTEBOOKS_SHORT": str(int(short))}
    if backend != "tensorflow":
        # Keras imports TensorFlow on any backend, and no log level stops its notice about oneDNN.
        environment["TF_ENABLE_ONEDNN_OPTS"] = "0"
    with tempfile.TemporaryDirectory() as folder:
        client = NotebookClient(
            nbformat.read(path, as_version=4),
            km=AsyncKernelManager(transport="ipc", ip=f"{folder}/kernel"),
            timeout=TIMEOUT_SECONDS,
            startup_timeout=TIMEOUT_SECONDS,
            record_timing=False,
            coalesce_streams=True,
        )
        return client.execute(cwd=folder, env=environment, cleanup_kc=True)


def standard_error(notebook: nbformat.NotebookNode) -> str:
    outputs = (output for cell in notebook.cells for output in cell.get("outputs", ()))
    return "".join(output.text for output in outputs if output.get("name") == "stderr")


def check(path: Path, backend: str, short: bool, save: bool) -> str | None:
    """Run one notebook, and return what went wrong, if anything did."""
    try:
        notebook = execute(path, backend, short)
    except (CellExecutionError, DeadKernelError) as error:
        return str(error)
    # The backends' native logs vary by machine, so they matter only where they would be saved.
    noise = standard_error(notebook)
    if PYTHON_WARNING.search(noise) or (save and noise):
        return f"The notebook wrote to standard error:\n{noise}"
    if save:
        path.write_text(CELL_FOLDER.sub("", nbformat.writes(notebook)) + "\n", "utf-8")
    return None


def children_cpu_seconds() -> float:
    times = os.times()
    return times.children_user + times.children_system


def parse_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("notebooks", nargs="+", type=Path)
    parser.add_argument("--backends", nargs="+", choices=BACKENDS, default=BACKENDS)
    parser.add_argument(
        "--spread", action="store_true", help="give each notebook one backend, taken in turn"
    )
    length = parser.add_mutually_exclusive_group()
    length.add_argument("--short", action="store_true", help="train for a few steps only")
    length.add_argument("--save", choices=BACKENDS, help="keep this backend's outputs in the files")
    arguments = parser.parse_args()
    if arguments.save and (arguments.spread or arguments.save not in arguments.backends):
        parser.error(f"--save {arguments.save} needs every notebook to run on that backend")
    return arguments


def main() -> None:
    arguments = parse_arguments()
    if arguments.spread:
        runs = list(zip(arguments.notebooks, itertools.cycle(arguments.backends)))
    else:
        runs = list(itertools.product(arguments.notebooks, arguments.backends))

    failures = 0
    for path, backend in runs:
        start = children_cpu_seconds()
        problem = check(path, backend, arguments.short, save=backend == arguments.save)
        verdict = f"FAILED\n{problem}" if problem else "ok"
        seconds = children_cpu_seconds() - start
        print(f"{path.name:<32} {backend:<11}{seconds:4.0f} s of CPU  {verdict}", flush=True)
        failures += bool(problem)
    if failures:
        sys.exit(f"{failures} of {len(runs)} runs failed.")


if __name__ == "__main__":
    main()
