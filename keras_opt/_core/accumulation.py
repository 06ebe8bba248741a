"""Gradient accumulation: unscaled sums, and how many gradients each has had."""

from collections.abc import Sequence
from typing import Any

from keras_opt._backend import ops, tensors
from keras_opt._backend.common import Rows
from keras_opt._core.gradients import densified, touched_rows
from keras_opt._core.passes import Formula, Hyper, Member, Pass, State
from keras_opt._core.scalars import Flag, Scalar, dtype_of, select
from keras_opt._core.state import Store
from keras_opt._keras import Tensor, Variable


def _add(total: Tensor, g: Tensor, state: State, h: Hyper) -> tuple[Tensor, State]:
    # The first gradient replaces the last update's sum, which saves a sweep to clear it.
    return select(h.t == 1, g, total + g), state


_ACCUMULATE = Formula("accumulate", _add)
_ALMOST_ZERO = 1e-37


class Accumulator:
    def __init__(
        self,
        store: Store,
        steps: int,
        members: Sequence[Member],
        overwritten: Sequence[Variable],
        is_row_wise: bool,
    ) -> None:
        self.steps = steps
        self._members = members
        like = members[0].variable if members else None
        self.counts = store.add("accumulated_calls", (len(members),), "int", near=like)
        self._totals = [
            Member(m.index, store.add_like(m.variable, f"sum_{m.index}", m.wide)) for m in members
        ]
        # A row stays touched even if its gradients add up to zero, so that is counted too.
        self._touches = [
            store.add_like(m.variable, f"touches_{m.index}", "float32", per="row")
            for m in (members if is_row_wise else ())
        ]
        self._touch_members = [Member(i, touches) for i, touches in enumerate(self._touches)]
        self._peaks = [store.add_like(v, f"peak_{k}", v.dtype) for k, v in enumerate(overwritten)]

    def add(
        self, path: Any, gradients: list[Any], go: Flag, updates: Flag, unscale: Scalar, dtype: str
    ) -> Tensor:
        """Adds one call. Returns 1 for each variable that now takes part in an update, else 0."""
        counts = tensors.read(self.counts)
        given = tensors.constant([int(g is not None) for g in gradients], dtype_of(counts), counts)
        given = select(go, given, given * 0)
        counts = counts + given
        if go is not False and any(g is not None for g in gradients):
            pairs = list(zip(gradients, self._members, strict=True))
            dense = [densified(g, m) if type(g) is Rows else g for g, m in pairs]
            turns = counts * given
            path.update(
                Pass(_ACCUMULATE, self._totals, dense, turns, False, dtype, factors=unscale)
            )
            if self._touches:
                touches = [None if g is None else touched_rows(g, m) for g, m in pairs]
                path.update(Pass(_ACCUMULATE, self._touch_members, touches, turns, False, dtype))
        tensors.write(self.counts, select(updates, counts * 0, counts))
        return select(updates, ops.minimum(counts, 1), counts * 0)

    def sums(self) -> list[Tensor]:
        return [tensors.read(total.variable) for total in self._totals]

    def gradients(self) -> list[Any]:
        """The sums, as rows for a row-wise rule."""
        if not self._touches:
            return self.sums()
        gradients = []
        for member, total, touches in zip(self._members, self.sums(), self._touches, strict=True):
            is_touched = tensors.read(touches) > 0
            if member.shape:
                ids = select(is_touched, tensors.arange(member.rows, total), member.rows)
                gradients.append(Rows(ids, total, is_aligned=True))
            else:  # a scalar has no rows to name, and a dense zero would not touch it
                gradients.append(select(is_touched[0] & (total == 0), _ALMOST_ZERO, total))
        return gradients

    def take_over(self, old: "Accumulator", shared: Sequence[tuple[int, int]]) -> None:
        """Copies the unfinished sums. `shared` pairs a member's old index with its new one."""
        old_counts, counts = tensors.fetch(old.counts), [0] * len(self._members)
        for i, j in shared:
            counts[j] = old_counts[i]
            tensors.assign(self._totals[j].variable, tensors.read(old._totals[i].variable))
            if self._touches:
                tensors.assign(self._touches[j], tensors.read(old._touches[i]))
        tensors.assign(self.counts, counts)

    def largest(self, k: int, value: Tensor, go: Flag, updates: Flag) -> Tensor:
        """For a variable that its "gradient" overwrites, Keras keeps the calls' maximum."""
        old = tensors.read(self._peaks[k])
        peak = ops.maximum(value, old)
        tensors.write(self._peaks[k], select(updates, ops.zeros_like(old), select(go, peak, old)))
        return peak
