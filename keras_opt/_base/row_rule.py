"""The base of the row-wise rules, which change only the rows that a gradient touches."""

from keras_opt._base.base_rule import BaseRule, Storage
from keras_opt._kernels.row_formula import RowFormula
from keras_opt._kernels.slots import RowSlot, Slot


class RowRule(BaseRule):
    """A subclass declares its arguments and gives a `RowFormula`, which names its twin in C++."""

    _is_row_wise = True

    def _row_formula(self) -> RowFormula:
        raise NotImplementedError

    def _formula(self, shape: tuple[int, ...], has_decay: bool) -> RowFormula:
        return self._row_formula()

    def _storage(self, shape: tuple[int, ...]) -> Storage:
        # No master, which would triple the size of a 16-bit table.
        is_stochastic = "stochastic_rounding" in self._arguments and self.stochastic_rounding
        return Storage(self._row_formula().slots, rounds_stochastically=is_stochastic)

    def _slot_category(self, name: str, slot: Slot) -> str:
        if isinstance(slot, RowSlot) and slot.is_count:
            return "row clocks"
        return "slow weights" if name == "slow" else "moments"
