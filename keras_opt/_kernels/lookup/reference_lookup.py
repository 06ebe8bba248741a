"""The pooled lookup on keras.ops: the fallback, the kernels' reference, and the export path."""

from collections.abc import Callable, Sequence

from keras_opt._backend import ops, sparse, tensors
from keras_opt._backend.id_errors import Check
from keras_opt._backend.sparse_rows import Usage
from keras_opt._kernels.formats import wide_dtype
from keras_opt._kernels.lookup.bags import (
    Combiner,
    Lookup,
    Output,
    Padding,
    Pooled,
    by_table,
    has_scales,
    trained_tables,
)
from keras_opt._kernels.scalars import dtype_of, select
from keras_opt._types import Tensor

_MOST_INT32 = 2**31 - 1


class Terms:
    """For each id of a lookup: its bag, its scale, and whether it reads a row.

    These tensors all have the shape of `ids`.
    """

    def __init__(self, lookup: Lookup, reports: bool = True) -> None:
        self.lookup, self._reports = lookup, reports
        ids, weights = lookup.ids, lookup.weights
        if lookup.lengths is None and len(ids.shape) == 1:
            ids, weights = ids[:, None], None if weights is None else weights[:, None]
        self.ids = ids
        padding = {Padding.MINUS_ONE: -1, Padding.ZERO: 0}.get(lookup.padding)
        self.counts = ids == ids if padding is None else ids != padding
        if lookup.lengths is None:
            self.bag_count = ops.shape(ids)[0]
        else:
            self._find_bags(lookup.lengths)
        is_inside = (ids >= 0) & (ids < min(lookup.table.shape[0], _highest(ids)))
        if lookup.checks_ids:
            self._check(self.counts & ~is_inside, ids, lookup.checks[1])
        self.reads = self.counts & is_inside
        self.scales = self._scales(weights)

    def _find_bags(self, lengths: Tensor) -> None:
        """Finds each id's bag. Ids past the last bag go into an extra bag, which is dropped."""
        self.bag_count, capacity = ops.shape(lengths)[0], ops.shape(self.ids)[0]
        room = ops.sum(ops.cast(self.ids == self.ids, dtype_of(lengths)))
        ends = ops.cumsum(ops.minimum(ops.maximum(lengths, 0), room + 1))
        self._check((lengths < 0) | ((ends > room) & (lengths > 0)), lengths, self.lookup.checks[0])
        ends = select((ends >= 0) & (ends < room), ends, room)
        ending_here = ops.segment_sum(ops.cast(ends == ends, "int32"), ends, capacity + 1)
        self.bag_of = ops.cast(ops.cumsum(ending_here)[:capacity], "int32")
        self.counts &= ops.cast(self.bag_of, dtype_of(lengths)) < ops.sum(lengths * 0 + 1)

    def _check(self, is_bad: Tensor, values: Tensor, check: Check) -> None:
        if not self._reports or 0 in tuple(values.shape):
            return
        bad = select(is_bad, values, 0)
        value = ops.clip(
            select(ops.min(bad) < 0, ops.min(bad), ops.max(bad)), -_MOST_INT32, _MOST_INT32
        )
        problem = ops.stack([ops.cast(ops.any(is_bad), "int32"), ops.cast(value, "int32")])
        # The comparison is always true. It makes the result depend on the report, which a compiler
        # would otherwise remove as dead code.
        self.counts &= sparse.reported(problem, (check,), [problem])[0][0] >= 0

    def _sums(self, terms: Tensor) -> Tensor:
        if self.lookup.lengths is None:
            return ops.sum(terms, axis=1)
        return ops.segment_sum(terms, self.bag_of, self.bag_count + 1)[: self.bag_count]

    def _scales(self, weights: Tensor | None) -> Tensor:
        """Each id's weight, divided by the combiner's divisor for its bag."""
        combiner = self.lookup.combiner
        if weights is None:
            weights = ops.cast(self.counts, wide_dtype(self.lookup.table.dtype))
        else:
            weights = select(self.counts, weights, 0.0)
        if combiner == Combiner.SUM:
            return weights
        total = self._sums(weights if combiner == Combiner.MEAN else weights * weights)
        divisor = select(total == 0, 1.0, total)  # so that an empty bag's gradients are not NaN
        factor = 1 / (divisor if combiner == Combiner.MEAN else ops.sqrt(divisor))
        factor = select(total == 0, 0.0, factor)
        if self.lookup.lengths is None:
            return weights * factor[:, None]
        factor = ops.concatenate([factor, tensors.constant([0.0], dtype_of(factor), factor)])
        return weights * ops.take(factor, self.bag_of, axis=0)

    def pooled(self, rows: Tensor) -> Tensor:
        """Pools `rows`, which has one row for each id in the order of the flattened ids."""
        rows = ops.reshape(rows, (*ops.shape(self.ids), rows.shape[1]))
        rows = select(self.reads[..., None], ops.cast(rows, dtype_of(self.scales)), 0.0)
        return self._sums(rows * self.scales[..., None] if has_scales([self.lookup]) else rows)

    def looked_up(self, read_rows: Callable[[Tensor], Tensor]) -> Tensor:
        """Reads and pools the rows with differentiable ops. The gradient may be dense."""
        ids = ops.reshape(select(self.reads, self.ids, 0), (-1,))
        rows = read_rows(ids)
        if not self.lookup.trains:
            rows = ops.stop_gradient(rows)
        elif self.lookup.padding == Padding.ZERO_IS_READ:
            rows = select((ids == 0)[:, None], ops.stop_gradient(rows), rows)
        return self.pooled(rows)

    def entries(self, slot: int, slots: int) -> list[Tensor]:
        """The ids, sources and scales of the gradient's `Rows`."""
        trains, rows = self.reads, self.lookup.table.shape[0]
        if self.lookup.padding == Padding.ZERO_IS_READ:
            trains &= self.ids != 0
        if self.lookup.lengths is None:
            bags = tensors.arange(self.bag_count, self.ids)[:, None]
            bags = ops.broadcast_to(bags, ops.shape(self.ids))
        else:
            bags = select(self.counts, self.bag_of, 0)
        ids = select(trains, ops.cast(self.ids, "int64" if rows > _MOST_INT32 else "int32"), rows)
        return [ops.reshape(each, (-1,)) for each in (ids, bags * slots + slot, self.scales)]


def _highest(ids: Tensor) -> int:
    return 2**63 - 1 if dtype_of(ids) == "int64" else _MOST_INT32


def side_by_side(matrices: Sequence[Tensor]) -> Tensor:
    return matrices[0] if len(matrices) == 1 else ops.concatenate(list(matrices), axis=-1)


def look_up(outputs: Sequence[Output]) -> Pooled:
    tables, indices = trained_tables(outputs)
    pooled, usages = [], []
    for k, output in enumerate(outputs):
        terms = [Terms(lookup) for lookup in output]
        pooled.append(side_by_side([_without_gradient(each) for each in terms]))
        for group in by_table(output):
            trained = [lookup for _, lookup in group if lookup.trains]
            if not trained:
                continue
            entries = [terms[slot].entries(slot, len(output)) for slot, x in group if x.trains]
            ids, sources, scales = (ops.concatenate(each) for each in zip(*entries, strict=True))
            scales = ops.stop_gradient(scales) if has_scales(trained) else None
            usages.append(Usage(indices[id(trained[0].table)], k, ids, sources, scales))
    return Pooled(pooled, tables, usages)


def _without_gradient(terms: Terms) -> Tensor:
    return terms.looked_up(lambda ids: ops.stop_gradient(sparse.read_rows(terms.lookup.table, ids)))
