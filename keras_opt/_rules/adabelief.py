"""AdaBelief, which scales the step by how far the gradient strays from its mean."""

from keras_opt._optimizer import LearningRate, Rule, argument, saved_as
from keras_opt._trace import Slot, SlotValues, StepInfo, Value, ops


@saved_as("AdaBelief")
class AdaBelief(Rule):
    """Adam with the gradient's variance in place of its square. Matches `optax.adabelief`.

        m = beta_1 * m + (1 - beta_1) * g
        s = beta_2 * s + (1 - beta_2) * (g - m)^2 + epsilon_root
        u = (m / (1 - beta_1^t)) / (sqrt(s / (1 - beta_2^t)) + epsilon)
        w -= rate * (u + weight_decay * w)

    A constant gradient drives `s` toward 0, which makes the step much larger than the learning
    rate. The authors' package uses one `eps` for both `epsilon` and `epsilon_root`, and by default
    adds RAdam's rectifier.

    >>> w = keras.Variable([1.0, 2.0])
    >>> ko.AdaBelief(0.225).apply([np.array([3.0, -3.0])], [w])
    >>> w.numpy().astype(float).round(4).tolist()
    [0.75, 2.25]

    Args:
        learning_rate: A number, a schedule, or a callable of no arguments.
        beta_1: The decay of the mean.
        beta_2: The decay of the variance.
        epsilon: Added to the square root of the bias-corrected variance.
        epsilon_root: Added to the variance in every update.
        weight_decay: Decoupled weight decay, as in AdamW.
        state_dtype: How `m` and `s` are stored: "float32", "bfloat16" or "int8".
        master_weights: Whether to keep a float32 master copy of each 16-bit variable.
        **kwargs: The arguments that all rules share, such as `groups` and `global_clipnorm`.

    State:
        8 bytes per parameter.

    Reference:
        Zhuang et al., "AdaBelief Optimizer" (2020).
    """

    learning_rate: LearningRate = argument(1e-3)
    beta_1: float = argument(0.9, "[0, 1)")
    beta_2: float = argument(0.999, "[0, 1)")
    epsilon: float = argument(1e-16)
    epsilon_root: float = argument(1e-16)
    weight_decay: float = argument(0.0)

    def slots(self, shape: tuple[int, ...]) -> dict[str, Slot]:
        return {"m": Slot(small="signed"), "s": Slot(small="positive")}

    def update(self, w: Value, g: Value, s: SlotValues, h: StepInfo) -> Value:
        s.m = self.beta_1 * s.m + (1 - self.beta_1) * g
        s.s = self.beta_2 * s.s + (1 - self.beta_2) * (g - s.m) ** 2 + self.epsilon_root
        c1, root_c2 = h.bias_correction(self.beta_1), ops.sqrt(h.bias_correction(self.beta_2))
        step = h.rate / c1 * root_c2 * s.m / (ops.sqrt(s.s) + self.epsilon * root_c2)
        return w - h.rate * h.decay * w - step
