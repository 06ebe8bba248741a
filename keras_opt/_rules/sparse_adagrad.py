"""Adagrad on the touched rows only, with an accumulator for each element."""

from keras_opt._optimizer import LearningRate, RowRule, argument, saved_as
from keras_opt._rules.adagrad import adagrad_update
from keras_opt._trace import Slot, SlotValues, StepInfo, Value


@saved_as("SparseAdagrad")
class SparseAdagrad(RowRule):
    """`torch.optim.Adagrad` for tables. `RowwiseAdagrad` needs far less state.

    On each touched row, where `t` counts the updates of the whole variable, not of the row:

        g += weight_decay * w
        s += g * g
        w -= rate / (1 + (t - 1) * learning_rate_decay) * g / (sqrt(s) + epsilon)

    >>> table = keras.Variable(np.zeros((2, 1), "float32"))
    >>> ko.SparseAdagrad(0.5).apply([ko.SparseRows([1], [[2.0]])], [table])
    >>> table.numpy().tolist()
    [[0.0], [-0.5]]

    Args:
        learning_rate: A number, a schedule, or a callable of no arguments.
        learning_rate_decay: How fast the learning rate falls with the variable's update count `t`.
        initial_accumulator_value: The initial value of `s`.
        epsilon: Added to the square root of the accumulator.
        weight_decay: L2 weight decay: `weight_decay * w` is added to a touched row's gradient.
        stochastic_rounding: Whether to round a 16-bit table stochastically instead of to nearest.
        **kwargs: The arguments that all rules share, such as `groups` and `global_clipnorm`.

    State:
        4 bytes per parameter.
    """

    learning_rate: LearningRate = argument(1e-2)
    learning_rate_decay: float = argument(0.0)
    initial_accumulator_value: float = argument(0.0, fixed=True)
    epsilon: float = argument(1e-10)
    weight_decay: float = argument(0.0)
    stochastic_rounding: bool = argument(True)

    def _slots(self) -> dict[str, Slot]:
        return {"s": Slot(start=self.initial_accumulator_value)}

    def _update(self, w: Value, g: Value, s: SlotValues, h: StepInfo) -> Value:
        return adagrad_update(w, g + h.decay * w, s, h, self.learning_rate_decay, self.epsilon)
