"""Paddle's sliding-window average."""

import warnings

import numpy as np

from keras_opt._arguments.declarations import inner_optimizer, keyword_only
from keras_opt._backend import tensors
from keras_opt._kernels.actions import Sum
from keras_opt._kernels.scalars import both, either, is_known, real, select
from keras_opt._optimizer import Wrapper, argument, saved_as
from keras_opt._state.averaging import Averages
from keras_opt._state.copies import Copy
from keras_opt._step.counters import Counters
from keras_opt._types import Flag, KerasOptimizer, Scalar

# A float32 sum of more terms than this rounds away too much of each new term, so the recent sum is
# moved into a second one this often.
_BANK_EVERY = 16384


@saved_as("ModelAverage")
class ModelAverage(Wrapper):
    """Keeps the mean of the weights over the current and the previous window, as Paddle does.

        open += w;  n += 1
        if n >= min_average_window and n >= min(max_average_window, floor(u * average_window_rate)):
            closed = open;  n_closed = n;  open = n = 0
        average = (open + closed) / (n + n_closed)

    >>> w = keras.Variable(0.0)
    >>> optimizer = ko.ModelAverage(keras.optimizers.SGD(1.0), 0.15, 2, 2)
    >>> for _ in range(5):
    ...     optimizer.apply([-1.0], [w])
    >>> with optimizer.averaged():
    ...     float(w.numpy())
    4.0

    Args:
        inner_optimizer: Any Keras optimizer.
        average_window_rate: The window's length as a fraction of all updates so far.
        min_average_window: The shortest window, in updates. Paddle's default is 10,000, with which
            a shorter run averages in its untrained start.
        max_average_window: The longest window, in updates.
        name: The optimizer's name.
        use_average: Whether `fit` validates, saves and ends with the average.

    State:
        12 bytes a parameter: the previous window's sum, and the current window's sum, which is kept
        in two parts for accuracy.
    """

    _action = Sum

    inner_optimizer: KerasOptimizer = inner_optimizer()
    average_window_rate: float = argument(0.15)
    min_average_window: int = argument(1, "[0, inf)")
    max_average_window: int = argument(10000, "[1, inf)")
    use_average: bool = keyword_only(argument(True))

    def _check_combination(self) -> None:
        if self.min_average_window > self.max_average_window:
            raise ValueError(
                "`min_average_window` must be at most `max_average_window`. Received: "
                f"min_average_window={self.min_average_window}, "
                f"max_average_window={self.max_average_window}."
            )

    def _declare_state(self) -> None:
        self._open = self._state.add_number("open_samples", "int")
        self._closed = self._state.add_number("closed_samples", "int")
        self._state.copies |= {
            "recent": Copy(samples=lambda: tensors.fetch(self._open)),
            "banked": Copy(samples=lambda: 0),
            "closed": Copy(samples=lambda: tensors.fetch(self._closed)),
        }
        self._state.keep_average(self._values)

    def _decide(self, is_update: Flag, counters: Counters, dtype: str) -> Sum:
        u = counters.advance(self._state.calls, is_update, _BANK_EVERY)
        n = counters.advance(self._open, is_update)
        is_long = either(n >= self.max_average_window, real(n + 1) > self._share_of(u))
        closes = both(is_update, both(n >= self.min_average_window, is_long))
        counters.set(self._closed, select(closes, n, counters.get(self._closed)))
        counters.set(self._open, select(closes, 0, n))
        return Sum(add=is_update, bank=both(is_update, u % _BANK_EVERY == 0), close=closes)

    def _share_of(self, updates: Scalar) -> Scalar:
        """`updates * average_window_rate`, in float32 so that windows end where Paddle's do."""
        rate = self._value_of("average_window_rate")
        if is_known(updates) and is_known(rate):
            return float(np.float32(updates) * np.float32(rate))
        return real(updates) * rate

    def _repair(self) -> None:
        # The sums may now hold one more sample than their count, which would bias the average.
        self._state.restart(self._state.parameters)
        warnings.warn(
            f"A step was cut short while '{self.name}' was adding to its sums. Its average starts "
            "afresh from the present weights.",
            stacklevel=2,
        )

    def _values(self) -> Averages:
        state = self._state
        if not (count := sum(copy.samples() for copy in state.copies.values())):
            return {}
        recent, banked, closed = (state.owned(role) for role in state.copies)
        read = tensors.read
        return {
            key: (read(recent[key]) + read(banked[key]) + read(closed[key])) / count
            for key in recent
        }
