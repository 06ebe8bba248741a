"""Adafactor, which keeps a matrix's second moment as one row and one column."""

from keras_opt._optimizer import LearningRate, Rule, argument, saved_as
from keras_opt._trace import Slot, SlotValues, StepInfo, Value, ops


@saved_as("FusedAdafactor")
class FusedAdafactor(Rule):
    """Adafactor, which needs almost no state for a matrix. Matches the `transformers` package.

        a = min(rate, 1 / sqrt(t)) * max(epsilon_2, rms(w))
        b = 1 - t^beta_2_decay
        rows = b * rows + (1 - b) * mean(g * g + epsilon_1, along the last axis)
        columns = likewise, along the one before
        u = g / sqrt(rows / mean(rows)) / sqrt(columns)
        w -= a * weight_decay * w + a * u / max(1, rms(u) / clip_threshold)

    A variable with more than two axes is treated as a batch of matrices. A vector keeps a full
    second moment `v`. On a GPU the means along an axis run on `keras.ops`.

    >>> w = keras.Variable([[1.0, 2.0]])
    >>> ko.FusedAdafactor(0.25, scale_parameter=False).apply([np.array([[3.0, -3.0]])], [w])
    >>> w.numpy().round(4).tolist()
    [[0.75, 2.25]]

    Args:
        learning_rate: A number, a schedule, or a callable of no arguments.
        beta_1: If set, the steps are averaged in a momentum `m` with this decay.
        beta_2_decay: The exponent in `b` above. A new squared gradient has the weight
            `t^beta_2_decay`.
        epsilon_1: Added to the squared gradient.
        epsilon_2: The lower bound on `rms(w)`, so that weights near 0 still move.
        clip_threshold: The limit on the root mean square of `u`.
        relative_step: Whether to cap the learning rate at `1 / sqrt(t)`.
        scale_parameter: Whether to scale the step by the root mean square of the weights.
        weight_decay: Decoupled weight decay, as in AdamW.
        state_dtype: How `m` is stored: "float32", "bfloat16" or "int8".
        master_weights: Whether to keep a float32 master copy of each 16-bit variable.
        **kwargs: The arguments that all rules share, such as `groups` and `global_clipnorm`.

    State:
        4 bytes for each row and each column of a matrix, and for each element of a vector.
        `beta_1` adds 4 bytes per parameter.

    Reference:
        Shazeer and Stern, "Adafactor: Adaptive Learning Rates with Sublinear Memory Cost" (2018).
    """

    learning_rate: LearningRate = argument(1e-2)
    beta_1: float | None = argument(None, "[0, 1)")
    beta_2_decay: float = argument(-0.8, "(-inf, 0]")
    epsilon_1: float = argument(1e-30)
    epsilon_2: float = argument(1e-3)
    clip_threshold: float = argument(1.0, "(0, inf]")
    relative_step: bool = argument(True)
    scale_parameter: bool = argument(True)
    weight_decay: float = argument(0.0)

    def slots(self, shape: tuple[int, ...]) -> dict[str, Slot]:
        momentum = {} if self.beta_1 is None else {"m": Slot(small="signed")}
        return adafactor_slots(shape) | momentum

    def update(self, w: Value, g: Value, s: SlotValues, h: StepInfo) -> Value:
        a = ops.minimum(h.rate, 1 / ops.sqrt(h.t)) if self.relative_step else h.rate
        if self.scale_parameter:
            a = a * ops.maximum(self.epsilon_2, rms(w))
        step = adafactor_step(a, g, s, h, self.beta_2_decay, self.epsilon_1, self.clip_threshold)
        if self.beta_1 is not None:
            s.m = step = self.beta_1 * s.m + (1 - self.beta_1) * step
        return w - a * h.decay * w - step


def adafactor_slots(shape: tuple[int, ...]) -> dict[str, Slot]:
    if len(shape) < 2:
        return {"v": Slot()}
    rows, columns = (*shape[:-1], 1), (*shape[:-2], 1, shape[-1])
    return {"rows": Slot(shape=rows), "columns": Slot(shape=columns)}


def adafactor_step(
    a: Value, g: Value, s: SlotValues, h: StepInfo, power: float, epsilon: float, threshold: float
) -> Value:
    share, squares = h.t**power, g * g
    if len(h.shape) < 2:
        s.v = (1 - share) * s.v + share * (squares + epsilon)
        u = g / ops.sqrt(s.v)
    else:
        s.rows = (1 - share) * s.rows + share * (ops.mean(squares, -1) + epsilon)
        s.columns = (1 - share) * s.columns + share * (ops.mean(squares, -2) + epsilon)
        # Take each square root separately: a product or ratio of two moments can overflow or
        # underflow in float32.
        u = g * (ops.sqrt(ops.mean(s.rows, -2)) / ops.sqrt(s.rows)) * (1 / ops.sqrt(s.columns))
    return a / ops.maximum(1, rms(u) / threshold) * u


def rms(x: Value) -> Value:
    return ops.sqrt(ops.mean(x * x))
