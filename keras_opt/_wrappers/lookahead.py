"""Slow weights that pull the fast ones back every few updates."""

from typing import Any

import keras

from keras_opt import _checks, _keras
from keras_opt._backend import tensors
from keras_opt._core.passes import Controls
from keras_opt._core.scalars import Flag, advance, both, select, value_of
from keras_opt._core.wrapper import StageWrapper
from keras_opt._keras import Tensor


@keras.saving.register_keras_serializable("keras_opt")
class Lookahead(StageWrapper):
    """Every `k` updates, moves slow weights toward the fast ones and restarts from there.

        slow += alpha * (w - slow);  w = slow       if k divides u

    The inner optimizer keeps its state. `averaged()` does not show the slow weights.

    >>> w = keras.Variable(0.0)
    >>> optimizer = ko.Lookahead(keras.optimizers.SGD(1.0), k=2)
    >>> for _ in range(2):
    ...     optimizer.apply([-1.0], [w])
    >>> float(w.numpy())
    1.0

    Args:
        inner_optimizer: Any Keras optimizer.
        alpha: How far the slow weights move, in [0, 1].
        k: The updates between two moves.
        slow_start: Where the slow weights start: "before_first_step" as in the paper, or
            "after_first_step" as in Paddle.
        name: The optimizer's name.

    State:
        4 bytes a parameter.

    Reference:
        Zhang et al., "Lookahead Optimizer: k steps forward, 1 step back" (2019).
    """

    _kind = "Lookahead"
    _copy_names = ("slow",)

    def __init__(
        self,
        inner_optimizer: _keras.Optimizer,
        alpha: float = 0.5,
        k: int = 5,
        slow_start: str = "before_first_step",
        name: str | None = None,
        **kwargs: Any,
    ) -> None:
        super().__init__(inner_optimizer, name, kwargs)
        self.alpha = _checks.number("alpha", alpha, "[0, 1]")
        self.k = _checks.integer("k", k)
        starts = ("before_first_step", "after_first_step")
        self.slow_start = _checks.choice("slow_start", slow_start, starts)

    def _seed_is_due(self) -> Flag:
        return self.slow_start == "before_first_step" and value_of(_keras.call_counter(self)) == 0

    def _tick(self, updates: Flag, dtype: str) -> Controls:
        u = advance(_keras.call_counter(self), updates)
        pulls = both(updates, u % self.k == 0)
        c = select(pulls, self.alpha, 0.0, dtype)
        if self.slow_start == "after_first_step":
            c = select(both(updates, u == 1), 1.0, c, dtype)
        return False, c, pulls

    def _forget_old_weights(self, kept: dict[int, Tensor]) -> None:
        for key, (slow,) in self._held.copies.items():
            if key in kept:
                tensors.assign(slow, kept[key])

    def _wrapper_config(self) -> dict[str, Any]:
        return {"alpha": self.alpha, "k": self.k, "slow_start": self.slow_start}
