"""The twins that scale the gradient itself by a sum or an average of its squares."""

from keras_opt._optimizer import LearningRate, argument
from keras_opt._optimizer.twin import Twin, switch, twin
from keras_opt._rules.adafactor import adafactor_slots, adafactor_step, rms
from keras_opt._rules.adam import shrunk
from keras_opt._rules.rmsprop import rmsprop_slots, tracked_variance, with_momentum
from keras_opt._rules.sparse_ftrl import ftrl_update
from keras_opt._trace import Slot, SlotValues, StepInfo, Value, ops
from keras_opt._trace.values import Shape


@twin
class RMSprop(Twin):
    """`keras.optimizers.RMSprop`, fused.

        v = rho * v + (1 - rho) * g * g
        a = rho * a + (1 - rho) * g             if centered, and else 0
        b = momentum * b + rate * g / sqrt(max(v - a * a, 0) + epsilon)
        w -= b

    State:
        4 bytes per parameter, and 4 more for each of `momentum` and `centered`.
    """

    rho: float = argument(0.9, "[0, 1]")
    momentum: float = argument(0.0, "[0, 1]")
    epsilon: float = argument(1e-7, "(0, inf)")
    centered: bool = switch(False)

    def slots(self, shape: Shape) -> dict[str, Slot]:
        return rmsprop_slots(self.centered, self.momentum)

    def update(self, w: Value, g: Value, s: SlotValues, h: StepInfo) -> Value:
        step = h.rate * g / ops.sqrt(tracked_variance(s, g, self.rho, self.centered) + self.epsilon)
        return shrunk(w, h) - with_momentum(s, step, self.momentum)


@twin
class Adagrad(Twin):
    """`keras.optimizers.Adagrad`, fused.

        s += g * g                              s starts at initial_accumulator_value
        w -= rate * g / sqrt(s + epsilon)

    State:
        4 bytes per parameter.
    """

    initial_accumulator_value: float = argument(0.1, fixed=True)
    epsilon: float = argument(1e-7)

    def slots(self, shape: Shape) -> dict[str, Slot]:
        return {"s": Slot(small="positive", start=self.initial_accumulator_value)}

    def update(self, w: Value, g: Value, s: SlotValues, h: StepInfo) -> Value:
        s.s = s.s + g * g
        return shrunk(w, h) - h.rate * g / ops.sqrt(s.s + self.epsilon)


@twin
class Adadelta(Twin):
    """`keras.optimizers.Adadelta`, fused.

        v = rho * v + (1 - rho) * g * g
        u = g * sqrt(d + epsilon) / sqrt(v + epsilon)
        d = rho * d + (1 - rho) * u * u
        w -= rate * u

    State:
        8 bytes per parameter.
    """

    rho: float = argument(0.95, "[0, 1]")
    epsilon: float = argument(1e-7)

    def slots(self, shape: Shape) -> dict[str, Slot]:
        return {"v": Slot(small="positive"), "d": Slot(small="positive")}

    def update(self, w: Value, g: Value, s: SlotValues, h: StepInfo) -> Value:
        s.v = self.rho * s.v + (1 - self.rho) * g * g
        u = g * ops.sqrt(s.d + self.epsilon) / ops.sqrt(s.v + self.epsilon)
        s.d = self.rho * s.d + (1 - self.rho) * u * u
        return shrunk(w, h) - h.rate * u


@twin
class Adafactor(Twin):
    """`keras.optimizers.Adafactor`, fused. As there, `relative_step` changes nothing.

        a = min(rate, 1 / sqrt(t)) * max(epsilon_2, rms(w))
        w -= a * u / max(1, rms(u) / clip_threshold)    with u as in FusedAdafactor

    State:
        4 bytes for each row and each column of a matrix, and for each element of a vector.
    """

    beta_2_decay: float = argument(-0.8, "(-inf, 0]")
    epsilon_1: float = argument(1e-30)
    epsilon_2: float = argument(1e-3)
    clip_threshold: float = argument(1.0, "(0, inf]")
    relative_step: bool = switch(True)

    def slots(self, shape: Shape) -> dict[str, Slot]:
        return adafactor_slots(shape)

    def update(self, w: Value, g: Value, s: SlotValues, h: StepInfo) -> Value:
        w = shrunk(w, h)
        a = ops.minimum(h.rate, 1 / ops.sqrt(h.t)) * ops.maximum(self.epsilon_2, rms(w))
        return w - adafactor_step(
            a, g, s, h, self.beta_2_decay, self.epsilon_1, self.clip_threshold
        )


@twin
class Ftrl(Twin):
    """`keras.optimizers.Ftrl`, fused. It is the formula of `SparseFtrl`, on every row.

        z += g + 2 * shrinkage * w - ((n + g * g)^p - n^p) / rate * w
        n += g * g
        w = (clip(z, -l1, l1) - z) / ((n^p + beta) / rate + 2 * l2)

    State:
        8 bytes per parameter.
    """

    learning_rate: LearningRate = argument(1e-3, "[0, inf)")
    learning_rate_power: float = argument(-0.5, "(-inf, 0]")
    initial_accumulator_value: float = argument(0.1, fixed=True)
    l1_regularization_strength: float = argument(0.0)
    l2_regularization_strength: float = argument(0.0)
    l2_shrinkage_regularization_strength: float = argument(0.0)
    beta: float = argument(0.0)

    def slots(self, shape: Shape) -> dict[str, Slot]:
        return {"n": Slot(start=self.initial_accumulator_value), "z": Slot()}

    def update(self, w: Value, g: Value, s: SlotValues, h: StepInfo) -> Value:
        return ftrl_update(self, w, g, s, h)
