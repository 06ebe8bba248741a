"""Averages that blend each sample into one copy of the weights."""

import functools

from keras_opt import _checks
from keras_opt._arguments.declarations import inner_optimizer, keyword_only
from keras_opt._arguments.schedules import is_schedule
from keras_opt._backend import tensors
from keras_opt._kernels.actions import Blend
from keras_opt._kernels.scalars import both, dtype_of, is_known, never, real, select
from keras_opt._optimizer import Wrapper, argument, saved_as
from keras_opt._state.averaging import Averages
from keras_opt._state.copies import Copy
from keras_opt._step.counters import Counters
from keras_opt._types import Flag, KerasOptimizer, Scalar

# float32 would round most of a lighter sample away. So below each weight, only one sample in so
# many is taken, with the weight of them all. The strides are primes, to miss the data's period.
_STRIDES = {2.0**-14: 67, 2.0**-18: 1031, 2.0**-22: 16411, 2.0**-26: 262147}


class RunningAverage(Wrapper):
    """A subclass declares `every` and `start_step`, and gives the weight of a sample."""

    use_average: bool = keyword_only(argument(True))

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
        count = counters.advance(self._samples, is_sample, max(_STRIDES.values()))
        if never(is_sample):
            return Blend()
        weight = self._weight_of_sample(real(count - 1, dtype))
        if self._may_be_light():
            light = weight
            for limit, stride in _STRIDES.items():
                heavy = select(count % stride == 0, light * stride, 0.0, dtype)
                weight = select(light < limit, heavy, weight, dtype)
        return Blend(weight=select(is_sample, select(count == 1, 1.0, weight, dtype), 0.0, dtype))

    def _may_be_light(self) -> bool:
        return True

    def _values(self) -> Averages:
        averages = self._state.owned("average") if tensors.fetch(self._samples) else {}
        return {key: tensors.read(average) for key, average in averages.items()}


@saved_as("ExponentialAverage")
class ExponentialAverage(RunningAverage):
    """Keeps an exponential moving average of the weights, which `fit` validates and ends with.

        a += (1 - decay) * (w - a)      if u > start_step and every divides u

    The first sample replaces `a`, so the initial weights are not part of the average.

    >>> w = keras.Variable(0.0)
    >>> optimizer = ko.ExponentialAverage(keras.optimizers.SGD(1.0), 0.5, warmup=False)
    >>> for _ in range(2):
    ...     optimizer.apply([-1.0], [w])
    >>> with optimizer.averaged():
    ...     float(w.numpy())
    1.5

    Args:
        inner_optimizer: Any Keras optimizer.
        decay: The weight of the old average: a number in [0, 1], or a schedule.
        warmup: Whether to cap the decay at `(1 + n) / (10 + n)` after `n` samples, so that the
            average of a short run forgets its start.
        every: A sample is taken once in this many updates.
        start_step: Samples are taken only after this many updates.
        name: The optimizer's name.
        use_average: Whether `fit` validates, saves and ends with the average.

    State:
        4 bytes a parameter.
    """

    inner_optimizer: KerasOptimizer = inner_optimizer()
    decay: float = argument(0.999, "[0, 1]")
    warmup: bool = argument(True)
    every: int = argument(1, "[1, inf)")
    start_step: int = argument(0, "[0, inf)")

    def _may_be_light(self) -> bool:
        return is_schedule(self.decay) or 1 - self.decay < max(_STRIDES)

    def _weight_of_sample(self, n: Scalar) -> Scalar:
        decay = self._value_of("decay", "float32" if is_known(n) else dtype_of(n))
        if not self.warmup:
            return 1 - decay
        early = 9 / (10 + n)  # 1 - (1 + n) / (10 + n)
        return select(early > 1 - decay, early, 1 - decay)


@saved_as("StochasticWeightAverage")
class StochasticWeightAverage(RunningAverage):
    """Keeps the plain mean of sampled weights, which `fit` validates and ends with.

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
        start_step: Samples are taken only after this many updates. It is required; three quarters
            of the run is usual.
        name: The optimizer's name.
        use_average: Whether `fit` validates, saves and ends with the average.

    State:
        4 bytes a parameter.

    Reference:
        Izmailov et al., "Averaging Weights Leads to Wider Optima and Better Generalization" (2018).
    """

    inner_optimizer: KerasOptimizer = inner_optimizer()
    every: int = argument(1, "[1, inf)")
    start_step: int = argument(None, functools.partial(_checks.integer, interval="[0, inf)"))

    def _check_combination(self) -> None:
        if self.start_step is None:
            raise TypeError(
                "StochasticWeightAverage needs `start_step`, since a mean from the first update "
                "is mostly of untrained weights. Pass about three quarters of the run's updates, "
                "or use ExponentialAverage."
            )

    def _weight_of_sample(self, n: Scalar) -> Scalar:
        return 1 / (n + 1)
