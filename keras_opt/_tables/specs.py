"""What a user describes tables, features and jagged ids with."""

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
        dtype: How the rows are stored. None means the layer's type for variables.
        initializer: Any of Keras's. The uniform, normal, constant and variance-scaling ones fill a
            large table piece by piece; any other makes it whole, which needs more memory.
        slow_half: Whether each row has a second half, as in `FastSlowEmbedding`.
        trainable: Whether it is trained.
    """

    rows: int
    width: int
    dtype: str | None = None
    initializer: Any = "uniform"
    slow_half: bool = False
    trainable: bool = True

    def __post_init__(self) -> None:
        dtype = None if self.dtype is None else keras.backend.standardize_dtype(self.dtype)
        keras.initializers.get(self.initializer)  # for its error
        checked = {
            "rows": _checks.integer("rows", self.rows),
            "width": _checks.integer("width", self.width),
            "dtype": _checks.choice("dtype", dtype, (None, *FLOATS)),
            "slow_half": _checks.flag("slow_half", self.slow_half),
            "trainable": _checks.flag("trainable", self.trainable),
        }
        vars(self).update(checked)


@dataclasses.dataclass(frozen=True)
class Feature:
    """One input of an `EmbeddingTables` layer. Several features may share a table.

    >>> history = ko.Feature("item", combiner="mean")

    Args:
        table: The name of the table that it is looked up in.
        combiner: How a bag's rows are pooled: "sum", "mean" or "sqrtn", as in `SparseEmbedding`.
            With None, each id gives its own row.
        slow: Whether it reads the slow half of the table. Such a lookup has no gradient.
    """

    table: str
    combiner: str | None = None
    slow: bool = False

    def __post_init__(self) -> None:
        if not isinstance(self.table, str):
            raise ValueError(f"`table` must be the name of a table. Received: {self.table!r}.")
        _checks.choice("combiner", self.combiner, COMBINERS)
        vars(self).update(slow=_checks.flag("slow", self.slow))


class Bags(tuple[Any, ...]):
    """Bags of ids that differ in length. Bag `i` has the next `lengths[i]` of the `values`.

    Values past the sum of the lengths are padding, so batches of one capacity compile only once.
    It is a tuple of arrays, of tensors, or of `keras.Input(shape=())`.

    >>> bags = ko.Bags(np.array([4, 7, 7, 0]), np.array([2, 0, 1]))  # [4, 7], [] and [7]

    Args:
        values: The ids of all bags, as one vector.
        lengths: The number of ids in each bag.
        weights: What each id's row is multiplied by, in the shape of `values`.
    """

    __slots__ = ()
    lengths: Any

    def __new__(cls, values: Any, lengths: Any, weights: Any = None) -> "Bags":
        # Keras takes no None among a model's inputs, so only bags with weights have a third field.
        if weights is None:
            return _PlainBags(values, lengths)
        return _WeightedBags(values, lengths, weights)

    @property
    def values(self) -> Any:
        return self[0]

    @property
    def weights(self) -> Any:
        return None


# Named tuples, since every framework looks into those. A saved model remembers its inputs as plain
# tuples, which Keras on torch matches to the fields in alphabetical order: hence `ids`.
class _PlainBags(collections.namedtuple("Bags", "ids lengths"), Bags):
    __slots__ = ()


class _WeightedBags(collections.namedtuple("Bags", "ids lengths weights"), Bags):
    __slots__ = ()
