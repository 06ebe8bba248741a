"""The row-wise rules under test, and small tables and gradients for them.

Most tests share one table shape and one count of ids, because JAX compiles for each new shape.
"""

from dataclasses import dataclass

import keras
import numpy as np
import pytest

import keras_opt as ko
from tests.support import tensor
from tests.tables.numpy_rules import NumpyRule, Rows

ROWS, WIDTH = 10, 4
TABLE = np.random.default_rng(0).uniform(-1, 1, (ROWS, WIDTH)).astype("float32")


@dataclass(frozen=True)
class Recipe:
    """A class name and its arguments, from which both the optimizer and its NumPy twin are made."""

    name: str
    options: dict

    @property
    def splits_tables(self):
        return self.name == "EMAInPlaceRowwiseAdagrad"

    def but(self, **changes):
        return Recipe(self.name, self.options | changes)

    def optimizer(self):
        return getattr(ko, self.name)(**self.options)

    def for_variables(self):
        """The optimizer for bare variables, where no layer says that "table" has a slow half."""
        return (self.but(tables="table") if self.splits_tables else self).optimizer()

    def numpy(self, values):
        return NumpyRule(self.name, values, **self.options)


DECAYED = {"learning_rate": 0.1, "weight_decay": 0.1}
ENSEMBLE = Recipe("EnsembleRowwiseAdagrad", DECAYED | {"step_ema": 2, "step_swap": 3})
RECIPES = {
    "lazy_adam": Recipe("LazyAdam", {"learning_rate": 0.1}),
    "adagrad": Recipe("RowwiseAdagrad", DECAYED),
    "partial_adam": Recipe("PartialRowwiseAdam", DECAYED),
    "ensemble_counter": ENSEMBLE.but(step_mode="counter"),
    "ensemble_iteration": ENSEMBLE.but(step_mode="iteration"),
    "ensemble_table": ENSEMBLE.but(step_mode="table"),
    "ema_in_place": Recipe("EMAInPlaceRowwiseAdagrad", DECAYED | {"step_ema": 2}),
}
ADAGRAD = RECIPES["adagrad"]

every_recipe = pytest.mark.parametrize("recipe", RECIPES.values(), ids=RECIPES)


def integers(values, dtype="int32"):
    return keras.ops.convert_to_tensor(np.array(values, dtype), dtype)


def rows(indices, value=1.0):
    """The gradient that gives `value` to each element of these rows of the shared table."""
    return Rows(np.array(indices, "int32"), np.full((len(indices), WIDTH), value, "float32"))


def eighths(rng, shape):
    """Random numbers whose sums are exact, so that float32 and float64 agree on a sum of zero."""
    return np.asarray(rng.integers(-16, 17, shape) / 8, "float32")


def random_rows(rng, shape=(ROWS, WIDTH), count=4):
    indices = rng.integers(shape[0], size=count, dtype="int32")
    return Rows(indices, eighths(rng, (count, *shape[1:])))


def to_backend(gradient, dtype="float32"):
    if isinstance(gradient, Rows):
        return ko.SparseRows(integers(gradient.indices), tensor(gradient.values, dtype))
    return None if gradient is None else tensor(gradient, dtype)


def apply(optimizer, gradients, variables):
    """Hand NumPy gradients to an optimizer."""
    pairs = zip(gradients, variables, strict=True)
    optimizer.apply([to_backend(gradient, v.dtype) for gradient, v in pairs], variables)
