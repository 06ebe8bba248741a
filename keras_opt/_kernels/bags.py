"""A pooled lookup, described so that every path can run it."""

import enum
from collections.abc import Sequence
from typing import NamedTuple, TypeAlias

from keras_opt._backend.common import Check, Usage
from keras_opt._types import Tensor, Variable


class Combiner(enum.IntEnum):
    SUM = 0
    MEAN = 1
    SQRTN = 2

    @classmethod
    def named(cls, name: str | None) -> "Combiner":
        return cls[(name or "sum").upper()]


class Padding(enum.IntEnum):
    """Which id stands for no id. It counts in no combiner and touches no row."""

    NONE = 0
    MINUS_ONE = 1
    ZERO = 2
    ZERO_IS_READ = 3  # as under Keras's `mask_zero`, id 0 reads its row but does not train it


class Lookup(NamedTuple):
    """One feature's bags. Each gives one row of the table's width."""

    name: str  # of the feature
    table: Variable
    ids: Tensor  # int32 or int64: a row for each bag, or one id for each, or as in `Bags`
    lengths: Tensor | None = None
    weights: Tensor | None = None  # in the shape of `ids`, and of the table's wide type
    combiner: Combiner = Combiner.SUM
    padding: Padding = Padding.NONE
    trains: bool = True  # whether its gradient goes to the table
    checks_ids: bool = True  # else an id outside the table reads zeros in silence

    @property
    def checks(self) -> tuple[Check, Check]:
        """That of the lengths, and that of the ids."""
        return Check(self.name), Check(self.table.path, self.table.shape[0])


# Lookups of one width and type, whose rows stand side by side in one matrix.
Output: TypeAlias = Sequence[Lookup]


class Pooled(NamedTuple):
    """What a path makes of the outputs of a lookup. It is computed with no gradient."""

    outputs: list[Tensor]  # a row for each bag
    tables: list[Variable]  # those that are trained
    usages: list[Usage]


def by_table(output: Output) -> list[list[tuple[int, Lookup]]]:
    """The lookups of each table, with their slots in the output."""
    found: dict[int, list[tuple[int, Lookup]]] = {}
    for slot, lookup in enumerate(output):
        found.setdefault(id(lookup.table), []).append((slot, lookup))
    return list(found.values())


def has_scales(lookups: Sequence[Lookup]) -> bool:
    return any(each.weights is not None or each.combiner != Combiner.SUM for each in lookups)


def trained_tables(outputs: Sequence[Output]) -> tuple[list[Variable], dict[int, int]]:
    """Each once, and by its id its place among them."""
    tables = {id(each.table): each.table for output in outputs for each in output if each.trains}
    return list(tables.values()), {key: place for place, key in enumerate(tables)}
