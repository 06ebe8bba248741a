"""Gradient descent on the touched rows only."""

from keras_opt._optimizer import LearningRate, RowRule, argument, saved_as
from keras_opt._trace import Slot, SlotValues, StepInfo, Value


@saved_as("SparseSGD")
class SparseSGD(RowRule):
    """`torch.optim.SGD` without momentum, for tables.

    On each touched row:

        w -= rate * (g + weight_decay * w)

    >>> table = keras.Variable(np.zeros((2, 1), "float32"))
    >>> ko.SparseSGD(0.5).apply([ko.SparseRows([1], [[2.0]])], [table])
    >>> table.numpy().tolist()
    [[0.0], [-1.0]]

    Args:
        learning_rate: A number, a schedule, or a callable of no arguments.
        weight_decay: L2 weight decay: `weight_decay * w` is added to a touched row's gradient.
        stochastic_rounding: Whether to round a 16-bit table stochastically instead of to nearest.
        **kwargs: The arguments that all rules share, such as `groups` and `global_clipnorm`.

    State:
        None.
    """

    learning_rate: LearningRate = argument(1e-3)
    weight_decay: float = argument(0.0)
    stochastic_rounding: bool = argument(True)

    def _slots(self) -> dict[str, Slot]:
        return {}

    def _update(self, w: Value, g: Value, s: SlotValues, h: StepInfo) -> Value:
        return w - h.rate * (g + h.decay * w)
