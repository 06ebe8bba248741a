"""Adam with one second moment per row."""

from typing import Any

import keras

from keras_opt import _checks
from keras_opt._backend import ops
from keras_opt._core.passes import Formula, Hyper, Slot, State
from keras_opt._keras import Tensor
from keras_opt._rules.adam import AdamRule


@keras.saving.register_keras_serializable("keras_opt")
class PartialRowwiseAdam(AdamRule):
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

    _kind = "PartialRowwiseAdam"

    def __init__(
        self,
        learning_rate: Any = 0.01,
        beta_1: float = 0.9,
        beta_2: float = 0.999,
        epsilon: float = 1e-8,
        weight_decay: float | None = 0.0,
        stochastic_rounding: bool = True,
        **kwargs: Any,
    ) -> None:
        super().__init__(learning_rate, weight_decay, **kwargs)
        self._set_adam_arguments(beta_1, beta_2, epsilon)
        self.stochastic_rounding = _checks.flag("stochastic_rounding", stochastic_rounding)

    def _update(self, w: Tensor, g: Tensor, state: State, h: Hyper) -> tuple[Tensor, State]:
        m, v = state
        m = self.beta_1 * m + (1 - self.beta_1) * g
        v = self.beta_2 * v + (1 - self.beta_2) * h.row_mean(g * g)
        c1, c2 = h.bias_correction(self.beta_1), h.bias_correction(self.beta_2)
        change = h.rate / c1 / (ops.sqrt(v / c2) + self.epsilon) * m
        if h.decay:
            change = change + h.rate * h.decay * w
        return w - change, (m, v)

    def _formula(self) -> Formula:
        return Formula(
            "partial_rowwise_adam",
            self._update,
            (self.beta_1, self.beta_2, self.epsilon),
            (Slot("m"), Slot("v", per="row")),
            is_row_wise=True,
            dithers=self.stochastic_rounding,
        )

    def _rule_config(self) -> dict[str, Any]:
        return {**super()._rule_config(), "stochastic_rounding": self.stochastic_rounding}
