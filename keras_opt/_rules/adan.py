"""Adan, which estimates Nesterov momentum from the change in the gradient."""

from keras_opt._optimizer import LearningRate, Rule, argument, saved_as
from keras_opt._trace import Slot, SlotValues, StepInfo, Value, ops


@saved_as("Adan")
class Adan(Rule):
    """Adaptive Nesterov momentum. Matches its authors' code.

        x = g - last;  last = g                 x = 0 at the first update
        m = beta_1 * m + (1 - beta_1) * g
        e = beta_2 * e + (1 - beta_2) * x
        n = beta_3 * n + (1 - beta_3) * (g + beta_2 * x)^2
        u = (m / c1 + beta_2 * e / c2) / (sqrt(n / c3) + epsilon)       ci = 1 - beta_i^t
        w = (w - rate * u) / (1 + rate * weight_decay)

    `optax.adan` multiplies `x` and `e` by `1 - beta_2` instead of `beta_2`, so the two agree only
    at `beta_2=0.5`.

    >>> w = keras.Variable([1.0, 2.0])
    >>> ko.Adan(0.25).apply([np.array([3.0, -3.0])], [w])
    >>> w.numpy().astype(float).round(4).tolist()
    [0.75, 2.25]

    Args:
        learning_rate: A number, a schedule, or a callable of no arguments.
        beta_1: The decay of the mean gradient.
        beta_2: The decay of `e`, the mean change in the gradient.
        beta_3: The decay of the second moment.
        epsilon: Added to the square root of the bias-corrected second moment.
        weight_decay: Decoupled weight decay, as in AdamW.
        no_prox: Whether to decay as AdamW does, by `w -= rate * weight_decay * w` before the step.
        state_dtype: How `m`, `e` and `n` are stored: "float32", "bfloat16" or "int8".
        master_weights: Whether to keep a float32 master copy of each 16-bit variable.
        **kwargs: The arguments that all rules share, such as `groups` and `global_clipnorm`.

    State:
        16 bytes per parameter. `last` takes 4 of them, whatever `state_dtype` is.

    Reference:
        Xie et al., "Adan: Adaptive Nesterov Momentum Algorithm" (2022).
    """

    learning_rate: LearningRate = argument(1e-3)
    beta_1: float = argument(0.98, "[0, 1)")
    beta_2: float = argument(0.92, "[0, 1)")
    beta_3: float = argument(0.99, "[0, 1)")
    epsilon: float = argument(1e-8)
    weight_decay: float = argument(0.0)
    no_prox: bool = argument(False)

    def slots(self, shape: tuple[int, ...]) -> dict[str, Slot]:
        signed = Slot(small="signed")
        return {"m": signed, "e": signed, "n": Slot(small="positive"), "last": Slot()}

    def update(self, w: Value, g: Value, s: SlotValues, h: StepInfo) -> Value:
        x, s.last = ops.where(h.t == 1, 0, g - s.last), g
        s.m = self.beta_1 * s.m + (1 - self.beta_1) * g
        s.e = self.beta_2 * s.e + (1 - self.beta_2) * x
        s.n = self.beta_3 * s.n + (1 - self.beta_3) * (g + self.beta_2 * x) ** 2
        c1, c2, c3 = map(h.bias_correction, (self.beta_1, self.beta_2, self.beta_3))
        momentum, root_c3 = 1 / c1 * s.m + self.beta_2 / c2 * s.e, ops.sqrt(c3)
        step = h.rate * root_c3 * momentum / (ops.sqrt(s.n) + self.epsilon * root_c3)
        if self.no_prox or not h.decay:
            return w - h.rate * h.decay * w - step
        return (w - step) / (1 + h.rate * h.decay)
