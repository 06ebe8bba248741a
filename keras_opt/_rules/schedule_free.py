"""Schedule-free AdamW, which averages in place of a decaying rate."""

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
from keras_opt._rules.adam import adam_step


@keras.saving.register_keras_serializable("keras_opt")
class ScheduleFreeAdamW(Rule):
    """AdamW with no schedule and no set end, with the numbers of the schedulefree package.

    The variable holds the point at which gradients are taken. **Evaluate and ship the average**,
    by `callbacks.UseAverage`, `averaged()` or `assign_average()`. Batch normalization's statistics
    belong to the variable, so refresh them for the average. Weights that replace a shown average,
    as those of `EarlyStopping` do, start the average anew. Any other write to a trained variable, a
    constraint's too, does not reach `z` and spoils the average.

        a = rate * min(1, t / warmup_steps)
        p = t^weight_step_power * (the largest a so far)^weight_lr_power
        c = p / (the sum of all p so far)
        v = beta_2 * v + (1 - beta_2) * g * g
        u = g / (sqrt(v / (1 - beta_2^t)) + epsilon) + weight_decay * w
        w += c * (z - w) + a * (beta_1 * (1 - c) - 1) * u       z starts at w
        z -= a * u
        average = w + (1 - 1 / beta_1) * (z - w)

    >>> w, optimizer = keras.Variable([1.0, 2.0]), ko.ScheduleFreeAdamW(0.25)
    >>> for _ in range(2):
    ...     optimizer.apply([np.array([3.0, -3.0])], [w])
    >>> with optimizer.averaged():
    ...     w.numpy().round(4).tolist()
    [0.625, 2.375]

    Args:
        learning_rate: A number, a schedule, or a callable of no arguments.
        beta_1: How near to the average the gradients are taken.
        beta_2: The decay of the second moment.
        epsilon: Added to the root of the corrected second moment.
        weight_decay: The decay of the weights, as a part of `u`.
        warmup_steps: The updates over which the rate rises. Most runs need some.
        weight_step_power: Weighs later steps more in the average. The original's `r`.
        weight_lr_power: Weighs the steps of the warm-up less.
        state_dtype: How `v` is stored: "float32", "bfloat16" or "int8".
        master_weights: Whether a 16-bit variable has a float32 master.
        **kwargs: `groups`, and Keras's own optimizer arguments.

    State:
        8 bytes a parameter.

    Reference:
        Defazio et al., "The Road Less Scheduled" (2024).
    """

    learning_rate: LearningRate = argument(0.0025)
    beta_1: float = argument(0.9, "(0, 1)")
    beta_2: float = argument(0.999, "[0, 1)")
    epsilon: float = argument(1e-8)
    weight_decay: float = argument(0.0)
    warmup_steps: int = argument(0)
    weight_step_power: float = argument(0.0, "(-inf, inf)")
    weight_lr_power: float = argument(2.0)

    @classmethod
    def _takes_a_schedule(cls, argument: str) -> bool:
        # The evaluation point is recovered from the weights with `beta_1`, so that must stay.
        return argument != "beta_1" and super()._takes_a_schedule(argument)

    def slots(self, shape: tuple[int, ...]) -> dict[str, Slot]:
        numbers = {"top": Slot(shape=()), "total": Slot(shape=())}
        return {"z": Slot(start="weights"), "v": Slot(small="positive"), **numbers}

    def update(self, w: Value, g: Value, s: SlotValues, h: StepInfo) -> Value:
        a = h.rate * ops.minimum(1, h.t / self.warmup_steps) if self.warmup_steps else h.rate
        s.top = ops.maximum(s.top, a)
        p = h.t**self.weight_step_power * s.top**self.weight_lr_power
        s.total = s.total + p
        c = ops.where(s.total == 0, 0.0, p / s.total)
        s.v = self.beta_2 * s.v + (1 - self.beta_2) * g * g
        u = adam_step(1.0, g, s.v, 1.0, h.bias_correction(self.beta_2), self.epsilon) + h.decay * w
        w = w + c * (s.z - w) + a * (self.beta_1 * (1 - c) - 1) * u
        s.z = s.z - a * u
        return w

    def average(self, w: Value, s: SlotValues) -> Value:
        return w + (1 - 1 / self.beta_1) * (s.z - w)
