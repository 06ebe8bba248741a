"""LAMB, which gives each variable a step in proportion to its norm."""

import keras

from keras_opt._base.rule import (
    LearningRate,
    Rule,
    Slot,
    SlotValues,
    StepInfo,
    Value,
    argument,
    ops,
)
from keras_opt._rules.adam import adam_step, track_moments


@keras.saving.register_keras_serializable("keras_opt")
class FusedLamb(Rule):
    """LAMB, with the numbers of `optax.lamb`. It is made for very large batches.

        m = beta_1 * m + (1 - beta_1) * g
        v = beta_2 * v + (1 - beta_2) * g * g
        u = (m / (1 - beta_1^t)) / (sqrt(v / (1 - beta_2^t)) + epsilon) + weight_decay * w
        w -= rate * u * norm(w) / norm(u)       or rate * u, if a norm is 0

    The ratio holds for every variable, so a bias that starts at 0 takes one full step and then
    very small ones. Keras's own `Lamb` leaves the decay out of `u`.

    >>> w = keras.Variable([3.0, 4.0])
    >>> ko.FusedLamb(0.25).apply([np.array([0.0, 2.0])], [w])
    >>> w.numpy().round(4).tolist()
    [3.0, 2.75]

    Args:
        learning_rate: A number, a schedule, or a callable of no arguments.
        beta_1: The decay of the first moment.
        beta_2: The decay of the second moment.
        epsilon: Added to the root of the corrected second moment.
        weight_decay: The decay of the weights, as a part of `u`.
        state_dtype: How the moments are stored: "float32", "bfloat16" or "int8".
        master_weights: Whether a 16-bit variable has a float32 master.
        **kwargs: `groups`, and Keras's own optimizer arguments.

    State:
        8 bytes a parameter.

    Reference:
        You et al., "Large Batch Optimization for Deep Learning" (2020).
    """

    learning_rate: LearningRate = argument(1e-3)
    beta_1: float = argument(0.9, "[0, 1)")
    beta_2: float = argument(0.999, "[0, 1)")
    epsilon: float = argument(1e-6)

    def slots(self, shape: tuple[int, ...]) -> dict[str, Slot]:
        return {"m": Slot(small="signed"), "v": Slot(small="positive")}

    def update(self, w: Value, g: Value, s: SlotValues, h: StepInfo) -> Value:
        track_moments(s, g, self.beta_1, self.beta_2)
        c1, c2 = h.bias_correction(self.beta_1), h.bias_correction(self.beta_2)
        u = adam_step(1.0, s.m, s.v, c1, c2, self.epsilon) + h.decay * w
        size, length = ops.norm(w), ops.norm(u)
        return w - h.rate * ops.where((size == 0) | (length == 0), 1.0, size / length) * u
