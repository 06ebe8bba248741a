"""Prodigy, an Adam variant that estimates its own learning rate."""

from keras_opt._optimizer import LearningRate, Rule, argument, saved_as
from keras_opt._trace import Slot, SlotValues, StepInfo, Value, ops

_FLOAT32_ROUNDING = 1 + 2.0**-23


@saved_as("Prodigy")
class Prodigy(Rule):
    """Adam with an estimated learning rate. Matches the prodigyopt package.

    Leave `learning_rate` at 1, or give it a schedule that starts from 1. Prodigy estimates `d`, the
    distance from the initial weights `w0` to a solution, and scales its steps by it. All variables
    share one `d`, which never decreases. The sums run over all variables that have a gradient.

        a = d * rate
        m = beta_1 * m + (1 - beta_1) * d * g
        v = beta_2 * v + (1 - beta_2) * (d * g)^2
        s = beta_3 * s + d / d0 * a * g
        n = beta_3 * n + d / d0 * a * sum(g * (w0 - w))
        d = the largest d_coef * n / sum(abs(s)) so far, but at most growth_rate * d
        w -= a * (weight_decay * w + m / (sqrt(v) + d * epsilon))

    The first steps are about as small as `d0`, so a 16-bit variable needs `master_weights`. While a
    variable's learning rate is 0, its state does not change. Groups may have different learning
    rates, which prodigyopt refuses, but must agree on `beta_3`, `d0`, `d_coef` and `growth_rate`.

    >>> w = keras.Variable([1.0, 2.0])
    >>> ko.Prodigy(d0=0.25, bias_correction=True).apply([np.array([3.0, -3.0])], [w])
    >>> w.numpy().round(4).tolist()
    [0.75, 2.25]

    Args:
        learning_rate: A number, a schedule, or a callable of no arguments. It multiplies `d`.
        beta_1: The decay of the first moment.
        beta_2: The decay of the second moment.
        beta_3: The decay of `s` and `n`, from which `d` is estimated. None means `sqrt(beta_2)`.
        epsilon: Multiplied by `d` and added to the square root of the second moment.
        weight_decay: The strength of the weight decay.
        decoupled_weight_decay: Whether the weight decay is decoupled (AdamW) or added to the
            gradient (L2).
        bias_correction: Whether to multiply `a` by Adam's bias correction. It uses one step count
            for all variables.
        safeguard_warmup: Whether the update of `s` uses `d` in place of `a`, so that a small
            learning rate during warm-up does not inflate the estimate.
        d0: The initial value of `d`.
        d_coef: Multiplies the estimate. Tune this rather than the rate.
        growth_rate: The largest factor by which `d` may grow in one update. None means no limit.
        state_dtype: How `m` and `v` are stored: "float32", "bfloat16" or "int8".
        master_weights: Whether to keep a float32 master copy of each 16-bit variable.
        **kwargs: The arguments that all rules share, such as `groups` and `global_clipnorm`.

    State:
        16 bytes per parameter.

    Reference:
        Mishchenko and Defazio, "Prodigy: An Expeditiously Adaptive Parameter-Free Learner" (2024).
    """

    learning_rate: LearningRate = argument(1.0)
    beta_1: float = argument(0.9, "[0, 1)")
    beta_2: float = argument(0.999, "[0, 1)")
    beta_3: float | None = argument(None, "[0, 1)")
    epsilon: float = argument(1e-8)
    weight_decay: float = argument(0.0)
    decoupled_weight_decay: bool = argument(True)
    bias_correction: bool = argument(False)
    safeguard_warmup: bool = argument(False)
    d0: float = argument(1e-6, "(0, inf)", fixed=True)
    d_coef: float = argument(1.0, "(0, inf)")
    growth_rate: float | None = argument(None, "[1, inf]")

    def slots(self, shape: tuple[int, ...]) -> dict[str, Slot]:
        starts = {"d": self.d0, "top": self.d0, "n": 0.0, "k": 1.0}
        return {
            "m": Slot(small="signed"),
            "v": Slot(small="positive"),
            "s": Slot(),
            "w0": Slot(start="weights"),
            **{name: Slot(start=x, shape=(), shared=True) for name, x in starts.items()},
        }

    def update(self, w: Value, g: Value, s: SlotValues, h: StepInfo) -> Value:
        beta_3 = self.beta_2**0.5 if self.beta_3 is None else self.beta_3
        d, a, is_on = s.d, s.d * h.rate, h.rate > 0
        if self.bias_correction:
            c1, c2 = (h.bias_correction(beta, s.k) for beta in (self.beta_1, self.beta_2))
            a = a * ops.sqrt(c2) / c1
        if not self.decoupled_weight_decay:
            g = g + h.decay * w

        # Selected, and not multiplied by 0, since a term may have overflowed.
        def tracked(old: Value, beta: float, weight: Value, new: Value) -> Value:
            return ops.where(is_on, beta * old + weight * new, old)

        s.m = tracked(s.m, self.beta_1, (1 - self.beta_1) * d, g)
        s.v = tracked(s.v, self.beta_2, (1 - self.beta_2) * d * d, g * g)
        s.s = tracked(s.s, beta_3, d / self.d0 * (d if self.safeguard_warmup else a), g)

        length = ops.total(ops.where(is_on, ops.sum(abs(s.s)), 0.0))
        share = d / self.d0 * a * ops.sum(g * (s.w0 - w))
        n = beta_3 * s.n + ops.total(ops.where(is_on, share, 0.0))
        guess = self.d_coef * n / length
        top = d = ops.maximum(s.top, guess)
        if self.growth_rate is not None:  # the limit does not apply to the first rise above d0
            is_first = s.d <= self.d0 * _FLOAT32_ROUNDING
            base = ops.where(is_first, ops.maximum(s.d, guess), s.d)
            d = ops.minimum(top, base * self.growth_rate)
        for name, new in {"d": d, "top": top, "n": n, "k": s.k + 1}.items():
            s[name] = ops.where(length == 0, s[name], new)

        a = ops.where(length == 0, 0.0, a)
        decayed = w - a * h.decay * w if self.decoupled_weight_decay else w
        return ops.where(a == 0, w, decayed - a * s.m / (ops.sqrt(s.v) + s.d * self.epsilon))
