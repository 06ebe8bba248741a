"""Adam with one second moment per row."""

import keras

from keras_opt._backend import ops
from keras_opt._base.arguments import argument
from keras_opt._base.row_rule import RowRule
from keras_opt._kernels.row_formula import HandwrittenKernel, RowFormula, RowState
from keras_opt._kernels.slots import RowSlot, Slot
from keras_opt._kernels.step_values import StepValues
from keras_opt._types import LearningRate, Tensor


@keras.saving.register_keras_serializable("keras_opt")
class PartialRowwiseAdam(RowRule):
    """FBGEMM's Adam for tables: a first moment per element, a second per row.

    On each touched row, with `t` the variable's count of updates:

        m = beta_1 * m + (1 - beta_1) * g
        v = beta_2 * v + (1 - beta_2) * mean(g * g)
        w -= rate * (m / (1 - beta_1^t) / (sqrt(v / (1 - beta_2^t)) + epsilon) + weight_decay * w)

    >>> table = keras.Variable(np.zeros((2, 2), "float32"))
    >>> ko.PartialRowwiseAdam(0.5).apply([ko.SparseRows([1], [[2.0, -2.0]])], [table])
    >>> table.numpy().round(4).tolist()
    [[0.0, 0.0], [-0.5, 0.5]]

    Args:
        learning_rate: A number, a schedule, or a callable of no arguments.
        beta_1: The decay of the first moment.
        beta_2: The decay of the second moment.
        epsilon: Added to the root of the corrected second moment.
        weight_decay: The decay of the touched rows.
        stochastic_rounding: Whether a 16-bit table is rounded stochastically, or to nearest.
        **kwargs: `groups`, and Keras's own optimizer arguments.

    State:
        4 bytes a parameter and 4 a row.
    """

    learning_rate: LearningRate = argument(0.01)
    beta_1: float = argument(0.9, "[0, 1)")
    beta_2: float = argument(0.999, "[0, 1)")
    epsilon: float = argument(1e-8)
    weight_decay: float = argument(0.0)
    stochastic_rounding: bool = argument(True)

    def _update(
        self, w: Tensor, g: Tensor, state: RowState, h: StepValues
    ) -> tuple[Tensor, RowState]:
        m, v = state
        m = self.beta_1 * m + (1 - self.beta_1) * g
        v = self.beta_2 * v + (1 - self.beta_2) * h.row_mean(g * g)
        c1, c2 = h.bias_correction(self.beta_1), h.bias_correction(self.beta_2)
        change = h.rate / c1 / (ops.sqrt(v / c2) + self.epsilon) * m
        if h.decay:
            change = change + h.rate * h.decay * w
        return w - change, (m, v)

    def _row_formula(self) -> RowFormula:
        kernel = HandwrittenKernel("partial_rowwise_adam", (self.beta_1, self.beta_2, self.epsilon))
        return RowFormula(kernel, self._update, {"m": Slot(), "v": RowSlot()})
