"""Lookahead: slow weights that pull the fast weights back every few updates."""

from keras_opt._arguments.declarations import inner_optimizer
from keras_opt._kernels.actions import Blend
from keras_opt._kernels.scalars import both, select
from keras_opt._optimizer import Wrapper, argument, saved_as
from keras_opt._state.copies import Copy
from keras_opt._step.counters import Counters
from keras_opt._types import Flag, KerasOptimizer


@saved_as("Lookahead")
class Lookahead(Wrapper):
    """Every `k` updates, moves slow weights toward the trained weights and continues from there.

        slow += alpha * (w - slow);  w = slow       if k divides u

    The inner optimizer's state is not reset when that happens. The slow weights do not count as an
    average, so `averaged()` does not swap them in.

    >>> w = keras.Variable(0.0)
    >>> optimizer = ko.Lookahead(keras.optimizers.SGD(1.0), k=2)
    >>> for _ in range(2):
    ...     optimizer.apply([-1.0], [w])
    >>> float(w.numpy())
    1.0

    Args:
        inner_optimizer: Any Keras optimizer.
        alpha: How far the slow weights move, in [0, 1].
        k: The slow weights move once in this many updates.
        slow_start: When the slow weights are first copied from the variables: "before_first_step"
            as in the paper, or "after_first_step" as in Paddle.
        name: The optimizer's name.

    State:
        4 bytes a parameter.

    Reference:
        Zhang et al., "Lookahead Optimizer: k steps forward, 1 step back" (2019).
    """

    inner_optimizer: KerasOptimizer = inner_optimizer()
    alpha: float = argument(0.5, "[0, 1]")
    k: int = argument(5, "[1, inf)")
    slow_start: str = argument("before_first_step", ("before_first_step", "after_first_step"))

    def _declare_state(self) -> None:
        self._state.copies["slow"] = Copy("slow weights", pulls_weights=True)

    def _needs_seed(self, counters: Counters) -> Flag:
        return self.slow_start == "before_first_step" and counters.get(self._state.calls) == 0

    def _decide(self, is_update: Flag, counters: Counters, dtype: str) -> Blend:
        u = counters.advance(self._state.calls, is_update, self.k)
        pulls_back = both(is_update, u % self.k == 0)
        weight = select(pulls_back, self._value_of("alpha", dtype), 0.0, dtype)
        if self.slow_start == "after_first_step":
            weight = select(both(is_update, u == 1), 1.0, weight, dtype)
        return Blend(weight=weight, write_back=pulls_back)
