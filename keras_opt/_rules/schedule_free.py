"""Schedule-free AdamW, which averages the weights instead of decaying the learning rate."""

from keras_opt._arguments.declarations import keyword_only, number_in
from keras_opt._optimizer import LearningRate, Rule, argument, saved_as
from keras_opt._optimizer.base_rule import Storage
from keras_opt._rules.adam import adam_step
from keras_opt._trace import Slot, SlotValues, StepInfo, Value, ops


@saved_as("ScheduleFreeAdamW")
class ScheduleFreeAdamW(Rule):
    """AdamW that needs no schedule and no fixed run length. Matches the schedulefree package.

    During training, a variable holds the point at which gradients are taken. The result is the
    average, which `fit` validates, saves and ends with. In a loop of your own, use `averaged()` or
    `assign_average()`. A variable's constraint also applies to `z`.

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
        beta_1: Where the gradients are taken, between `z` (at 0) and the average (at 1).
        beta_2: The decay of the second moment.
        epsilon: Added to the square root of the bias-corrected second moment.
        weight_decay: The weight decay, which is added to the update `u`.
        warmup_steps: The number of updates over which the learning rate rises linearly. Most runs
            need a warm-up.
        weight_step_power: Above 0, later steps count more in the average. The original calls it
            `r`.
        weight_lr_power: Above 0, the warm-up steps count less in the average.
        state_dtype: How `v` is stored: "float32", "bfloat16" or "int8".
        master_weights: Whether to keep a float32 master copy of each 16-bit variable.
        use_average: Whether `fit` validates, saves and ends with the average.
        **kwargs: The arguments that all rules share, such as `groups` and `global_clipnorm`.

    State:
        8 bytes per parameter.

    Reference:
        Defazio et al., "The Road Less Scheduled" (2024).
    """

    learning_rate: LearningRate = argument(0.0025)
    beta_1: float = argument(0.9, number_in("(0, 1)"))  # the average is recovered with it
    beta_2: float = argument(0.999, "[0, 1)")
    epsilon: float = argument(1e-8)
    weight_decay: float = argument(0.0)
    warmup_steps: int = argument(0)
    weight_step_power: float = argument(0.0, "(-inf, inf)")
    weight_lr_power: float = argument(2.0)
    use_average: bool = keyword_only(argument(True))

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

    def _storage(self, shape: tuple[int, ...]) -> Storage:
        return super()._storage(shape)._replace(constrained=(("z", 1 - self.beta_1),))
