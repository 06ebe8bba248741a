"""Lion, which steps by the sign of a momentum."""

from keras_opt._optimizer import LearningRate, Rule, argument, saved_as
from keras_opt._rules.adam import shrunk
from keras_opt._trace import Slot, SlotValues, StepInfo, Value, ops


@saved_as("FusedLion")
class FusedLion(Rule):
    """Lion, which moves each element by the full learning rate. Matches lion-pytorch.

        u = sign(beta_1 * m + (1 - beta_1) * g)
        w -= rate * (u + weight_decay * w)
        m = beta_2 * m + (1 - beta_2) * g

    Where the argument of `sign` is nearly 0, rounding decides the sign, so two backends can differ
    in that element by twice the learning rate.

    >>> w = keras.Variable([1.0, 2.0])
    >>> ko.FusedLion(0.25).apply([np.array([3.0, -3.0])], [w])
    >>> w.numpy().astype(float).round(4).tolist()
    [0.75, 2.25]

    Args:
        learning_rate: A number, a schedule, or a callable of no arguments.
        beta_1: The weight of the momentum in the step's direction.
        beta_2: The decay of the momentum.
        weight_decay: Decoupled weight decay, as in AdamW.
        cautious: Whether to zero the step where `u` and `g` differ in sign, and scale up the rest.
            See `ops.cautious`. It costs one more pass over the variables.
        state_dtype: How `m` is stored: "float32", "bfloat16" or "int8".
        master_weights: Whether to keep a float32 master copy of each 16-bit variable.
        **kwargs: The arguments that all rules share, such as `groups` and `global_clipnorm`.

    State:
        4 bytes per parameter.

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
        return lion_update(w, g, s, h, self.beta_1, self.beta_2, self.cautious)


def lion_update(
    w: Value, g: Value, s: SlotValues, h: StepInfo, beta_1: float, beta_2: float, cautious: bool
) -> Value:
    u = ops.sign(beta_1 * s.m + (1 - beta_1) * g)
    if cautious:
        u = ops.cautious(u, g)
    s.m = beta_2 * s.m + (1 - beta_2) * g
    return shrunk(w, h) - h.rate * u
