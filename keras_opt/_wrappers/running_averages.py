"""Averages that blend each sample into one copy of the weights."""

import warnings

from keras_opt._arguments.declarations import inner_optimizer
from keras_opt._backend import tensors
from keras_opt._kernels.actions import Blend
from keras_opt._kernels.scalars import both, dtype_of, is_known, never, real, select
from keras_opt._optimizer import Wrapper, argument, saved_as
from keras_opt._state.averaging import Averages
from keras_opt._state.state import Copy
from keras_opt._step.counters import Counters
from keras_opt._types import Flag, KerasOptimizer, Scalar

# At this weight, float32 rounds away a sample that is within about 1% of the average.
_SMALLEST_SOUND_WEIGHT = 2.0**-17


class RunningAverage(Wrapper):
    """A subclass declares `every` and `start_step`, and gives the weight of a sample."""

    def _declare_state(self) -> None:
        self._samples = self._state.add_number("samples", "int")
        self._state.copies["average"] = Copy()
        self._state.keep_average(self._values)

    def _weight_of_sample(self, n: Scalar) -> Scalar:
        """The weight of a new sample that follows `n` earlier ones, where `n` is at least 1."""
        raise NotImplementedError

    def _decide(self, is_update: Flag, counters: Counters, dtype: str) -> Blend:
        u = counters.advance(self._state.calls, is_update, self.every)
        is_sample = both(is_update, u > self.start_step if self.start_step else True)
        is_sample = both(is_sample, u % self.every == 0 if self.every > 1 else True)
        count = counters.advance(self._samples, is_sample)
        if never(is_sample):
            return Blend()
        weight = select(count == 1, 1.0, self._weight_of_sample(real(count - 1, dtype)), dtype)
        return Blend(weight=select(is_sample, weight, 0.0, dtype))

    def _warn_if_stalled(self) -> None:
        samples = tensors.fetch(self._samples)
        if samples and 0 < self._weight_of_sample(float(samples)) < _SMALLEST_SOUND_WEIGHT:
            warnings.warn(
                f"Each new sample of '{self.name}' weighs less than {_SMALLEST_SOUND_WEIGHT:.0e}, "
                "so float32 rounds most of it away and the average lags. Take fewer, heavier "
                "samples with `every`, or use ModelAverage.",
                stacklevel=2,
            )

    def _values(self) -> Averages:
        self._warn_if_stalled()
        averages = self._state.owned("average") if tensors.fetch(self._samples) else {}
        return {key: tensors.read(average) for key, average in averages.items()}


@saved_as("ExponentialAverage")
class ExponentialAverage(RunningAverage):
    """Keeps an exponential moving average of the weights, for `averaged()`.

        a += (1 - decay) * (w - a)      if u > start_step and every divides u

    The first sample replaces `a`, so the initial weights are not part of the average.

    >>> w = keras.Variable(0.0)
    >>> optimizer = ko.ExponentialAverage(keras.optimizers.SGD(1.0), decay=0.5)
    >>> for _ in range(2):
    ...     optimizer.apply([-1.0], [w])
    >>> with optimizer.averaged():
    ...     float(w.numpy())
    1.5

    Args:
        inner_optimizer: Any Keras optimizer.
        decay: The weight of the old average: a number in [0, 1], or a schedule.
        warmup: Whether to cap the decay at `(1 + n) / (10 + n)` after `n` samples.
        every: A sample is taken once in this many updates.
        start_step: Samples are taken only after this many updates.
        name: The optimizer's name.

    State:
        4 bytes a parameter.
    """

    inner_optimizer: KerasOptimizer = inner_optimizer()
    decay: float = argument(0.999, "[0, 1]")
    warmup: bool = argument(False)
    every: int = argument(1, "[1, inf)")
    start_step: int = argument(0, "[0, inf)")

    def _weight_of_sample(self, n: Scalar) -> Scalar:
        decay = self._value_of("decay", "float32" if is_known(n) else dtype_of(n))
        if not self.warmup:
            return 1 - decay
        early = 9 / (10 + n)  # 1 - (1 + n) / (10 + n)
        return select(early > 1 - decay, early, 1 - decay)


@saved_as("StochasticWeightAverage")
class StochasticWeightAverage(RunningAverage):
    """Keeps the plain mean of sampled weights, for `averaged()`.

    With `n` samples before this one:

        a += (w - a) / (n + 1)          if u > start_step and every divides u

    >>> w = keras.Variable(0.0)
    >>> optimizer = ko.StochasticWeightAverage(keras.optimizers.SGD(1.0), start_step=1)
    >>> for _ in range(3):
    ...     optimizer.apply([-1.0], [w])
    >>> optimizer.assign_average()
    >>> float(w.numpy())
    2.5

    Args:
        inner_optimizer: Any Keras optimizer.
        every: A sample is taken once in this many updates.
        start_step: Samples are taken only after this many updates.
        name: The optimizer's name.

    State:
        4 bytes a parameter.

    Reference:
        Izmailov et al., "Averaging Weights Leads to Wider Optima and Better Generalization" (2018).
    """

    inner_optimizer: KerasOptimizer = inner_optimizer()
    every: int = argument(1, "[1, inf)")
    start_step: int = argument(0, "[0, inf)")

    def _weight_of_sample(self, n: Scalar) -> Scalar:
        return 1 / (n + 1)
