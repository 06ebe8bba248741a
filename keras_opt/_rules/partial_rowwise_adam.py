"""Adam with one second moment per row."""

from keras_opt._optimizer import LearningRate, RowRule, argument, saved_as
from keras_opt._trace import RowSlot, Slot, SlotValues, StepInfo, Value, ops


@saved_as("PartialRowwiseAdam")
class PartialRowwiseAdam(RowRule):
    """FBGEMM's Adam for tables, with a first moment per element and a second moment per row.

    On each touched row, where `t` counts the updates of the whole variable:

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
        epsilon: Added to the square root of the bias-corrected second moment.
        weight_decay: The weight decay. Only touched rows are decayed.
        stochastic_rounding: Whether to round a 16-bit table stochastically instead of to nearest.
        **kwargs: The arguments that all rules share, such as `groups` and `global_clipnorm`.

    State:
        4 bytes per parameter and 4 per row.
    """

    learning_rate: LearningRate = argument(0.01)
    beta_1: float = argument(0.9, "[0, 1)")
    beta_2: float = argument(0.999, "[0, 1)")
    epsilon: float = argument(1e-8)
    weight_decay: float = argument(0.0)
    stochastic_rounding: bool = argument(True)

    def _slots(self) -> dict[str, Slot]:
        return {"m": Slot(), "v": RowSlot()}

    def _update(self, w: Value, g: Value, s: SlotValues, h: StepInfo) -> Value:
        s.m = self.beta_1 * s.m + (1 - self.beta_1) * g
        s.v = self.beta_2 * s.v + (1 - self.beta_2) * ops.mean(g * g)
        c1, c2 = h.bias_correction(self.beta_1), h.bias_correction(self.beta_2)
        step = h.rate / c1 / (ops.sqrt(s.v / c2) + self.epsilon)
        return w - (step * s.m + h.rate * h.decay * w)
