"""Wrote the files beside it, as earlier releases wrote `../v1` and `../v2`. It overwrites none.

    for backend in torch jax tensorflow; do
        KERAS_BACKEND=$backend KERAS_OPT_KERNELS=fused python -m tests.saved.v3.write
    done

`<run>.keras` is a run of `tests/runs.py` after seven calls. `<run>.json` has the backend that wrote
it, the configs, and the outcome of the same run, never stopped, five calls later.
"""

import json
from pathlib import Path

import keras

import keras_opt as ko
from tests import runs
from tests.support import BACKEND

FOLDER = Path(__file__).parent
WRITTEN_BY = {
    "torch": ("no_masters", "whole_table", "many_tables"),
    "jax": ("scheduled", "parked"),
    "tensorflow": ("everything", "around_stock"),
}


def write(name):
    model = runs.make_model(name)
    runs.train(model, runs.BEFORE)
    runs.save(name, model, lambda: model.save(FOLDER / f"{name}.keras"))
    if name == "everything":
        model.save_weights(FOLDER / f"{name}.weights.h5")
    ours = [layer for layer in model.layers if type(layer).__name__ in ko.layers.__all__]
    record = {
        "backend": BACKEND,
        "optimizer": keras.saving.serialize_keras_object(model.optimizer),
        "layers": [keras.saving.serialize_keras_object(layer) for layer in ours],
    }
    runs.train(model, runs.AFTER)
    record["outcome"] = [array.tolist() for array in runs.outcome(model)]
    (FOLDER / f"{name}.json").write_text(json.dumps(record) + "\n")


if __name__ == "__main__":
    for run in WRITTEN_BY[BACKEND]:
        if not (FOLDER / f"{run}.json").exists():
            write(run)
