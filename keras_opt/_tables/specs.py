"""`Table`, `Feature` and `Bags`, which describe an `EmbeddingTables` layer and its input."""

import collections
import dataclasses
from typing import Any

import keras

from keras_opt import _checks
from keras_opt._kernels.formats import FLOATS

COMBINERS = (None, "sum", "mean", "sqrtn")


@dataclasses.dataclass(frozen=True)
class Table:
    """One table of an `EmbeddingTables` layer.

    >>> items = ko.Table(10_000_000, 64, dtype="float16")

    Args:
        rows: The number of rows.
        width: The length of a row.
        dtype: The dtype in which the rows are stored. None means the layer's variable dtype.
        initializer: Any Keras initializer. The uniform, normal, constant and variance-scaling ones
            fill a large table chunk by chunk. Any other creates the whole table at once, which
            needs more memory.
        slow_half: Whether each row also has a slow half, as in `FastSlowEmbedding`.
        trainable: Whether the table is trained.
        hashed: Whether `TableDataset` and `rows_of` hash ids into rows, so that they may be strings
            or 64-bit integers. It is saved with the model.
    """

    rows: int
    width: int
    dtype: str | None = None
    initializer: str | keras.Initializer = "uniform"
    slow_half: bool = False
    trainable: bool = True
    hashed: bool = False

    def __post_init__(self) -> None:
        dtype = None if self.dtype is None else keras.backend.standardize_dtype(self.dtype)
        keras.initializers.get(self.initializer)  # raises if the initializer is unknown
        checked = {
            "rows": _checks.integer("rows", self.rows),
            "width": _checks.integer("width", self.width),
            "dtype": _checks.choice("dtype", dtype, (None, *FLOATS)),
            "slow_half": _checks.flag("slow_half", self.slow_half),
            "trainable": _checks.flag("trainable", self.trainable),
            "hashed": _checks.flag("hashed", self.hashed),
        }
        vars(self).update(checked)


@dataclasses.dataclass(frozen=True)
class Feature:
    """One input of an `EmbeddingTables` layer. Several features may share a table.

    >>> history = ko.Feature("item", combiner="mean")

    Args:
        table: The name of the table in which the feature's ids are looked up.
        combiner: How a bag's rows are pooled: "sum", "mean" or "sqrtn", as in `SparseEmbedding`.
            With None, each id gives its own row.
        slow: Whether to read the slow half of the table. Such a lookup has no gradient.
        max_length: `TableDataset` keeps the last so many ids of a list, and without a combiner pads
            it to that length. With None the length is free.
    """

    table: str
    combiner: str | None = None
    slow: bool = False
    max_length: int | None = None

    def __post_init__(self) -> None:
        if not isinstance(self.table, str):
            raise ValueError(f"`table` must be the name of a table. Received: {self.table!r}.")
        _checks.choice("combiner", self.combiner, COMBINERS)
        length = None if self.max_length is None else _checks.integer("max_length", self.max_length)
        vars(self).update(slow=_checks.flag("slow", self.slow), max_length=length)


class Bags(tuple[Any, ...]):
    """A batch of id lists (bags) of different lengths. Bag `i` is the next `lengths[i]` values.

    Values beyond `sum(lengths)` are padding. Pad `values` to the same size in every batch, and the
    step compiles only once. `Bags` is a tuple whose fields are arrays, tensors, or
    `keras.Input(shape=())`.

    >>> bags = ko.Bags(np.array([4, 7, 7, 0]), np.array([2, 0, 1]))  # [4, 7], [] and [7]

    Args:
        values: The ids of all bags, as one vector.
        lengths: The number of ids in each bag.
        weights: An optional factor for each id's row. It has the same shape as `values`.
    """

    __slots__ = ()
    lengths: Any

    def __new__(cls, values: object, lengths: object, weights: object = None) -> "Bags":
        # Keras does not allow None among a model's inputs, so unweighted bags have no third field.
        if weights is None:
            return _PlainBags(values, lengths)
        return _WeightedBags(values, lengths, weights)

    def __repr__(self) -> str:
        return f"Bags(values={self.values!r}, lengths={self.lengths!r}, weights={self.weights!r})"

    @property
    def values(self) -> Any:
        return self[0]

    @property
    def weights(self) -> Any:
        return None


# These are named tuples because every framework can flatten those. A saved model stores its inputs
# as plain tuples, which Keras on torch matches to the fields in alphabetical order. The first field
# is called `ids`, not `values`, so that it sorts first.
class _PlainBags(collections.namedtuple("Bags", "ids lengths"), Bags):
    __slots__ = ()
    __repr__ = Bags.__repr__


class _WeightedBags(collections.namedtuple("Bags", "ids lengths weights"), Bags):
    __slots__ = ()
    __repr__ = Bags.__repr__
