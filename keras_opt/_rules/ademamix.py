"""AdEMAMix, which adds a very slow momentum to Adam."""

from keras_opt._optimizer import LearningRate, Rule, argument, saved_as
from keras_opt._trace import Slot, SlotValues, StepInfo, Value, ops
from keras_opt._trace.tracer import log_of
from keras_opt._trace.values import Operand


@saved_as("AdEMAMix")
class AdEMAMix(Rule):
    """Adam with a second, slow momentum `s`. Matches `optax.contrib.ademamix`.

        m = beta_1 * m + (1 - beta_1) * g
        v = beta_2 * v + (1 - beta_2) * g * g
        s = beta_3 * s + (1 - beta_3) * g
        u = (m / (1 - beta_1^t) + alpha * s) / (sqrt(v / (1 - beta_2^t)) + epsilon)
        w -= rate * (u + weight_decay * w)

    The warm-ups of `alpha` and `beta_3` follow the paper, whose authors advise setting both to the
    length of the whole run.

    >>> w = keras.Variable([1.0, 2.0])
    >>> ko.AdEMAMix(0.25, alpha=0.0).apply([np.array([3.0, -3.0])], [w])
    >>> w.numpy().astype(float).round(4).tolist()
    [0.75, 2.25]

    Args:
        learning_rate: A number, a schedule, or a callable of no arguments.
        beta_1: The decay of the first moment.
        beta_2: The decay of the second moment.
        beta_3: The decay of the slow momentum.
        alpha: The weight of the slow momentum.
        epsilon: Added to the square root of the bias-corrected second moment.
        weight_decay: Decoupled weight decay, as in AdamW.
        alpha_warmup_steps: The number of updates over which `alpha` rises linearly from 0.
        beta_3_warmup_steps: The number of updates over which the half-life of `s` grows linearly,
            from that of `beta_1` to that of `beta_3`.
        state_dtype: How `m` and `v` are stored: "float32", "bfloat16" or "int8".
        master_weights: Whether to keep a float32 master copy of each 16-bit variable.
        **kwargs: The arguments that all rules share, such as `groups` and `global_clipnorm`.

    State:
        12 bytes per parameter. `s` takes 4 of them whatever `state_dtype` is, because it changes
        too slowly to survive rounding to fewer bits.

    Reference:
        Pagliardini et al., "The AdEMAMix Optimizer: Better, Faster, Older" (2024).
    """

    learning_rate: LearningRate = argument(1e-3)
    beta_1: float = argument(0.9, "[0, 1)")
    beta_2: float = argument(0.999, "[0, 1)")
    beta_3: float = argument(0.9999, "[0, 1)")
    alpha: float = argument(5.0)
    epsilon: float = argument(1e-8)
    weight_decay: float = argument(0.0)
    alpha_warmup_steps: int = argument(0)
    beta_3_warmup_steps: int = argument(0)

    def slots(self, shape: tuple[int, ...]) -> dict[str, Slot]:
        return {"m": Slot(small="signed"), "v": Slot(small="positive"), "s": Slot()}

    def update(self, w: Value, g: Value, s: SlotValues, h: StepInfo) -> Value:
        alpha = self.alpha * _progress(h.t, self.alpha_warmup_steps)
        f = _progress(h.t, self.beta_3_warmup_steps)
        log_beta_3 = 1 / ((1 - f) * _inverse_log(self.beta_1) + f * _inverse_log(self.beta_3))
        # This is 1 - beta_3. A plain subtraction would keep only three digits in float32.
        share = -ops.expm1(log_beta_3)
        s.m = self.beta_1 * s.m + (1 - self.beta_1) * g
        s.v = self.beta_2 * s.v + (1 - self.beta_2) * g * g
        s.s = (1 - share) * s.s + share * g
        c1, root_c2 = h.bias_correction(self.beta_1), ops.sqrt(h.bias_correction(self.beta_2))
        momentum = 1 / c1 * s.m + alpha * s.s
        step = h.rate * root_c2 * momentum / (ops.sqrt(s.v) + self.epsilon * root_c2)
        return w - h.rate * h.decay * w - step


def _progress(t: Value, warmup_steps: int) -> Value:
    return ops.minimum(t / max(warmup_steps, 1), 1)


def _inverse_log(beta: Operand) -> Operand:
    """`1 / log(beta)`, which is proportional to the half-life of an average with this decay."""
    return 1 / log_of(beta) if beta else -0.0
