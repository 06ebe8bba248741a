"""LAMB, which gives each variable a step in proportion to its norm."""

from keras_opt._optimizer import LearningRate, Rule, argument, saved_as
from keras_opt._rules.adam import adam_slots, adam_step, track_moments
from keras_opt._trace import Slot, SlotValues, StepInfo, Value, ops


@saved_as("FusedLamb")
class FusedLamb(Rule):
    """LAMB, an Adam variant for very large batches. Matches `optax.lamb`.

        m = beta_1 * m + (1 - beta_1) * g
        v = beta_2 * v + (1 - beta_2) * g * g
        u = (m / (1 - beta_1^t)) / (sqrt(v / (1 - beta_2^t)) + epsilon) + weight_decay * w
        w -= rate * u * norm(w) / norm(u)       or rate * u, if a norm is 0

    The trust ratio `norm(w) / norm(u)` applies to every variable, so a bias that starts at 0 takes
    one full step and then very small ones. Keras's `Lamb` leaves the weight decay out of `u`.

    >>> w = keras.Variable([3.0, 4.0])
    >>> ko.FusedLamb(0.25).apply([np.array([0.0, 2.0])], [w])
    >>> w.numpy().round(4).tolist()
    [3.0, 2.75]

    Args:
        learning_rate: A number, a schedule, or a callable of no arguments.
        beta_1: The decay of the first moment.
        beta_2: The decay of the second moment.
        epsilon: Added to the square root of the bias-corrected second moment.
        weight_decay: The weight decay, which is added to the update `u`.
        state_dtype: How the moments are stored: "float32", "bfloat16" or "int8".
        master_weights: Whether to keep a float32 master copy of each 16-bit variable.
        **kwargs: The arguments that all rules share, such as `groups` and `global_clipnorm`.

    State:
        8 bytes per parameter.

    Reference:
        You et al., "Large Batch Optimization for Deep Learning" (2020).
    """

    learning_rate: LearningRate = argument(1e-3)
    beta_1: float = argument(0.9, "[0, 1)")
    beta_2: float = argument(0.999, "[0, 1)")
    epsilon: float = argument(1e-6)
    weight_decay: float = argument(0.0)

    def slots(self, shape: tuple[int, ...]) -> dict[str, Slot]:
        return adam_slots()

    def update(self, w: Value, g: Value, s: SlotValues, h: StepInfo) -> Value:
        u = adam_direction(g, s, h, self.beta_1, self.beta_2, self.epsilon) + h.decay * w
        return w - h.rate * trust_ratio(w, u) * u


def adam_direction(
    g: Value, s: SlotValues, h: StepInfo, beta_1: float, beta_2: float, epsilon: float
) -> Value:
    track_moments(s, g, beta_1, beta_2)
    return adam_step(1.0, s.m, s.v, h.bias_correction(beta_1), h.bias_correction(beta_2), epsilon)


def trust_ratio(w: Value, u: Value) -> Value:
    size, length = ops.norm(w), ops.norm(u)
    return ops.where((size == 0) | (length == 0), 1.0, size / length)
