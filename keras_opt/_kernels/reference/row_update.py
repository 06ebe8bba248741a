"""A row-wise rule's update of one table, on keras.ops. Formulas see (rows, width) matrices."""

from collections.abc import Callable, Sequence

from keras_opt._backend import ops, sparse, tensors
from keras_opt._backend.sparse_rows import Rows
from keras_opt._kernels import formats
from keras_opt._kernels.parameter import Parameter
from keras_opt._kernels.reference.evaluation import evaluate_rows, table_numbers
from keras_opt._kernels.reference.step_values import StepValues
from keras_opt._kernels.rows import merged
from keras_opt._kernels.scalars import both, never, select
from keras_opt._kernels.update import Gradient, Update
from keras_opt._trace.row_trace import Phase, RowTrace
from keras_opt._trace.slots import RowSlot
from keras_opt._types import Flag, Tensor


def update_table(
    update: Update,
    parameter: Parameter,
    gradient: Gradient,
    scale_and_clip: Callable[[Tensor], Tensor],
    has_step: Flag,
    h: StepValues,
) -> None:
    if gradient is None or never(has_step) or parameter.size == 0:
        return
    table = _Table(update, parameter, h)
    table.sweep(Phase.BEFORE, has_step)
    if isinstance(gradient, Rows) and not gradient.is_aligned:
        rows = merged(gradient, parameter)
        table.change_rows(select(has_step, rows.ids, parameter.rows), scale_and_clip(rows.values))
    else:
        # No id repeats here. Sorting ids would also gather a table that is split over devices.
        values = gradient.values if isinstance(gradient, Rows) else gradient
        values = ops.reshape(values, (parameter.rows, parameter.width))
        if isinstance(gradient, Rows):
            is_touched = (gradient.ids > 0)[:, None]
        else:
            is_touched = ops.any(values != 0, axis=1, keepdims=True)
        table.change_all(both(has_step, is_touched), Phase.TOUCHED, scale_and_clip(values))
    table.sweep(Phase.AFTER, has_step)


class RowStep:
    """A table's trace with the numbers of one step. A Pallas kernel uses this too."""

    def __init__(self, update: Update, parameter: Parameter, h: StepValues) -> None:
        assert isinstance(update.formula, RowTrace)
        self.update, self.parameter, self.h = update, parameter, h
        self.phases, self.numbers = update.formula.phases, table_numbers(update.formula, h)

    def is_due(self, phase: Phase) -> Flag:
        return self.phases[phase] is not None and self.numbers[phase]

    def changed(
        self, phase: Phase, old: Sequence[Tensor], g: Tensor, positions: Callable[[], Tensor]
    ) -> list[Tensor]:
        """The new rows of the table and its slots, in their storage dtypes.

        A value that the phase does not change is returned as the same object.
        """
        parameter, rows = self.parameter, self.phases[phase]
        assert rows is not None
        widened, g = (ops.cast(x, parameter.wide_dtype) for x in (old[0], g))
        inputs = [widened, g, *old[1:], *self.numbers[len(Phase) :]]
        w, *slots = evaluate_rows(rows, inputs, self.h)
        if w is widened:
            return [old[0], *slots]
        noise = None
        if self.update.rounds_weights_stochastically(parameter):
            stream = formats.SWEEP_STREAM if phase == Phase.AFTER else formats.WEIGHTS_STREAM
            noise = formats.noise(self.h.index, self.h.t, stream, positions())
        return [formats.narrowed(w, parameter.dtype, noise), *slots]


class _Table:
    def __init__(self, update: Update, parameter: Parameter, h: StepValues) -> None:
        self.parameter, self.step = parameter, RowStep(update, parameter, h)
        self.variables = [parameter.variable, *parameter.slot_variables]
        self.widths = widths(parameter)

    def sweep(self, phase: Phase, has_step: Flag) -> None:
        is_due = both(has_step, self.step.is_due(phase))
        if not never(is_due):
            tensors.when(is_due, self.variables, lambda: self.change_all(True, phase, None))

    def change_all(self, is_touched: Flag, phase: Phase, g: Tensor | None) -> None:
        old = self._as_matrices([tensors.read(variable) for variable in self.variables])
        new = self._changed(phase, old, g, tensors.arange(self.parameter.rows, old[0]))
        for variable, before, after in zip(self.variables, old, new, strict=True):
            if after is not before:
                kept = select(is_touched, after, before)
                tensors.write(variable, ops.reshape(kept, tuple(variable.shape)))

    def change_rows(self, ids: Tensor, g: Tensor) -> None:
        old = self._as_matrices([sparse.read_rows(variable, ids) for variable in self.variables])
        new = self._changed(Phase.TOUCHED, old, g, ids)
        for variable, before, after in zip(self.variables, old, new, strict=True):
            if after is not before:
                sparse.write_rows(variable, ids, ops.reshape(after, (-1, *variable.shape[1:])))

    def _as_matrices(self, values: list[Tensor]) -> list[Tensor]:
        return [ops.reshape(x, (-1, width)) for x, width in zip(values, self.widths, strict=True)]

    def _changed(
        self, phase: Phase, old: list[Tensor], g: Tensor | None, ids: Tensor
    ) -> list[Tensor]:
        rows, width = self.step.phases[phase], self.parameter.width
        half = width // 2 if rows and rows.is_on_halves else 0

        def positions() -> Tensor:
            return formats.row_positions(ids, width)[:, half:]

        if not half:
            return self.step.changed(phase, old, old[0] if g is None else g, positions)
        first, second = old[0][:, :half], old[0][:, half:]
        second, *slots = self.step.changed(phase, [second, *old[1:]], first, positions)
        return [ops.concatenate([first, second], axis=1), *slots]


def widths(parameter: Parameter) -> list[int]:
    """The row width of the table, followed by that of each slot."""
    slots = (1 if isinstance(each.slot, RowSlot) else parameter.width for each in parameter.slots)
    return [parameter.width, *slots]
