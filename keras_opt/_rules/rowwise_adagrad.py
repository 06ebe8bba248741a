"""Adagrad with one accumulator per row."""

from typing import Any

import keras

from keras_opt import _checks
from keras_opt._backend import ops
from keras_opt._core.passes import Formula, Hyper, Slot, State
from keras_opt._core.rule import Rule
from keras_opt._keras import Tensor


@keras.saving.register_keras_serializable("keras_opt")
class RowwiseAdagrad(Rule):
    """FBGEMM's Adagrad for tables, with one accumulator `a` per row.

    On each touched row:

        a += mean(g * g)
        w -= rate * g / (sqrt(a) + epsilon) + rate * weight_decay * w
        w *= min(1, max_norm / norm(w))         if max_norm is set

    >>> table = keras.Variable(np.zeros((2, 2), "float32"))
    >>> ko.RowwiseAdagrad(0.5).apply([ko.SparseRows([1], [[2.0, -2.0]])], [table])
    >>> table.numpy().tolist()
    [[0.0, 0.0], [-0.5, 0.5]]

    Args:
        learning_rate: A number, a schedule, or a callable of no arguments.
        epsilon: Added to the root of the accumulator.
        weight_decay: The decay of the touched rows.
        weight_decay_mode: "decouple" as above, or "l2" to add `weight_decay * w` to `g` instead.
        max_norm: If set, a touched row with a larger norm is scaled down to it.
        initial_accumulator_value: Where `a` starts.
        stochastic_rounding: Whether a 16-bit table is rounded stochastically, or to nearest.
        **kwargs: `groups`, and Keras's own optimizer arguments.

    State:
        4 bytes a row.
    """

    _kind = "RowwiseAdagrad"

    def __init__(
        self,
        learning_rate: Any = 0.01,
        epsilon: float = 1e-8,
        weight_decay: float | None = 0.0,
        weight_decay_mode: str = "decouple",
        max_norm: float | None = None,
        initial_accumulator_value: float = 0.0,
        stochastic_rounding: bool = True,
        **kwargs: Any,
    ) -> None:
        super().__init__(learning_rate, weight_decay, **kwargs)
        self.epsilon = _checks.number("epsilon", epsilon)
        self.weight_decay_mode = _checks.choice(
            "weight_decay_mode", weight_decay_mode, ("decouple", "l2")
        )
        self.max_norm = _checks.positive_or_none("max_norm", max_norm)
        self.initial_accumulator_value = _checks.number(
            "initial_accumulator_value", initial_accumulator_value
        )
        self.stochastic_rounding = _checks.flag("stochastic_rounding", stochastic_rounding)

    def _adagrad(self, w: Tensor, g: Tensor, state: State, h: Hyper) -> tuple[Tensor, State]:
        decouples = self.weight_decay_mode == "decouple"
        if h.decay and not decouples:
            g = g + h.decay * w
        a = state[0] + h.row_mean(g * g)
        moved = w - h.rate / (ops.sqrt(a) + self.epsilon) * g
        w = moved - h.rate * h.decay * w if h.decay and decouples else moved
        if self.max_norm:
            norm = ops.sqrt(ops.sum(w * w, axis=1, keepdims=True))
            w = ops.where(norm > self.max_norm, w * (self.max_norm / norm), w)
        return w, (a, *state[1:])

    def _formula(self) -> Formula:
        return Formula(
            "rowwise_adagrad",
            self._adagrad,
            (self.epsilon, self.weight_decay_mode == "decouple", self.max_norm or 0.0),
            (Slot("a", per="row", initial_value=self.initial_accumulator_value),),
            is_row_wise=True,
            dithers=self.stochastic_rounding,
        )

    def _rule_config(self) -> dict[str, Any]:
        return {
            "epsilon": self.epsilon,
            "weight_decay_mode": self.weight_decay_mode,
            "max_norm": self.max_norm,
            "initial_accumulator_value": self.initial_accumulator_value,
            "stochastic_rounding": self.stochastic_rounding,
        }
