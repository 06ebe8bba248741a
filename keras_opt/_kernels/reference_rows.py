"""A row-wise rule's update of one table, on keras.ops. Formulas see (rows, width) matrices."""

from collections.abc import Callable
from typing import TypeAlias

from keras_opt._backend import ops, sparse, tensors
from keras_opt._backend.common import Rows
from keras_opt._kernels import formats
from keras_opt._kernels.parameter import Parameter
from keras_opt._kernels.row_formula import RowFormula, RowState, Sweep
from keras_opt._kernels.rows import merged
from keras_opt._kernels.scalars import both, never, select
from keras_opt._kernels.slots import RowSlot
from keras_opt._kernels.step_values import StepValues
from keras_opt._kernels.update import Gradient, Update
from keras_opt._types import Flag, Tensor

# From some rows' weights and slots to their new ones.
Change: TypeAlias = Callable[[Tensor, RowState], tuple[Tensor, RowState]]


def update_table(
    update: Update,
    parameter: Parameter,
    gradient: Gradient,
    condition: Callable[[Tensor], Tensor],
    has_step: Flag,
    h: StepValues,
) -> None:
    if gradient is None or never(has_step) or parameter.size == 0:
        return
    formula, table = update.formula, _Table(update, parameter, h)
    assert isinstance(formula, RowFormula)

    def step_by(raw: Tensor) -> Change:
        g = condition(raw)
        return lambda w, state: formula.update(w, g, state, h)

    table.sweep(formula.before, has_step)
    if isinstance(gradient, Rows) and not gradient.is_aligned:
        rows = merged(gradient, parameter)
        table.change_rows(select(has_step, rows.ids, parameter.rows), step_by(rows.values))
    else:
        # Nothing to merge, and sorting the ids would gather a table that is split over devices.
        values = gradient.values if isinstance(gradient, Rows) else gradient
        values = ops.reshape(values, (parameter.rows, parameter.width))
        if isinstance(gradient, Rows):
            is_touched = (gradient.ids < parameter.rows)[:, None]
        else:
            is_touched = ops.any(values != 0, axis=1, keepdims=True)
        table.change_all(both(has_step, is_touched), formats.WEIGHTS_STREAM, step_by(values))
    table.sweep(formula.after, has_step)


class _Table:
    def __init__(self, update: Update, parameter: Parameter, h: StepValues) -> None:
        self.update, self.parameter, self.h = update, parameter, h
        self.variables = [parameter.variable, *parameter.slot_variables]
        self.widths = widths(parameter)

    def sweep(self, sweep: Sweep | None, has_step: Flag) -> None:
        if sweep is None:
            return

        def change(w: Tensor, state: RowState) -> tuple[Tensor, RowState]:
            if not sweep.is_on_halves:
                return sweep.apply(w, state, self.h)
            first, second = w[:, : w.shape[1] // 2], w[:, w.shape[1] // 2 :]
            return ops.concatenate([first, sweep.apply(second, (first,), self.h)[0]], axis=1), state

        def apply() -> None:
            self.change_all(True, formats.SWEEP_STREAM, change)

        tensors.when(both(has_step, sweep.is_due(self.h)), self.variables, apply)

    def change_all(self, is_touched: Flag, stream: int, change: Change) -> None:
        old = self._as_matrices([tensors.read(variable) for variable in self.variables])
        new = self._changed(old, tensors.arange(self.parameter.rows, old[0]), stream, change)
        for variable, before, after in zip(self.variables, old, new, strict=True):
            if after is not before:
                kept = select(is_touched, after, before)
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
        def positions() -> Tensor:
            return formats.row_positions(ids, self.parameter.width)

        return changed(self.update, self.parameter, self.h, old, positions, stream, change)


def widths(parameter: Parameter) -> list[int]:
    """Those of the table and of its slots."""
    slots = (1 if isinstance(each.slot, RowSlot) else parameter.width for each in parameter.slots)
    return [parameter.width, *slots]


def changed(
    update: Update,
    parameter: Parameter,
    h: StepValues,
    old: list[Tensor],
    positions: Callable[[], Tensor],
    stream: int,
    change: Change,
) -> list[Tensor]:
    """Rows of the table and its slots, from storage to storage. What stays is the same object."""
    widened = ops.cast(old[0], parameter.wide_dtype)
    w, state = change(widened, tuple(old[1:]))
    if w is widened:
        return [old[0], *state]
    noise = None
    if update.rounds_weights_stochastically(parameter):
        noise = formats.noise(h.index, h.t, stream, positions())
    return [formats.narrowed(w, parameter.dtype, noise), *state]
