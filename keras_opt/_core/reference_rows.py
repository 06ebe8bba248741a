"""A row-wise rule's update of one table, on keras.ops. Formulas see (rows, width) matrices."""

from collections.abc import Callable
from typing import Any

from keras_opt._backend import ops, sparse, tensors
from keras_opt._backend.common import Rows
from keras_opt._core import formats
from keras_opt._core.gradients import merged
from keras_opt._core.passes import Formula, Hyper, Member, State, Sweep
from keras_opt._core.scalars import Flag, both, select
from keras_opt._keras import Tensor

Change = Callable[[Tensor, State], tuple[Tensor, State]]


def update(
    formula: Formula,
    member: Member,
    gradient: Any,
    condition: Callable[[Tensor], Tensor],
    has_turn: Flag,
    h: Hyper,
) -> None:
    if member.rows * member.width == 0:
        return
    table = _Table(formula, member, h)
    table.sweep(formula.before, has_turn)
    if isinstance(gradient, Rows) and gradient.is_aligned:
        # Nothing to merge, and sorting the ids would gather a table that is split over devices.
        g = condition(ops.reshape(gradient.values, (member.rows, member.width)))
        touched = both(has_turn, (gradient.ids < member.rows)[:, None])
        table.change_all(
            touched, formats.WEIGHTS_STREAM, lambda w, state: formula.update(w, g, state, h)
        )
    elif isinstance(gradient, Rows):
        rows = merged(gradient, member)
        g = condition(rows.values)
        ids = select(has_turn, rows.ids, member.rows)
        table.change_rows(ids, lambda w, state: formula.update(w, g, state, h))
    else:
        raw = ops.reshape(gradient, (member.rows, member.width))
        g = condition(raw)
        touched = both(has_turn, ops.any(raw != 0, axis=1, keepdims=True))
        table.change_all(
            touched, formats.WEIGHTS_STREAM, lambda w, state: formula.update(w, g, state, h)
        )
    table.sweep(formula.after, has_turn)


class _Table:
    def __init__(self, formula: Formula, member: Member, h: Hyper) -> None:
        self.formula, self.member, self.h = formula, member, h
        self.variables = [member.variable, *member.slots]
        self.widths = widths(formula, member)

    def sweep(self, sweep: Sweep | None, has_turn: Flag) -> None:
        if sweep is None:
            return

        def change(w: Tensor, state: State) -> tuple[Tensor, State]:
            if not sweep.is_on_halves:
                return sweep.apply(w, state, self.h)
            first, second = w[:, : w.shape[1] // 2], w[:, w.shape[1] // 2 :]
            return ops.concatenate([first, sweep.apply(second, (first,), self.h)[0]], axis=1), state

        def apply() -> None:
            self.change_all(True, formats.SWEEP_STREAM, change)

        tensors.when(both(has_turn, sweep.is_due(self.h)), self.variables, apply)

    def change_all(self, touched: Flag, stream: int, change: Change) -> None:
        old = self._as_matrices([tensors.read(variable) for variable in self.variables])
        new = self._changed(old, tensors.arange(self.member.rows, old[0]), stream, change)
        for variable, before, after in zip(self.variables, old, new, strict=True):
            if after is not before:
                kept = select(touched, after, before)
                tensors.write(variable, ops.reshape(kept, tuple(variable.shape)))

    def change_rows(self, ids: Tensor, change: Change) -> None:
        old = self._as_matrices([sparse.read_rows(variable, ids) for variable in self.variables])
        new = self._changed(old, ids, formats.WEIGHTS_STREAM, change)
        for variable, before, after in zip(self.variables, old, new, strict=True):
            if after is not before:
                sparse.write_rows(variable, ids, ops.reshape(after, (-1, *variable.shape[1:])))

    def _as_matrices(self, values: list[Tensor]) -> list[Tensor]:
        return [ops.reshape(x, (-1, width)) for x, width in zip(values, self.widths, strict=True)]

    def _changed(self, old: list[Tensor], ids: Tensor, stream: int, change: Change) -> list[Tensor]:
        def where() -> Tensor:
            return formats.row_positions(ids, self.member.width)

        return changed(self.formula, self.member, self.h, old, where, stream, change)


def widths(formula: Formula, member: Member) -> list[int]:
    """Those of the table and of its slots."""
    return [member.width, *(1 if slot.per == "row" else member.width for slot in formula.slots)]


def changed(
    formula: Formula,
    member: Member,
    h: Hyper,
    old: list[Tensor],
    positions: Callable[[], Tensor],
    stream: int,
    change: Change,
) -> list[Tensor]:
    """Rows of the table and its slots, from storage to storage. What stays is the same object."""
    widened = ops.cast(old[0], member.wide)
    w, state = change(widened, tuple(old[1:]))
    if w is widened:
        return [old[0], *state]
    dithers = formula.dithers and member.dtype in formats.NARROW
    noise = formats.noise(h.index, h.t, stream, positions()) if dithers else None
    return [formats.narrowed(w, member.dtype, noise), *state]
