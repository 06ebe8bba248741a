"""Rectified Adam, which needs no warm-up."""

import math

from keras_opt._optimizer import LearningRate, Rule, argument, saved_as
from keras_opt._rules.adam import decayed
from keras_opt._trace import Slot, SlotValues, StepInfo, Value, ops
from keras_opt._trace.tracer import log_of
from keras_opt._trace.values import Operand


@saved_as("RAdam")
class RAdam(Rule):
    """Rectified Adam, which has a built-in warm-up. Matches `torch.optim.RAdam`.

    `p` is the effective number of gradients that `v` averages, and `P` is its limit. While `p` is
    at most 5, `v` is too noisy to use, so the step is plain momentum and scales with the gradient.

        g += weight_decay * w                   unless decoupled_weight_decay
        m = beta_1 * m + (1 - beta_1) * g
        v = beta_2 * v + (1 - beta_2) * g * g
        P = 2 / (1 - beta_2) - 1
        p = P - 2 * t * beta_2^t / (1 - beta_2^t)
        r = sqrt((p - 4) * (p - 2) * P / ((P - 4) * (P - 2) * p))
        u = r * sqrt(1 - beta_2^t) / (sqrt(v) + epsilon) if p > 5 else 1
        w -= rate * weight_decay * w            if decoupled_weight_decay
        w -= rate * m / (1 - beta_1^t) * u

    >>> w = keras.Variable([1.0, 2.0])
    >>> ko.RAdam(0.25).apply([np.array([3.0, -3.0])], [w])
    >>> w.numpy().astype(float).round(4).tolist()
    [0.25, 2.75]

    Args:
        learning_rate: A number, a schedule, or a callable of no arguments.
        beta_1: The decay of the first moment.
        beta_2: The decay of the second moment.
        epsilon: Added to the square root of the second moment, before the bias correction.
        weight_decay: The strength of the weight decay.
        decoupled_weight_decay: Whether the weight decay is decoupled (AdamW) or added to the
            gradient (L2).
        state_dtype: How the moments are stored: "float32", "bfloat16" or "int8".
        master_weights: Whether to keep a float32 master copy of each 16-bit variable.
        **kwargs: The arguments that all rules share, such as `groups` and `global_clipnorm`.

    State:
        8 bytes per parameter.

    Reference:
        Liu et al., "On the Variance of the Adaptive Learning Rate and Beyond" (2020).
    """

    learning_rate: LearningRate = argument(1e-3)
    beta_1: float = argument(0.9, "[0, 1)")
    beta_2: float = argument(0.999, "[0, 1)")
    epsilon: float = argument(1e-8)
    weight_decay: float = argument(0.0)
    decoupled_weight_decay: bool = argument(False)

    def slots(self, shape: tuple[int, ...]) -> dict[str, Slot]:
        return {"m": Slot(small="signed"), "v": Slot(small="positive")}

    def update(self, w: Value, g: Value, s: SlotValues, h: StepInfo) -> Value:
        w, g = decayed(w, g, h, self.decoupled_weight_decay)
        s.m = self.beta_1 * s.m + (1 - self.beta_1) * g
        s.v = self.beta_2 * s.v + (1 - self.beta_2) * g * g
        c1, c2 = h.bias_correction(self.beta_1), h.bias_correction(self.beta_2)
        limit = 2 / (1 - self.beta_2) - 1
        p = _effective_count(self.beta_2, limit, h.t)
        r = ops.sqrt(abs((p - 4) * (p - 2) * limit / ((limit - 4) * (limit - 2) * p)))
        u = ops.where(p > 5, r * ops.sqrt(c2) / (ops.sqrt(s.v) + self.epsilon), 1)
        return w - h.rate / c1 * s.m * u


def _effective_count(beta: Operand, limit: Operand, t: Value) -> Value:
    """`limit - 2 * t * beta^t / (1 - beta^t)`, in a form that float32 can compute.

    Computed directly, it is a small difference of large numbers, and is off by 1 at a beta of
    0.9999. Substituting `beta = exp(-k)` lets the large parts cancel in Python's doubles. The rest
    is `1 - x / expm1(x)`, which is computed from its Taylor series for a small `x`.
    """
    k = -(log_of(beta) if isinstance(beta, Value) else math.log(max(beta, 1e-300)))
    x = k * t
    series = x / 2 - x**2 / 12 + x**4 / 720 - x**6 / 30240 + x**8 / 1209600
    return (limit - 2 / k) + 2 / k * ops.where(x < 0.25, series, 1 - x / ops.expm1(x))
