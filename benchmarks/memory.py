"""Measure the memory that training adds, and print bytes as JSON. Needs Linux.

    KERAS_BACKEND=torch python -m benchmarks.memory {dense,table,files}

dense  the peak that a step of FusedAdam, and of the whole stack, adds for one 100 MB parameter
table  the peak that the first `fit` adds once a table of 10M x 64 is made, compilation and
       optimizer state included; and the state that RowwiseAdagrad keeps for each row
files  the peak, the table included, while one of 256 MiB is built, saved and loaded with its state
"""

import gc
import math
import re
import tempfile
from collections.abc import Callable, Iterable
from pathlib import Path

import keras
import numpy as np

import keras_opt as ko
from benchmarks import command
from benchmarks.embedding_models import Workload, our_model
from benchmarks.keras_steps import WORKS, keras_step, our_optimizer

# malloc hands a block this large back to the system when it is freed. A smaller temporary could
# be served from memory that the process already holds, and would not show.
PARAMETER_SHAPE = (5000, 5000)


def resident_bytes(field: str) -> int:
    status = Path("/proc/self/status").read_text()
    return 1024 * int(re.findall(rf"{field}:\s*(\d+) kB", status)[0])


def peak_added_by(action: Callable[[], object]) -> int:
    gc.collect()
    Path("/proc/self/clear_refs").write_text("5")  # Resets this process's high-water mark.
    before = resident_bytes("VmRSS")
    action()
    return max(0, resident_bytes("VmHWM") - before)


def bytes_held(variables: Iterable[keras.Variable]) -> int:
    return sum(math.prod(v.shape) * np.dtype(v.dtype).itemsize for v in variables)


def dense_step_peak(work: str) -> int:
    step = keras_step(our_optimizer(work), [PARAMETER_SHAPE])
    for _ in range(2):  # Compiles, and makes the pages of the state resident.
        step()
    return peak_added_by(step)


def measure_dense() -> dict[str, float]:
    peaks = {work: dense_step_peak(work) for work in WORKS}
    return {"parameter": 4 * math.prod(PARAMETER_SHAPE), **peaks}


def adagrad_state(rows: int) -> int:
    optimizer = ko.RowwiseAdagrad()
    optimizer.build([keras.Variable("zeros", shape=(rows, 64))])
    return bytes_held(optimizer.variables)


def measure_table() -> dict[str, float]:
    workload = Workload(10_000_000)
    ids, targets = workload.data()
    model = our_model(workload)
    table = model.layers[1].embeddings
    keras.ops.convert_to_numpy(table[-1, -1])  # JAX fills the table in the background.
    peak = peak_added_by(lambda: model.fit(ids, targets, workload.bags, verbose=0))
    return {
        "table": bytes_held([table]),
        "fit": peak,
        # The difference leaves out the few scalars that do not grow with the table.
        "state_per_row": (adagrad_state(2000) - adagrad_state(1000)) / 1000,
    }


def measure_files() -> dict[str, float]:
    def built(rows: int) -> keras.Model:
        model = our_model(Workload(rows), "uniform")
        model.optimizer.build(model.trainable_variables)
        return model

    with tempfile.TemporaryDirectory() as folder:
        path, models = Path(folder) / "model.weights.h5", [built(40_000)]
        models[0].save_weights(path)  # so that no peak includes what the framework loads once
        models.pop().load_weights(path)
        peaks = {"build": peak_added_by(lambda: models.append(built(2**20)))}
        size = bytes_held(models[0].weights)
        peaks["save"] = size + peak_added_by(lambda: models[0].save_weights(path))
        peaks["load"] = size + peak_added_by(lambda: models[0].load_weights(path))
        peaks["archive"] = size + peak_added_by(
            lambda: models[0].save(Path(folder) / "model.keras")
        )
    return {"table": size, **peaks}


if __name__ == "__main__":
    command.run(__doc__, dense=measure_dense, table=measure_table, files=measure_files)
