"""Lion, which steps by the sign of a momentum."""

import keras

from keras_opt._base.rule import (
    LearningRate,
    Rule,
    Slot,
    SlotValues,
    StepInfo,
    Value,
    argument,
    ops,
)


@keras.saving.register_keras_serializable("keras_opt")
class FusedLion(Rule):
    """Lion, with the numbers of lion-pytorch. Every element moves by the whole rate.

        u = sign(beta_1 * m + (1 - beta_1) * g)
        w -= rate * (u + weight_decay * w)
        m = beta_2 * m + (1 - beta_2) * g

    Where the sum under `sign` is nearly 0, rounding decides it, so two backends can differ there by
    twice the rate.

    >>> w = keras.Variable([1.0, 2.0])
    >>> ko.FusedLion(0.25).apply([np.array([3.0, -3.0])], [w])
    >>> w.numpy().astype(float).round(4).tolist()
    [0.75, 2.25]

    Args:
        learning_rate: A number, a schedule, or a callable of no arguments.
        beta_1: The weight of the momentum in the step's direction.
        beta_2: The decay of the momentum.
        weight_decay: The decay of the weights, apart from the gradient.
        cautious: Whether the step leaves out each element in which `u` and `g` differ in sign, and
            scales up the others. See `ops.cautious`. It takes one more pass.
        state_dtype: How `m` is stored: "float32", "bfloat16" or "int8".
        master_weights: Whether a 16-bit variable has a float32 master.
        **kwargs: `groups`, and Keras's own optimizer arguments.

    State:
        4 bytes a parameter.

    Reference:
        Chen et al., "Symbolic Discovery of Optimization Algorithms" (2023).
    """

    learning_rate: LearningRate = argument(1e-4)
    beta_1: float = argument(0.9, "[0, 1)")
    beta_2: float = argument(0.99, "[0, 1)")
    weight_decay: float = argument(0.0)
    cautious: bool = argument(False)

    def slots(self, shape: tuple[int, ...]) -> dict[str, Slot]:
        return {"m": Slot(small="signed")}

    def update(self, w: Value, g: Value, s: SlotValues, h: StepInfo) -> Value:
        u = ops.sign(self.beta_1 * s.m + (1 - self.beta_1) * g)
        if self.cautious:
            u = ops.cautious(u, g)
        s.m = self.beta_2 * s.m + (1 - self.beta_2) * g
        return w - h.rate * h.decay * w - h.rate * u
