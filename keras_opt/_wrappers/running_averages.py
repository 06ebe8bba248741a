"""Averages that blend each sample into one copy of the weights."""

from typing import Any

import keras

from keras_opt import _checks, _keras
from keras_opt._backend import tensors
from keras_opt._core.averaging import Average
from keras_opt._core.passes import Controls, Member
from keras_opt._core.scalars import Flag, Scalar, advance, both, real, select
from keras_opt._core.wrapper import StageWrapper
from keras_opt._keras import Tensor


class RunningAverage(StageWrapper):
    _copy_names = ("average",)

    def __init__(
        self, inner: Any, every: int, start_step: int, name: str | None, refused: dict[str, Any]
    ) -> None:
        super().__init__(inner, name, refused)
        self.every = _checks.integer("every", every)
        self.start_step = _checks.integer("start_step", start_step, lowest=0)
        self._samples = self._parts.store.add("samples", (), "int")
        self._parts.average = Average(self, self._values)

    def _weight_of_sample(self, n: Scalar) -> Scalar:
        """With `n` samples before it, and `n` at least 1."""
        raise NotImplementedError

    def _tick(self, updates: Flag, dtype: str) -> Controls:
        u = advance(_keras.call_counter(self), updates)
        samples = both(updates, u > self.start_step if self.start_step else True)
        samples = both(samples, u % self.every == 0 if self.every > 1 else True)
        count = advance(self._samples, samples)
        if samples is False:
            return False, 0.0, False
        c = select(count == 1, 1.0, self._weight_of_sample(real(count - 1, dtype)), dtype)
        return False, select(samples, c, 0.0, dtype), False

    def _values(self) -> list[tuple[Member, Tensor | None]]:
        has_sample = tensors.fetch(self._samples) > 0
        return [
            (member, tensors.read(self._copies_of(member)[0]) if has_sample else None)
            for member in self._held.members
        ]

    def _wrapper_config(self) -> dict[str, Any]:
        return {"every": self.every, "start_step": self.start_step}


@keras.saving.register_keras_serializable("keras_opt")
class ExponentialAverage(RunningAverage):
    """Keeps an exponential moving average of the weights, for `averaged()`.

        a += (1 - decay) * (w - a)      if u > start_step and every divides u

    The first sample replaces `a`, so the initial weights leave no trace.

    >>> w = keras.Variable(0.0)
    >>> optimizer = ko.ExponentialAverage(keras.optimizers.SGD(1.0), decay=0.5)
    >>> for _ in range(2):
    ...     optimizer.apply([-1.0], [w])
    >>> with optimizer.averaged():
    ...     float(w.numpy())
    1.5

    Args:
        inner_optimizer: Any Keras optimizer.
        decay: The weight of the old average, in [0, 1].
        warmup: Whether the decay is at most `(1 + n) / (10 + n)` after `n` samples.
        every: The updates between two samples.
        start_step: Samples are taken only after this many updates.
        name: The optimizer's name.

    State:
        4 bytes a parameter.
    """

    _kind = "ExponentialAverage"

    def __init__(
        self,
        inner_optimizer: _keras.Optimizer,
        decay: float = 0.999,
        warmup: bool = False,
        every: int = 1,
        start_step: int = 0,
        name: str | None = None,
        **kwargs: Any,
    ) -> None:
        super().__init__(inner_optimizer, every, start_step, name, kwargs)
        self.decay = _checks.number("decay", decay, "[0, 1]")
        self.warmup = _checks.flag("warmup", warmup)

    def _weight_of_sample(self, n: Scalar) -> Scalar:
        if not self.warmup:
            return 1 - self.decay
        early = 9 / (10 + n)  # 1 - (1 + n) / (10 + n)
        return select(early > 1 - self.decay, early, 1 - self.decay)

    def _wrapper_config(self) -> dict[str, Any]:
        return {"decay": self.decay, "warmup": self.warmup, **super()._wrapper_config()}


@keras.saving.register_keras_serializable("keras_opt")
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
        every: The updates between two samples.
        start_step: Samples are taken only after this many updates.
        name: The optimizer's name.

    State:
        4 bytes a parameter.

    Reference:
        Izmailov et al., "Averaging Weights Leads to Wider Optima and Better Generalization" (2018).
    """

    _kind = "StochasticWeightAverage"

    def __init__(
        self,
        inner_optimizer: _keras.Optimizer,
        every: int = 1,
        start_step: int = 0,
        name: str | None = None,
        **kwargs: Any,
    ) -> None:
        super().__init__(inner_optimizer, every, start_step, name, kwargs)

    def _weight_of_sample(self, n: Scalar) -> Scalar:
        return 1 / (n + 1)
