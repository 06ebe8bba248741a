"""A learning rate schedule that is given as shares of a run."""

from typing import Any

import keras

from keras_opt import _checks
from keras_opt._backend import ops, tensors
from keras_opt._kernels.scalars import is_known, real
from keras_opt._types import Config, Tensor


@keras.saving.register_keras_serializable("keras_opt")
class WarmupStableDecay(keras.optimizers.schedules.LearningRateSchedule):
    """A linear warm-up, a plateau, and a linear decay to `final * peak`.

    At step `t`, counted from 0, with `up` and `down` the two shares of `total_steps` in steps:

        rate = peak * min((t + 1) / up, 1, final + (1 - final) * max(total_steps - t, 0) / down)

    So the first and the last step both train. If `final` is 0, a later step would not, and `fit`
    raises before an epoch that lies past the end.

    >>> schedule = ko.schedules.WarmupStableDecay(1.0, 8, warmup=0.25, decay=0.5)
    >>> [float(schedule(t)) for t in range(8)]
    [0.5, 1.0, 1.0, 1.0, 1.0, 0.75, 0.5, 0.25]

    Args:
        peak: The rate on the plateau.
        total_steps: The length of the run, in batches.
        warmup: The share of the run in which the rate rises.
        decay: The share of the run in which the rate falls.
        final: The rate after the run, as a share of `peak`.
    """

    def __init__(
        self,
        peak: float,
        total_steps: int,
        warmup: float = 0.05,
        decay: float = 0.2,
        final: float = 0.0,
    ) -> None:
        self.peak = _checks.number("peak", peak)
        self.total_steps = _checks.integer("total_steps", total_steps)
        self.warmup = _checks.number("warmup", warmup, "[0, 1]")
        self.decay = _checks.number("decay", decay, "[0, 1]")
        self.final = _checks.number("final", final, "[0, 1]")
        if self.warmup + self.decay > 1 + 1e-9:
            raise ValueError(
                "`warmup` and `decay` are shares of one run, so together they cannot exceed 1. "
                f"Received: warmup={warmup}, decay={decay}."
            )

    def __call__(self, step: Tensor) -> Tensor:
        up, down = (max(share * self.total_steps, 1) for share in (self.warmup, self.decay))
        step = keras.ops.convert_to_tensor(step)
        step = step if len(step.shape) else tensors.known(step)  # numbers are quicker than ops
        # The difference is taken in integers, as float32 cannot count a long run's steps.
        done, left = (real(x, "float32") for x in (step, self.total_steps - step))
        least: Any = min if is_known(step) else ops.minimum
        most: Any = max if is_known(step) else ops.maximum
        falling = self.final + (1 - self.final) * least(most(left / down, 0.0), 1.0)
        return keras.ops.convert_to_tensor(self.peak * least((done + 1) / up, falling), "float32")

    def get_config(self) -> Config:
        return {
            name: vars(self)[name] for name in ("peak", "total_steps", "warmup", "decay", "final")
        }
