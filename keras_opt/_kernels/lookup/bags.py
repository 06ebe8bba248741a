"""The description of a pooled embedding lookup, shared by the native and keras.ops paths."""

import enum
from collections.abc import Sequence
from typing import NamedTuple, TypeAlias

from keras_opt._backend import ops
from keras_opt._backend.id_errors import Check
from keras_opt._backend.paths import Result
from keras_opt._backend.sparse_rows import Usage
from keras_opt._kernels.formats import wide_dtype
from keras_opt._types import Tensor, Variable


class Combiner(enum.IntEnum):
    SUM = 0
    MEAN = 1
    SQRTN = 2

    @classmethod
    def named(cls, name: str | None) -> "Combiner":
        return cls[(name or "sum").upper()]


class Padding(enum.IntEnum):
    """Which id marks padding. Padding is left out of the combiner and updates no row."""

    NONE = 0
    MINUS_ONE = 1
    ZERO = 2
    ZERO_IS_READ = 3  # as under Keras's `mask_zero`, id 0 reads its row but does not train it


class Lookup(NamedTuple):
    """One feature's bags of ids. Each bag is pooled into one vector of the table's width."""

    name: str  # of the feature
    table: Variable
    ids: Tensor  # int32 or int64, of shape (bags, ids per bag) or (bags,), or flat with `lengths`
    lengths: Tensor | None = None
    weights: Tensor | None = None  # shaped like `ids`, in the table's `wide_dtype`
    combiner: Combiner = Combiner.SUM
    padding: Padding = Padding.NONE
    trains: bool = True  # whether its gradient goes to the table
    checks_ids: bool = True  # if False, an out-of-range id silently reads zeros

    @property
    def checks(self) -> tuple[Check, Check]:
        """The check of the lengths and the check of the ids."""
        return Check(self.name), Check(self.table.path, self.table.shape[0])


# Lookups of the same width and dtype, whose results are concatenated into one matrix.
Output: TypeAlias = Sequence[Lookup]


class Pooled(NamedTuple):
    """The result of a path's `look_up`. No gradient is attached to it yet."""

    outputs: list[Tensor]  # each has one row per bag
    tables: list[Variable]  # the tables that are trained
    usages: list[Usage]


def kind_of(output: Output) -> Result:
    """The shape and dtype of an output's matrix."""
    first = output[0]
    bags = ops.shape(first.ids if first.lengths is None else first.lengths)[0]
    return (bags, len(output) * first.table.shape[1]), wide_dtype(first.table.dtype)


def by_table(output: Output) -> list[list[tuple[int, Lookup]]]:
    """Groups an output's lookups by table. Each comes with its index in the output."""
    found: dict[int, list[tuple[int, Lookup]]] = {}
    for slot, lookup in enumerate(output):
        found.setdefault(id(lookup.table), []).append((slot, lookup))
    return list(found.values())


def has_scales(lookups: Sequence[Lookup]) -> bool:
    return any(each.weights is not None or each.combiner != Combiner.SUM for each in lookups)


def trained_tables(outputs: Sequence[Output]) -> tuple[list[Variable], dict[int, int]]:
    """The distinct trained tables, and a map from `id(table)` to its index in that list."""
    tables = {id(each.table): each.table for output in outputs for each in output if each.trains}
    return list(tables.values()), {key: i for i, key in enumerate(tables)}
