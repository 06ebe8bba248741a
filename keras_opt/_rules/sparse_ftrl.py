"""Follow the regularized leader, on the touched rows only."""

from typing import Protocol

from keras_opt._optimizer import LearningRate, RowRule, argument, saved_as
from keras_opt._trace import Slot, SlotValues, StepInfo, Value, ops


@saved_as("SparseFtrl")
class SparseFtrl(RowRule):
    """`keras.optimizers.Ftrl` for tables. Its L1 term sets the weights of rare ids to exactly 0.

    On each touched row, where `p = -learning_rate_power`, and `l1`, `l2` and `shrinkage` are the
    three regularization strengths:

        w -= rate * weight_decay * w
        z += g + 2 * shrinkage * w - ((n + g * g)^p - n^p) / rate * w
        n += g * g
        w = (clip(z, -l1, l1) - z) / ((n^p + beta) / rate + 2 * l2)

    The weights are recomputed from `z` and `n`, so a row loses most of its initial value when it is
    first touched. An untouched row keeps its value, whereas Keras's `Ftrl` sets it to 0. While the
    learning rate is 0, as at the start of a warm-up, no row changes.

    >>> table = keras.Variable(np.zeros((2, 1), "float32"))
    >>> optimizer = ko.SparseFtrl(0.5, initial_accumulator_value=0.0)
    >>> optimizer.apply([ko.SparseRows([1], [[2.0]])], [table])
    >>> table.numpy().tolist()
    [[0.0], [-0.5]]

    Args:
        learning_rate: A number, a schedule, or a callable of no arguments.
        learning_rate_power: How fast the learning rate falls as `n` grows. With 0 the rate is
            constant.
        initial_accumulator_value: The initial value of `n`.
        l1_regularization_strength: The strength `l1` of the L1 penalty.
        l2_regularization_strength: The strength `l2` of the L2 penalty.
        l2_shrinkage_regularization_strength: The strength `shrinkage` of an L2 penalty that is
            added to the gradient of the touched rows.
        beta: Added to `n^p` in the denominator.
        weight_decay: Decoupled weight decay of the touched rows, applied before the step.
        stochastic_rounding: Whether to round a 16-bit table stochastically instead of to nearest.
        **kwargs: The arguments that all rules share, such as `groups` and `global_clipnorm`.

    State:
        8 bytes per parameter.

    Reference:
        McMahan et al., "Ad Click Prediction: a View from the Trenches" (2013).
    """

    learning_rate: LearningRate = argument(1e-3)
    learning_rate_power: float = argument(-0.5, "(-inf, 0]")
    initial_accumulator_value: float = argument(0.1, fixed=True)
    l1_regularization_strength: float = argument(0.0)
    l2_regularization_strength: float = argument(0.0)
    l2_shrinkage_regularization_strength: float = argument(0.0)
    beta: float = argument(0.0)
    weight_decay: float = argument(0.0)
    stochastic_rounding: bool = argument(True)

    def _slots(self) -> dict[str, Slot]:
        return {"n": Slot(start=self.initial_accumulator_value), "z": Slot()}

    def _update(self, w: Value, g: Value, s: SlotValues, h: StepInfo) -> Value:
        return ftrl_update(self, w, g, s, h)


class FtrlArguments(Protocol):
    learning_rate_power: float
    l1_regularization_strength: float
    l2_regularization_strength: float
    l2_shrinkage_regularization_strength: float
    beta: float


def ftrl_update(rule: FtrlArguments, w: Value, g: Value, s: SlotValues, h: StepInfo) -> Value:
    l1, l2 = rule.l1_regularization_strength, rule.l2_regularization_strength
    p, n = -rule.learning_rate_power, s.n + g * g
    decayed = w - h.rate * h.decay * w
    shrunk = g + 2 * rule.l2_shrinkage_regularization_strength * decayed
    root, per_rate = n**p, 1 / h.rate
    z = s.z + shrunk - (root - s.n**p) * per_rate * decayed
    excess = ops.clip(z, -l1, l1) - z
    # Avoid 0 / 0, which the quotient would be while `n` is 0.
    moved = ops.where(excess == 0, 0.0, excess / ((root + rule.beta) * per_rate + 2 * l2))
    s.n, s.z = ops.where(h.rate > 0, n, s.n), ops.where(h.rate > 0, z, s.z)
    return ops.where(h.rate > 0, moved, w)
