"""Writes a file for each dense rule of the table that has none. It overwrites none.

    KERAS_BACKEND=torch KERAS_OPT_KERNELS=fused python -m tests.saved.rules.write

`<name>.keras` is the model of `tests/models.py` after `BEFORE`. Every later release must go on
from it.
"""

from pathlib import Path

from tests import models
from tests.rules.table import DENSE, RULES

FOLDER = Path(__file__).parent
BEFORE, AFTER = models.gradients(4), models.gradients(4, start=5)

if __name__ == "__main__":
    for name in DENSE:
        if not (FOLDER / f"{name}.keras").exists():
            model = models.make_model(RULES[name].make())
            models.train(model.optimizer, model.weights, BEFORE)
            model.save(FOLDER / f"{name}.keras")
