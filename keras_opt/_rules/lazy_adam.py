"""Adam on the touched rows only."""

from keras_opt._optimizer import LearningRate, RowRule, argument, saved_as
from keras_opt._rules.adam import track_moments
from keras_opt._trace import Slot, SlotValues, StepInfo, Value, ops


@saved_as("LazyAdam")
class LazyAdam(RowRule):
    """Adam that leaves untouched rows and their moments alone, as `torch.optim.SparseAdam` does.

    On each touched row, where `t` counts the updates of the whole variable, not of the row:

        m = beta_1 * m + (1 - beta_1) * g
        v = beta_2 * v + (1 - beta_2) * g * g
        w -= rate * sqrt(1 - beta_2^t) / (1 - beta_1^t) * m / (sqrt(v) + epsilon)

    >>> table = keras.Variable(np.zeros((3, 1), "float32"))
    >>> ko.LazyAdam(0.5).apply([ko.SparseRows([1], [[2.0]])], [table])
    >>> table.numpy().round(4).tolist()
    [[0.0], [-0.5], [0.0]]

    Args:
        learning_rate: A number, a schedule, or a callable of no arguments.
        beta_1: The decay of the first moment.
        beta_2: The decay of the second moment.
        epsilon: Added to the square root of the second moment, before the bias correction.
        stochastic_rounding: Whether a 16-bit table is rounded stochastically, so that small updates
            add up, or to nearest.
        **kwargs: The arguments that all rules share, such as `groups` and `global_clipnorm`.
            `weight_decay` is not supported.

    State:
        8 bytes per parameter.
    """

    learning_rate: LearningRate = argument(1e-3)
    beta_1: float = argument(0.9, "[0, 1)")
    beta_2: float = argument(0.999, "[0, 1)")
    epsilon: float = argument(1e-8)
    stochastic_rounding: bool = argument(True)

    def _check_combination(self) -> None:
        super()._check_combination()
        if self.weight_decay or any(group.options.get("weight_decay") for group in self.groups):
            raise ValueError(
                "LazyAdam has no `weight_decay`, as an argument or in a group. "
                "Leave it out, or use PartialRowwiseAdam."
            )

    def _slots(self) -> dict[str, Slot]:
        return {"m": Slot(), "v": Slot()}

    def _update(self, w: Value, g: Value, s: SlotValues, h: StepInfo) -> Value:
        track_moments(s, g, self.beta_1, self.beta_2)
        step = h.rate * ops.sqrt(h.bias_correction(self.beta_2)) / h.bias_correction(self.beta_1)
        return w - step * s.m / (ops.sqrt(s.v) + self.epsilon)
