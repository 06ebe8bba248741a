"""The base of the row-wise rules, which change only the rows that a gradient touches."""

from collections.abc import Mapping

from keras_opt._optimizer.base_rule import BaseRule, Storage
from keras_opt._trace.row_trace import RowTrace, Sweep, trace_rows
from keras_opt._trace.slots import Slot
from keras_opt._trace.tracer import SlotValues, StepInfo
from keras_opt._trace.values import Decay, Shape, Value


class RowRule(BaseRule):
    """Like a dense rule, but `w` and `g` are one row, and the sums of `ops` are over that row."""

    def _slots(self) -> Mapping[str, Slot]:
        raise NotImplementedError

    def _update(self, w: Value, g: Value, s: SlotValues, h: StepInfo) -> Value:
        raise NotImplementedError

    def _sweep_before(self) -> Sweep | None:
        return None

    def _sweep_after(self) -> Sweep | None:
        return None

    def _formula(self, shape: Shape, has_decay: bool | Decay) -> RowTrace:
        before, after = self._sweep_before(), self._sweep_after()
        return trace_rows(self._update, self._slots(), has_decay, before, after)

    def _storage(self, shape: Shape) -> Storage:
        # No master, which would triple the size of a 16-bit table.
        is_stochastic = "stochastic_rounding" in self._arguments and self.stochastic_rounding
        return Storage(self._slots(), rounds_stochastically=is_stochastic, is_row_wise=True)
