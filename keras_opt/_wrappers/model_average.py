"""Paddle's sliding-window average."""

from typing import Any

import keras

from keras_opt import _checks, _keras
from keras_opt._backend import tensors
from keras_opt._core.averaging import Average
from keras_opt._core.passes import Action, Controls, Member
from keras_opt._core.scalars import Flag, advance, both, either, real, select, value_of
from keras_opt._core.wrapper import StageWrapper
from keras_opt._keras import Tensor

# A float32 sum of more terms than this loses too much of each.
_BANK_EVERY = 16384


@keras.saving.register_keras_serializable("keras_opt")
class ModelAverage(StageWrapper):
    """Keeps the mean of the weights over the open window and the last closed one, as Paddle does.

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
        average_window_rate: The window's length as a share of all updates so far.
        min_average_window: The shortest window.
        max_average_window: The longest window.
        name: The optimizer's name.

    State:
        12 bytes a parameter, since the open sum is kept in two parts to stay accurate.
    """

    _kind = "ModelAverage"
    _action = Action.SUM
    _copy_names = ("recent", "banked", "closed")

    def __init__(
        self,
        inner_optimizer: _keras.Optimizer,
        average_window_rate: float = 0.15,
        min_average_window: int = 10000,
        max_average_window: int = 10000,
        name: str | None = None,
        **kwargs: Any,
    ) -> None:
        super().__init__(inner_optimizer, name, kwargs)
        self.average_window_rate = _checks.number("average_window_rate", average_window_rate)
        self.min_average_window = _checks.integer("min_average_window", min_average_window, 0)
        self.max_average_window = _checks.integer("max_average_window", max_average_window)
        if min_average_window > max_average_window:
            raise ValueError(
                "`min_average_window` must be at most `max_average_window`. Received: "
                f"min_average_window={min_average_window}, max_average_window={max_average_window}."
            )
        self._open = self._parts.store.add("open_samples", (), "int")
        self._closed = self._parts.store.add("closed_samples", (), "int")
        self._parts.average = Average(self, self._values)

    def _tick(self, updates: Flag, dtype: str) -> Controls:
        counter = _keras.call_counter(self)
        u, n = advance(counter, updates), advance(self._open, updates)
        # As a float32 tensor, because the product's rounding decides where Paddle's windows end.
        share = tensors.known(real(tensors.read(counter)) * self.average_window_rate)
        is_long = either(n >= self.max_average_window, real(n + 1) > share)
        closes = both(updates, both(n >= self.min_average_window, is_long))
        tensors.write(self._closed, select(closes, n, value_of(self._closed)))
        tensors.write(self._open, select(closes, 0, n))
        return updates, both(updates, u % _BANK_EVERY == 0), closes

    def _sample_counts(self) -> tuple[int, int, int]:
        """A way to share the samples out among the three sums."""
        return tensors.fetch(self._open), 0, tensors.fetch(self._closed)

    def _values(self) -> list[tuple[Member, Tensor | None]]:
        count = sum(self._sample_counts())

        def mean(member: Member) -> Tensor:
            recent, banked, closed = map(tensors.read, self._copies_of(member))
            return (recent + banked + closed) / count

        return [(member, mean(member) if count else None) for member in self._held.members]

    def _wrapper_config(self) -> dict[str, Any]:
        names = ("average_window_rate", "min_average_window", "max_average_window")
        return {name: getattr(self, name) for name in names}
