"""Batches for an `EmbeddingTables` layer, from columns in memory."""

import math
from collections.abc import Iterable, Mapping
from typing import Any

import keras
import numpy as np

from keras_opt import _checks
from keras_opt._tables import columns
from keras_opt._tables.embedding_tables import EmbeddingTables
from keras_opt._tables.specs import Bags

_CAPACITY_STEP = 64  # capacities are multiples of this, so that they divide evenly among devices
# A shuffled batch has room for the mean number of ids plus this many standard deviations.
_DEVIATIONS = 6
_SHUFFLES = 4  # attempts per epoch to draw an order in which every batch fits


class TableDataset(keras.utils.PyDataset):
    """Makes batches for `fit`, `evaluate` and `predict` from a data frame, or from columns.

    A batch is a dict from column names to arrays, paired with the targets if `y` is given. If a
    feature has a combiner and its column holds lists, it becomes `Bags` of a fixed `capacity`, so
    that the step compiles once and no id is cut off. The lists of a feature without a combiner are
    padded with -1. A missing value becomes -1, or an empty bag.

    A hashed value maps to row `xxhash.xxh3_64_intdigest(bytes) % rows`. A string is hashed as its
    UTF-8 bytes, and an integer as 8 little-endian bytes, in two's complement if it is negative.
    The result is the same on every backend and machine.

    >>> tables = ko.layers.EmbeddingTables(
    ...     {"tag": ko.Table(1000, 4)}, {"tags": ko.Feature("tag", combiner="mean")}
    ... )
    >>> x = {"tags": [["red", "new"], [], ["red"]], "price": [9.5, 3.0, 4.5]}
    >>> batch = ko.TableDataset(tables, x, hashed=["tags"])[0]
    >>> batch["tags"].lengths.tolist(), batch["tags"].values[:4].tolist()
    ([2, 0, 1], [101, 784, 101, -1])

    Args:
        tables: The `EmbeddingTables` layer that the batches are for.
        x: A pandas or Arrow table, or a dict of columns: arrays, lists, lists of lists, pandas or
            Arrow columns, or `Bags`. A column that is not a feature of `tables` is passed through,
            and must be numeric.
        y: The targets: a column, or a dict or tuple of columns.
        batch_size: The number of examples in a batch. The last batch may have fewer.
        shuffle: Whether to shuffle the examples in each epoch. `keras.utils.set_random_seed` makes
            the order reproducible.
        hashed: The names of the features whose values are strings or 64-bit ids, which are hashed
            to row indices.
        sample_weight: A weight for each example's loss, in the same form as `y`.
        **kwargs: `workers`, and the other arguments of `keras.utils.PyDataset`.
    """

    def __init__(
        self,
        tables: EmbeddingTables,
        x: object,
        y: object = None,
        batch_size: int = 32,
        shuffle: bool = False,
        hashed: Iterable[str] = (),
        sample_weight: object = None,
        **kwargs: object,
    ) -> None:
        super().__init__(**kwargs)
        if not isinstance(tables, EmbeddingTables):
            raise ValueError(
                f"`tables` must be an EmbeddingTables layer. Received: a {type(tables).__name__}."
            )
        self.batch_size = _checks.integer("batch_size", batch_size)
        self.shuffle = _checks.flag("shuffle", shuffle)
        hashed = [hashed] if isinstance(hashed, str) else list(hashed)
        for name in hashed:
            _checks.known("feature", name, tables.features)
        given = columns.by_name(x)
        if missing := [name for name in tables.features if name not in given]:
            raise ValueError(
                f"`x` lacks the feature {_checks.listed(missing)}. It has {_checks.listed(given)}."
            )
        self._x: dict[str, Any] = {
            name: columns.ids(name, column, tables, name in hashed)
            if name in tables.features
            else columns.numbers(name, column)
            for name, column in given.items()
        }
        if y is None and sample_weight is not None:
            raise ValueError("`sample_weight` weighs the loss, so it needs the targets `y` too.")
        pairs = (("y", y), ("sample_weight", sample_weight))
        self._y = {name: columns.targets(name, each) for name, each in pairs if each is not None}
        self._count = _common_length(self._x, self._y)
        jagged = {name: x.lengths for name, x in self._x.items() if isinstance(x, Bags)}
        self._starts = {name: np.cumsum(lengths) - lengths for name, lengths in jagged.items()}

        self._random = np.random.default_rng(np.random.randint(2**31) if shuffle else 0)
        self._order = self._random.permutation(self._count) if shuffle else np.arange(self._count)
        self.capacity: dict[str, int] = {name: self._room(x) for name, x in jagged.items()}

    def _most_ids(self, lengths: np.ndarray, order: np.ndarray) -> int:
        """The largest number of ids in any batch, with the examples in this order."""
        return int(np.add.reduceat(lengths[order], np.arange(0, len(order), self.batch_size)).max())

    def _room(self, lengths: np.ndarray) -> int:
        needed, size = self._most_ids(lengths, self._order), self.batch_size
        if self.shuffle:
            likely = size * lengths.mean() + _DEVIATIONS * math.sqrt(size) * lengths.std()
            worst = np.sort(lengths)[-size:].sum()
            needed = max(needed, min(worst, likely + lengths.max()))
        return max(math.ceil(needed / _CAPACITY_STEP), 1) * _CAPACITY_STEP

    def on_epoch_end(self) -> None:
        """Reshuffles the examples, and draws again if a batch would exceed its capacity.

        If every attempt fails, the old order stays. Keras still shuffles the order of the batches.
        """
        for _ in range(_SHUFFLES if self.shuffle else 0):
            order = self._random.permutation(self._count)
            rooms = self.capacity.items()
            if all(self._most_ids(self._x[name].lengths, order) <= room for name, room in rooms):
                self._order = order
                return

    def __len__(self) -> int:
        return math.ceil(self._count / self.batch_size)

    def __getitem__(self, index: int) -> object:
        first = range(0, self._count, self.batch_size)[index]
        chosen = self._order[first : first + self.batch_size]
        x = {
            name: self._bags(name, chosen) if isinstance(column, Bags) else column.take(chosen, 0)
            for name, column in self._x.items()
        }
        rest = [keras.tree.map_structure(lambda y: y[chosen], each) for each in self._y.values()]
        return (x, *rest) if rest else x

    def _bags(self, name: str, chosen: np.ndarray) -> Bags:
        column, lengths = self._x[name], self._x[name].lengths[chosen]
        shifts = self._starts[name][chosen] - (np.cumsum(lengths) - lengths)
        indices = np.repeat(shifts, lengths) + np.arange(lengths.sum())

        def filled(values: np.ndarray, padding: int) -> np.ndarray:
            batch = np.full(self.capacity[name], padding, values.dtype)
            batch[: len(indices)] = values[indices]
            return batch

        weights = None if column.weights is None else filled(column.weights, 0)
        return Bags(filled(column.values, -1), lengths, weights)

    def inputs(self) -> dict[str, keras.KerasTensor | Bags]:
        """Returns a `keras.Input` for each entry of a batch, for building a functional model."""

        def input_for(name: str, column: np.ndarray) -> keras.KerasTensor:
            return keras.Input(column.shape[1:], dtype=column.dtype.name, name=name)

        def inputs_for(name: str, bags: Bags) -> Bags:
            parts = zip(("values", "lengths", "weights"), bags, strict=False)
            return Bags(*(input_for(f"{name}_{part}", column) for part, column in parts))

        return {
            name: inputs_for(name, column) if isinstance(column, Bags) else input_for(name, column)
            for name, column in self._x.items()
        }


def _common_length(x: Mapping[str, Any], y: Mapping[str, object]) -> int:
    counts = {f"'{name}'": len(c.lengths if isinstance(c, Bags) else c) for name, c in x.items()}
    (first, count), *others = counts.items()
    others += [(f"`{name}`", len(each)) for name in y for each in keras.tree.flatten(y[name])]
    for name, own in others:
        if own != count:
            raise ValueError(
                f"All columns must be equally long. Received: {count} examples in {first}, and "
                f"{own} in {name}."
            )
    if not count:
        raise ValueError("`x` has no examples.")
    return count
