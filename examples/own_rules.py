"""Three rules that the package lacks, as a user writes them. See docs/writing-a-rule.md."""

import keras

import keras_opt as ko
from keras_opt import ops


@keras.saving.register_keras_serializable("examples")
class NAdam(ko.Rule):
    """`torch.optim.NAdam`."""

    learning_rate: float = ko.argument(2e-3)
    beta_1: float = ko.argument(0.9, "[0, 1)")
    beta_2: float = ko.argument(0.999, "[0, 1)")
    epsilon: float = ko.argument(1e-8)
    momentum_decay: float = ko.argument(4e-3)

    def slots(self, shape):
        moments = {"m": ko.Slot(small="signed"), "v": ko.Slot(small="positive")}
        return {**moments, "product": ko.Slot(shape=(), start=1.0)}

    def update(self, w, g, s, h):
        g = g + h.decay * w
        now, then = (
            self.beta_1 * (1 - 0.96 ** (t * self.momentum_decay) / 2) for t in (h.t, h.t + 1)
        )
        s.product = s.product * now
        s.m = self.beta_1 * s.m + (1 - self.beta_1) * g
        s.v = self.beta_2 * s.v + (1 - self.beta_2) * g * g
        u = (1 - now) / (1 - s.product) * g + then / (1 - s.product * then) * s.m
        return w - h.rate * u / (ops.sqrt(s.v / h.bias_correction(self.beta_2)) + self.epsilon)


@keras.saving.register_keras_serializable("examples")
class Adadelta(ko.Rule):
    """`torch.optim.Adadelta`."""

    learning_rate: float = ko.argument(1.0)
    rho: float = ko.argument(0.9, "[0, 1]")
    epsilon: float = ko.argument(1e-6)

    def slots(self, shape):
        return {"squares": ko.Slot(), "moves": ko.Slot()}

    def update(self, w, g, s, h):
        g = g + h.decay * w
        s.squares = self.rho * s.squares + (1 - self.rho) * g**2
        u = ops.sqrt((s.moves + self.epsilon) / (s.squares + self.epsilon)) * g
        s.moves = self.rho * s.moves + (1 - self.rho) * u**2
        return w - h.rate * u


@keras.saving.register_keras_serializable("examples")
class LARS(ko.Rule):
    """`optax.lars`."""

    momentum: float = ko.argument(0.9, "[0, 1)")
    trust: float = ko.argument(1e-3)

    def slots(self, shape):
        return {"m": ko.Slot(small="signed")}

    def update(self, w, g, s, h):
        g = g + h.decay * w
        size, length = ops.norm(w), ops.norm(g)
        ratio = ops.where((size > 0) & (length > 0), self.trust * size / length, 1.0)
        s.m = self.momentum * s.m + h.rate * ratio * g
        return w - s.m
