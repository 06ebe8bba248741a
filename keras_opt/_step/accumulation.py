"""Gradient accumulation: unscaled sums, and how many gradients each has had."""

from collections.abc import Sequence

from keras_opt._backend import ops, tensors
from keras_opt._backend.common import Rows
from keras_opt._kernels.ops import where
from keras_opt._kernels.parameter import Parameter
from keras_opt._kernels.rows import densified, touched_rows
from keras_opt._kernels.scalars import dtype_of, never, select
from keras_opt._kernels.tracer import trace
from keras_opt._kernels.update import Gradient, Passes, StepInputs, Update
from keras_opt._step.counters import Counters
from keras_opt._types import Flag, Scalar, Tensor, Variable

# A rule whose "weights" are the sums, and whose `t` counts the gradients since the last update.
# The first gradient replaces the old sum, which saves a sweep to clear it.
_ADD = trace(lambda total, g, s, h: where(h.t == 1, g, total + g), {})
_ALMOST_ZERO = 1e-37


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
            period: The calls that make one update.
            parameters: Those whose gradients are summed.
            counts: For each of them, the gradients since the last update.
            sums: For each of them, the sum of those gradients.
            touches: For each table of a row-wise rule, a positive number for each touched row. A
                row stays touched even if its gradients add up to zero.
            peaks: For each variable with `overwrite_with_gradient`, the largest value so far.
        """
        self.period, self.counts, self._parameters = period, counts, parameters
        self._sums, self._touches, self._peaks = sums, touches, peaks
        self._add_to_sums, self._add_to_touches = (
            Update(_ADD, [Parameter(i, variable) for i, variable in enumerate(variables)])
            for variables in (sums, touches)
        )
        self.updates = [self._add_to_sums, self._add_to_touches]

    def add(
        self,
        passes: Passes,
        gradients: Sequence[Gradient],
        unscale: Scalar,
        is_admitted: Flag,
        is_update: Flag,
        counters: Counters,
        dtype: str,
    ) -> Tensor:
        """Adds one call. Returns 1 for each variable that is now to be updated, and else 0."""
        counts = tensors.read(self.counts)
        added = tensors.constant([int(g is not None) for g in gradients], dtype_of(counts), counts)
        added = select(is_admitted, added, added * 0)
        counts = counts + added
        if not never(is_admitted) and any(g is not None for g in gradients):
            pairs, steps = list(zip(gradients, self._parameters, strict=True)), counts * added
            dense = [densified(g, p) if isinstance(g, Rows) else g for g, p in pairs]
            passes.update(self._add_to_sums, StepInputs(dense, steps, dtype, factors=unscale))
            if self._touches:
                touches = [None if g is None else touched_rows(g, p) for g, p in pairs]
                passes.update(self._add_to_touches, StepInputs(touches, steps, dtype))
        counters.set(self.counts, select(is_update, counts * 0, counts))
        return select(is_update, ops.minimum(counts, 1), counts * 0)

    def sums(self) -> list[Tensor]:
        return [tensors.read(total) for total in self._sums]

    def gradients(self) -> list[Gradient]:
        """The sums, as rows for a row-wise rule."""
        if not self._touches:
            return list(self.sums())
        gradients: list[Gradient] = []
        for table, total, touches in zip(self._parameters, self.sums(), self._touches, strict=True):
            is_touched = tensors.read(touches) > 0
            if table.shape:
                ids = select(is_touched, tensors.arange(table.rows, total), table.rows)
                gradients.append(Rows(ids, total, is_aligned=True))
            else:  # a scalar has no rows to name, and a dense zero would not touch it
                gradients.append(select(is_touched[0] & (total == 0), _ALMOST_ZERO, total))
        return gradients

    def largest(self, k: int, value: Tensor, is_admitted: Flag, is_update: Flag) -> Tensor:
        """For the `k`th variable that its "gradient" overwrites, Keras keeps the calls' maximum."""
        old = tensors.read(self._peaks[k])
        peak = ops.maximum(value, old)
        kept = select(is_update, ops.zeros_like(old), select(is_admitted, peak, old))
        tensors.write(self._peaks[k], kept)
        return peak
