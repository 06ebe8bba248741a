"""The twins that keep a first moment of the gradient, and scale it."""

from keras_opt._optimizer import argument, keyword_only
from keras_opt._optimizer.twin import ANY, Twin, switch, twin
from keras_opt._rules.adam import adam_slots, adam_step, moments_to_use, shrunk, track_moments
from keras_opt._rules.lamb import adam_direction, trust_ratio
from keras_opt._rules.lion import lion_update
from keras_opt._trace import Slot, SlotValues, StepInfo, Value, ops
from keras_opt._trace.values import Shape


@twin
class Adam(Twin):
    """`keras.optimizers.Adam`, fused. It also takes `cautious`, as `FusedAdam` does.

        m = beta_1 * m + (1 - beta_1) * g
        v = beta_2 * v + (1 - beta_2) * g * g
        w -= rate * sqrt(1 - beta_2^t) / (1 - beta_1^t) * m / (sqrt(v) + epsilon)

    State:
        8 bytes per parameter, and 4 more with `amsgrad`.
    """

    beta_1: float = argument(0.9, "[0, 1)")
    beta_2: float = argument(0.999, "[0, 1)")
    epsilon: float = argument(1e-7)
    amsgrad: bool = switch(False)
    cautious: bool = keyword_only(argument(False))

    def slots(self, shape: Shape) -> dict[str, Slot]:
        return adam_slots(self.amsgrad)

    def update(self, w: Value, g: Value, s: SlotValues, h: StepInfo) -> Value:
        track_moments(s, g, self.beta_1, self.beta_2)
        m, v = moments_to_use(s, g, self.cautious, self.amsgrad)
        rate = h.rate * ops.sqrt(h.bias_correction(self.beta_2)) / h.bias_correction(self.beta_1)
        return shrunk(w, h) - rate * m / (ops.sqrt(v) + self.epsilon)


@twin
class AdamW(Adam):
    """`keras.optimizers.AdamW`, fused. It is `Adam`, with the weight decay as second argument.

        w -= rate * weight_decay * w

    State:
        As for `Adam`.
    """

    weight_decay: float = argument(0.004, ANY)


@twin
class Adamax(Twin):
    """`keras.optimizers.Adamax`, fused.

        m = beta_1 * m + (1 - beta_1) * g
        u = max(beta_2 * u, abs(g))
        w -= rate / (1 - beta_1^t) * m / (u + epsilon)

    State:
        8 bytes per parameter.
    """

    beta_1: float = argument(0.9, "[0, 1)")
    beta_2: float = argument(0.999, "[0, 1]")
    epsilon: float = argument(1e-7)

    def slots(self, shape: Shape) -> dict[str, Slot]:
        return {"m": Slot(small="signed"), "u": Slot(small="positive")}

    def update(self, w: Value, g: Value, s: SlotValues, h: StepInfo) -> Value:
        s.m = self.beta_1 * s.m + (1 - self.beta_1) * g
        s.u = ops.maximum(self.beta_2 * s.u, abs(g))
        return shrunk(w, h) - h.rate / h.bias_correction(self.beta_1) * s.m / (s.u + self.epsilon)


@twin
class Nadam(Twin):
    """`keras.optimizers.Nadam`, fused.

        m = beta_1 * m + (1 - beta_1) * g
        v = beta_2 * v + (1 - beta_2) * g * g
        u(t) = beta_1 * (1 - 0.96^t / 2)
        p *= u(t)                               p starts at 1
        n = u(t + 1) * m / (1 - p * u(t + 1)) + (1 - u(t)) * g / (1 - p)
        w -= rate * n / (sqrt(v / (1 - beta_2^t)) + epsilon)

    State:
        8 bytes per parameter.
    """

    beta_1: float = argument(0.9, "[0, 1)")
    beta_2: float = argument(0.999, "[0, 1)")
    epsilon: float = argument(1e-7)

    def slots(self, shape: Shape) -> dict[str, Slot]:
        return adam_slots() | {"p": Slot(start=1.0, shape=())}

    def update(self, w: Value, g: Value, s: SlotValues, h: StepInfo) -> Value:
        track_moments(s, g, self.beta_1, self.beta_2)
        u, next_u = (self.beta_1 * (1 - 0.96**t / 2) for t in (h.t, h.t + 1))
        s.p = s.p * u
        n = next_u / (1 - s.p * next_u) * s.m + (1 - u) / (1 - s.p) * g
        c2 = h.bias_correction(self.beta_2)
        return shrunk(w, h) - adam_step(h.rate, n, s.v, 1.0, c2, self.epsilon)


@twin
class Lamb(Twin):
    """`keras.optimizers.Lamb`, fused. Its weight decay comes before the step, and is not in `u`.

        m = beta_1 * m + (1 - beta_1) * g
        v = beta_2 * v + (1 - beta_2) * g * g
        u = (m / (1 - beta_1^t)) / (sqrt(v / (1 - beta_2^t)) + epsilon)
        w -= rate * u * norm(w) / norm(u)       or rate * u, if a norm is 0

    State:
        8 bytes per parameter.
    """

    beta_1: float = argument(0.9, "[0, 1)")
    beta_2: float = argument(0.999, "[0, 1)")
    epsilon: float = argument(1e-7)

    def slots(self, shape: Shape) -> dict[str, Slot]:
        return adam_slots()

    def update(self, w: Value, g: Value, s: SlotValues, h: StepInfo) -> Value:
        w, u = shrunk(w, h), adam_direction(g, s, h, self.beta_1, self.beta_2, self.epsilon)
        return w - h.rate * trust_ratio(w, u) * u


@twin
class Lion(Twin):
    """`keras.optimizers.Lion`, fused. It also takes `cautious`, as `FusedLion` does.

        w -= rate * sign(beta_1 * m + (1 - beta_1) * g)
        m = beta_2 * m + (1 - beta_2) * g

    State:
        4 bytes per parameter.
    """

    beta_1: float = argument(0.9, "(0, 1]")
    beta_2: float = argument(0.99, "[0, 1]")
    cautious: bool = keyword_only(argument(False))

    def slots(self, shape: Shape) -> dict[str, Slot]:
        return {"m": Slot(small="signed")}

    def update(self, w: Value, g: Value, s: SlotValues, h: StepInfo) -> Value:
        return lion_update(w, g, s, h, self.beta_1, self.beta_2, self.cautious)
