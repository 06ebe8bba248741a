"""Adagrad with an accumulator for each element."""

from keras_opt._optimizer import LearningRate, Rule, argument, keyword_only, saved_as
from keras_opt._rules.adam import decayed
from keras_opt._trace import Slot, SlotValues, StepInfo, Value, ops


@saved_as("FusedAdagrad")
class FusedAdagrad(Rule):
    """Adagrad with an accumulator `s` for each element. Matches `torch.optim.Adagrad`.

        g += weight_decay * w
        s += g * g
        w -= rate / (1 + (t - 1) * learning_rate_decay) * g / (sqrt(s) + epsilon)

    Keras's Adagrad adds `epsilon` inside the square root. For embedding tables, see
    `RowwiseAdagrad`.

    >>> w = keras.Variable([1.0, 2.0])
    >>> ko.FusedAdagrad(0.25).apply([np.array([3.0, -3.0])], [w])
    >>> w.numpy().astype(float).round(4).tolist()
    [0.75, 2.25]

    Args:
        learning_rate: A number, a schedule, or a callable of no arguments.
        learning_rate_decay: How fast the learning rate falls with the variable's update count `t`.
        initial_accumulator_value: The initial value of `s`.
        epsilon: Added to the square root of the accumulator.
        weight_decay: L2 weight decay: `weight_decay * w` is added to the gradient.
        state_dtype: How `s` is stored: "float32", "bfloat16" or "int8".
        master_weights: Whether to keep a float32 master copy of each 16-bit variable.
        decoupled_weight_decay: Whether to apply the decay as Keras does, by
            `w -= rate * weight_decay * w`, instead of adding it to the gradient.
        **kwargs: The arguments that all rules share, such as `groups` and `global_clipnorm`.

    State:
        4 bytes per parameter.

    Reference:
        Duchi et al., "Adaptive Subgradient Methods for Online Learning" (2011).
    """

    learning_rate: LearningRate = argument(1e-2)
    learning_rate_decay: float = argument(0.0)
    initial_accumulator_value: float = argument(0.0, fixed=True)
    epsilon: float = argument(1e-10)
    weight_decay: float = argument(0.0)
    decoupled_weight_decay: bool = keyword_only(argument(False))

    def slots(self, shape: tuple[int, ...]) -> dict[str, Slot]:
        return {"s": Slot(small="positive", start=self.initial_accumulator_value)}

    def update(self, w: Value, g: Value, s: SlotValues, h: StepInfo) -> Value:
        w, g = decayed(w, g, h, self.decoupled_weight_decay)
        return adagrad_update(w, g, s, h, self.learning_rate_decay, self.epsilon)


def adagrad_update(
    w: Value, g: Value, s: SlotValues, h: StepInfo, learning_rate_decay: float, epsilon: float
) -> Value:
    s.s = s.s + g * g
    rate = h.rate / (1 + (h.t - 1) * learning_rate_decay)
    return w - rate * g / (ops.sqrt(s.s) + epsilon)
