"""A sample of the inputs of `fit`, for the statistics of batch normalization."""

import itertools
from collections.abc import Generator, Iterator
from typing import Any

import keras
import numpy as np

from keras_opt import _keras

ROWS = 1024
_MOST_BATCHES = 128


class Sample:
    """Iterates over batches that are tuples, as `fit` takes them. It can be read many times."""

    def __init__(self, model: keras.Model, arguments: dict[str, Any]) -> None:
        """`arguments` are those of `fit`."""
        self._model, self._arguments = model, arguments
        self._x: Any = arguments.get("x")
        self._kept: list[Any] = []

    def set_aside(self) -> None:
        """A generator can be read only once, so its first batches are kept and handed on."""
        layers = _keras.sublayers(self._model)
        is_needed = any(isinstance(x, keras.layers.BatchNormalization) for x in layers)
        if is_needed and isinstance(generator := self._x, Generator):
            self._kept = list(_first_batches(generator))
            self._arguments["x"] = (batch for batch in itertools.chain(self._kept, generator))

    def __iter__(self) -> Iterator[Any]:
        if isinstance(x := self._x, Generator):
            return iter(self._kept)
        if isinstance(x, keras.utils.PyDataset):
            indices = _shuffled(x.num_batches) if x.num_batches else itertools.count()
            return _first_batches(x[int(i)] for i in indices)
        leaves = keras.tree.flatten(x)
        if not all(hasattr(leaf, "shape") for leaf in leaves):
            return _first_batches(iter(x))
        count = int(leaves[0].shape[0] * (1 - self._arguments.get("validation_split", 0)))
        rows, size = _shuffled(count), self._arguments.get("batch_size") or 32
        batches = np.array_split(rows, -(-len(rows) // size))
        return _first_batches((_rows_of(x, np.sort(batch)),) for batch in batches)


def _shuffled(count: int) -> np.ndarray:
    """With a generator of its own, so that training draws the numbers that it would without."""
    return np.random.default_rng(0).choice(count, min(count, ROWS), replace=False)


def _rows_of(x: Any, rows: np.ndarray) -> Any:
    def take(leaf: Any) -> Any:
        is_tensor = keras.ops.is_tensor(leaf)
        return keras.ops.take(leaf, rows, 0) if is_tensor else getattr(leaf, "iloc", leaf)[rows]

    return keras.tree.map_structure(take, x)


def _first_batches(batches: Iterator[Any]) -> Iterator[Any]:
    rows = 0
    for batch in itertools.islice(batches, _MOST_BATCHES):
        yield batch
        if (rows := rows + np.shape(keras.tree.flatten(batch)[0])[0]) >= ROWS:
            return
