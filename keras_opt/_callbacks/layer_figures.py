"""Each layer's gradient norm, and how far an update moves its weights."""

import collections
import math
from collections.abc import Iterable, Mapping, Sequence

import keras
import numpy as np

from keras_opt._backend import sparse, tensors
from keras_opt._step import tables
from keras_opt._types import Variable

# Of a larger variable only about so many values are compared, so that no copy of the model is kept.
MOST_VALUES = 2**16

Excerpts = list[np.ndarray]


def excerpts(variables: Sequence[Variable]) -> Excerpts:
    return [np.array(keras.ops.convert_to_numpy(_excerpt(v)), "float64") for v in variables]


def _excerpt(variable: Variable) -> object:
    """Evenly spaced slices along the longest axis."""
    shape = tuple(variable.shape)
    if (stride := math.prod(shape) // MOST_VALUES) < 2:
        return tensors.read(variable)
    if tables.is_table(variable):  # reading it whole would copy it on TensorFlow
        return sparse.read_rows(variable, keras.ops.arange(0, shape[0], stride))
    return tensors.read(variable)[
        (*[slice(None)] * shape.index(max(shape)), slice(None, None, stride))
    ]


def _by_layer(squares: Iterable[tuple[Variable, float]]) -> dict[str, float]:
    """The roots of the sums over each layer. A variable of no layer stands for itself."""
    sums: dict[str, float] = collections.defaultdict(float)
    for variable, square in squares:
        sums[variable.path.rpartition("/")[0] or variable.path] += square
    return {layer: math.sqrt(total) for layer, total in sums.items()}


def gradient_norms(variables: Sequence[Variable], norms: Mapping[int, float]) -> dict[str, float]:
    return _by_layer((v, norms[id(v)] ** 2) for v in variables if id(v) in norms)


def relative_changes(variables: Sequence[Variable], before: Excerpts) -> dict[str, float]:
    """`norm(w - before) / norm(before)`, for each layer whose weights were not all zero."""
    sizes, changes = [], []
    for variable, old in zip(variables, before, strict=True):
        (new,), share = excerpts([variable]), max(old.size, 1) / max(math.prod(variable.shape), 1)
        sizes.append((variable, float(np.sum(old**2)) / share))
        changes.append((variable, float(np.sum((new - old) ** 2)) / share))
    size = _by_layer(sizes)
    return {layer: x / size[layer] for layer, x in _by_layer(changes).items() if size[layer]}
