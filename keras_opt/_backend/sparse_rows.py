"""Sparse gradients, in the one form that all three backends convert theirs to."""

import itertools
import types
from collections.abc import Callable, Iterable, Sequence
from typing import NamedTuple, TypeAlias

import keras

from keras_opt._types import Tensor

Ops: TypeAlias = types.SimpleNamespace  # keras.ops, with a backend's replacements
TABLE_MARK = "_keras_opt_table"  # an attribute that marks a variable as a table of our layers


class Rows(NamedTuple):
    """A sparse gradient: row `ids[i]` of the table gets `scales[i] * values[sources[i]]`.

    `sources` lets all ids of a bag share one row of `values`. Out-of-range ids are dropped.
    """

    ids: Tensor
    values: Tensor
    sources: Tensor | None = None  # None means 0, 1, 2, ...
    scales: Tensor | None = None  # None means 1. Requires `sources`
    # If set, `values` has the table's shape, and `ids` is a positive float for each touched row.
    is_aligned: bool = False

    @property
    def tensors(self) -> list[Tensor]:
        """The tensors that are present, in the order that the core expects."""
        return [x for x in (self.values, self.ids, self.sources, self.scales) if x is not None]

    def map(self, function: Callable[[Tensor], Tensor]) -> "Rows":
        ids, values, sources, scales = (None if x is None else function(x) for x in self[:4])
        return Rows(ids, values, sources, scales, self.is_aligned)  # type: ignore[arg-type]

    def per_id(self, ops: Ops) -> Tensor:
        """The values with one row for each id."""
        if self.sources is None:
            return self.values
        rows = ops.take(self.values, self.sources, axis=0)
        if self.scales is None:
            return rows
        # As in the kernels, the product has the scales' type, which is never a 16-bit one.
        rows = ops.cast(rows, keras.backend.standardize_dtype(self.scales.dtype))
        return rows * ops.reshape(self.scales, (-1, *[1] * (len(rows.shape) - 1)))


Gradient: TypeAlias = Tensor | Rows | None


def joined(parts: Sequence[Rows], ops: Ops) -> Rows:
    """The sum of several sparse gradients of one table."""
    if len(parts) == 1:
        return parts[0]
    ids = ops.concatenate([part.ids for part in parts])
    if any(part.sources is None for part in parts):
        return Rows(ids, ops.concatenate([part.per_id(ops) for part in parts]))
    values = ops.concatenate([part.values for part in parts])
    starts = itertools.accumulate((ops.shape(part.values)[0] for part in parts), initial=0)
    sources = ops.concatenate([p.sources + n for p, n in zip(parts, starts, strict=False)])  # type: ignore[operator]
    if all(part.scales is None for part in parts):
        return Rows(ids, values, sources)
    dtype = keras.backend.standardize_dtype(values.dtype)
    scales = [ops.cast(p.ids == p.ids, dtype) if p.scales is None else p.scales for p in parts]
    return Rows(ids, values, sources, ops.concatenate(scales))


class Usage(NamedTuple):
    """The rows of one table that went into one output of a lookup."""

    table: int  # an index into the list of trained tables
    output: int
    ids: Tensor
    sources: Tensor
    scales: Tensor | None


def rows_by_table(
    usages: Iterable[Usage], count: int, of_output: Callable[[Usage], Tensor | None]
) -> list[tuple[Rows, ...]]:
    """The gradients of `count` tables. `of_output` has a row for each bag, or is None if unused."""
    by_bag: dict[int, Tensor | None] = {}
    parts: list[tuple[Rows, ...]] = [()] * count
    for usage in usages:
        if usage.output not in by_bag:
            by_bag[usage.output] = of_output(usage)
        if (values := by_bag[usage.output]) is not None:
            parts[usage.table] += (Rows(usage.ids, values, usage.sources, usage.scales),)
    return parts


class Found(NamedTuple):
    """The rows that were extracted from a framework's sparse gradient."""

    parts: tuple[Rows, ...]
    is_checked: bool  # whether one of our lookups has already checked the ids
    shape: tuple[int, ...] | None  # of the dense gradient, if that is known
