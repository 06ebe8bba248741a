"""Wrote a file for each twin, and the weights three calls later. It overwrites none.

KERAS_BACKEND=torch KERAS_OPT_KERNELS=fused python -m tests.saved.twins.write
"""

from pathlib import Path

import numpy as np

import keras_opt as ko
from tests.models import gradients, make_model
from tests.support import snapshot
from tests.twins.calls import EVERYTHING, UNUSUAL, step

FOLDER = Path(__file__).parent

if __name__ == "__main__":
    for name in (name for name in UNUSUAL if not (FOLDER / f"{name}.keras").exists()):
        model = make_model(getattr(ko.optimizers, name)(0.1, **UNUSUAL[name], **EVERYTHING))
        step(model.optimizer, model.weights, gradients(3))
        model.save(FOLDER / f"{name}.keras")
        step(model.optimizer, model.weights, gradients(3))
        np.savez(FOLDER / f"{name}.npz", *snapshot(model.weights))
