"""Adagrad with one accumulator per row."""

from keras_opt._optimizer import LearningRate, RowRule, argument, saved_as
from keras_opt._trace import RowSlot, Slot, SlotValues, StepInfo, Value, ops


@saved_as("RowwiseAdagrad")
class RowwiseAdagrad(RowRule):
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
        epsilon: Added to the square root of the accumulator.
        weight_decay: The weight decay. Only touched rows are decayed.
        weight_decay_mode: "decouple" as above, or "l2" to add `weight_decay * w` to `g` instead.
        max_norm: If set, a touched row with a larger norm is scaled down to this norm.
        initial_accumulator_value: The initial value of `a`.
        stochastic_rounding: Whether to round a 16-bit table stochastically instead of to nearest.
        **kwargs: The arguments that all rules share, such as `groups` and `global_clipnorm`.

    State:
        4 bytes per row.
    """

    learning_rate: LearningRate = argument(0.01)
    epsilon: float = argument(1e-8)
    weight_decay: float = argument(0.0)
    weight_decay_mode: str = argument("decouple", ("decouple", "l2"))
    max_norm: float | None = argument(None, "(0, inf)")
    initial_accumulator_value: float = argument(0.0, fixed=True)
    stochastic_rounding: bool = argument(True)

    def _slots(self) -> dict[str, Slot]:
        return {"a": RowSlot(start=self.initial_accumulator_value)}

    def _update(self, w: Value, g: Value, s: SlotValues, h: StepInfo) -> Value:
        decouples = self.weight_decay_mode == "decouple"
        if not decouples:
            g = g + h.decay * w
        s.a = s.a + ops.mean(g * g)
        moved = w - h.rate / (ops.sqrt(s.a) + self.epsilon) * g
        w = moved - h.rate * h.decay * w if decouples else moved
        if self.max_norm:
            norm = ops.norm(w)
            w = ops.where(norm > self.max_norm, w * (self.max_norm / norm), w)
        return w
