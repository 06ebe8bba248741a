"""Gradient accumulation: the sums of the unscaled gradients, and how many are in each sum."""

import copy
from collections.abc import Sequence
from typing import Any, Self, cast

from keras_opt._backend import ops, tensors
from keras_opt._backend.sparse_rows import Rows
from keras_opt._kernels.parameter import Parameter
from keras_opt._kernels.rows import densified
from keras_opt._kernels.scalars import both, dtype_of, entries, is_known, never, select
from keras_opt._kernels.update import Gradient, Passes, StepInputs, Update
from keras_opt._step.counters import Counters
from keras_opt._trace.ops import where
from keras_opt._trace.row_trace import trace_rows
from keras_opt._trace.slots import RowSlot, StoredSlot
from keras_opt._trace.trace import Trace
from keras_opt._trace.tracer import SlotValues, StepInfo, trace
from keras_opt._trace.values import Value
from keras_opt._types import Flag, Scalar, Tensor, Variable

# Accumulation is written as a rule: its "weights" are the sums, and its `t` counts the gradients
# since the last update. The first gradient replaces the old sum, which saves a pass to clear it.
_ADD = trace(lambda total, g, s, h: where(h.t == 1, g, total + g), {})


def _add_rounded(period: int) -> Trace:
    """For sums in bfloat16. The rounding noise follows `t`, so here that goes on counting."""
    return trace(lambda total, g, s, h: where(h.t % period == 1, g, total + g), {})


def _add_to_row(total: Value, g: Value, s: SlotValues, h: StepInfo) -> Value:
    total = where(s.touches > 0, total + g, g)
    s.touches = s.touches + 1
    return total


# The same for a table. It visits only the gradient's rows, so other rows hold stale sums.
_ADD_ROWS = trace_rows(_add_to_row, {"touches": RowSlot()}, False, None, None)


class Accumulator:
    def __init__(
        self,
        period: int,
        parameters: Sequence[Parameter],
        counts: Variable,
        sums: Sequence[Variable],
        touches: Sequence[Variable],
        peaks: Sequence[Variable],
    ) -> None:
        """
        Args:
            period: The number of calls per update.
            parameters: The parameters whose gradients are summed.
            counts: For each parameter, the number of gradients since the last update.
            sums: For each parameter, the sum of those gradients.
            touches: For each table of a row-wise rule, a positive number for each touched row. A
                row stays touched even if its gradients add up to zero.
            peaks: For each variable with `overwrite_with_gradient`, the largest value so far.
        """
        self.period, self.counts, self._parameters = period, counts, parameters
        self._sums, self._touches, self._peaks = sums, touches, peaks
        slots = [[StoredSlot("touches", RowSlot(), each)] for each in touches] or [[]] * len(sums)
        totals = [
            Parameter(i, total, None, slots[i], sharding=parameters[i].sharding)
            for i, total in enumerate(sums)
        ]
        self.update = Update(_ADD_ROWS if touches else _ADD, totals)
        if any(total.dtype == "bfloat16" for total in sums):
            self.update = Update(_add_rounded(period), totals, rounds_stochastically=True)
        self._is_member: list[bool] | None = None

    def only(self, members: frozenset[int]) -> Self:
        """One that leaves the sums and the counts of the other variables alone."""
        piece = copy.copy(self)
        piece.update = self.update.only([p for p in self.update.parameters if p.index in members])
        piece._is_member = [i in members for i in range(len(self._sums))]
        return piece

    def add(
        self,
        passes: Passes,
        gradients: Sequence[Gradient],
        unscale: Scalar,
        is_admitted: Flag,
        is_update: Flag,
        calls: Scalar,
        counters: Counters,
        dtype: str,
    ) -> Tensor:
        """Adds one call's gradients. Returns 1 for each variable to update now, and else 0."""
        counts = tensors.read(self.counts)
        added = tensors.constant([int(g is not None) for g in gradients], dtype_of(counts), counts)
        added = select(is_admitted, added, added * 0)
        counts = counts + added
        if not never(is_admitted) and any(g is not None for g in gradients):
            steps = counts * added
            if self.update.rounds_stochastically:  # `t` must stay exact in float32
                cycle = (calls - 1) // self.period % max(2**24 // self.period - 1, 1)
                steps = (counts + cycle * self.period) * added
            if self._touches:
                self._forget_old_touches(steps == 1)
            else:
                pairs = zip(gradients, self._parameters, strict=True)
                gradients = [densified(g, p) if isinstance(g, Rows) else g for g, p in pairs]
            passes.update(self.update, StepInputs(gradients, steps, dtype, factors=unscale))
        if self._is_member is not None:
            is_update = both(is_update, tensors.constant(self._is_member, "bool", counts))
        counters.set(self.counts, select(is_update, counts * 0, counts))
        return select(is_update, ops.minimum(counts, 1), counts * 0)

    def _forget_old_touches(self, is_first: Tensor) -> None:
        """Clears `touches` for each table that is getting its first gradient since an update."""

        def forget() -> None:
            flags = cast(list[Flag], entries(is_first))
            for touches, clears in zip(self._touches, flags, strict=True):
                if not never(clears):
                    old = tensors.read(touches)
                    tensors.write(touches, select(clears, ops.zeros_like(old), old))

        is_due = tensors.known(ops.any(is_first))
        if is_known(is_due) or tensors.may_branch_around_update(self._touches[0]):
            tensors.update_when(is_due, self._touches, forget)
        else:
            forget()

    def gradients(self) -> list[Gradient]:
        """The sums, as rows for a row-wise rule."""
        sums: list[Any] = [tensors.read(total) for total in self._sums]
        if self._is_member is not None:
            return [
                total if own else None for total, own in zip(sums, self._is_member, strict=True)
            ]
        if not self._touches:
            return sums
        pairs = zip(self._touches, sums, strict=True)
        return [Rows(tensors.read(touches), total, is_aligned=True) for touches, total in pairs]

    def largest(self, k: int, value: Tensor, is_admitted: Flag, is_update: Flag) -> Tensor:
        """The largest value so far of the `k`th `overwrite_with_gradient` variable, as in Keras."""
        old = tensors.read(self._peaks[k])
        peak = ops.maximum(value, old)
        kept = select(is_update, ops.zeros_like(old), select(is_admitted, peak, old))
        tensors.write(self._peaks[k], kept)
        return peak
