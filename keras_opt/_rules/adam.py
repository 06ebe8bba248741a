"""Adam and AdamW with a step count per variable."""

from keras_opt._optimizer import LearningRate, Rule, argument, keyword_only, saved_as
from keras_opt._trace import Slot, SlotValues, StepInfo, Value, ops
from keras_opt._trace.values import Operand


@saved_as("FusedAdam")
class FusedAdam(Rule):
    """Adam or AdamW in one pass over all variables. Matches torch and DeepSpeed.

    Each variable has its own step count `t`, so a variable that starts training late gets the right
    bias correction. `epsilon` is added after that correction, whereas Keras's Adam adds it before.

        g += weight_decay * w                   unless adam_w_mode
        m = beta_1 * m + (1 - beta_1) * g
        v = beta_2 * v + (1 - beta_2) * g * g
        w -= rate * weight_decay * w            if adam_w_mode
        w -= rate * (m / (1 - beta_1^t)) / (sqrt(v / (1 - beta_2^t)) + epsilon)

    >>> w = keras.Variable([1.0, 2.0])
    >>> ko.FusedAdam(0.25).apply([np.array([3.0, -3.0])], [w])
    >>> w.numpy().round(4).tolist()
    [0.75, 2.25]

    Args:
        learning_rate: A number, a schedule, or a callable of no arguments.
        beta_1: The decay of the first moment.
        beta_2: The decay of the second moment.
        epsilon: Added to the square root of the bias-corrected second moment.
        weight_decay: The strength of the weight decay.
        adam_w_mode: Whether the weight decay is decoupled (AdamW) or added to the gradient (L2).
        bias_correction: Whether the moments are divided by `1 - beta^t`.
        amsgrad: Whether the step uses the largest `v` so far instead of the current one.
        state_dtype: How the moments are stored: "float32", "bfloat16" or "int8". The smaller two
            are rounded stochastically.
        master_weights: Whether to keep a float32 master copy of each 16-bit variable. Without one,
            the variable is rounded stochastically, so that small updates still count on average.
        cautious: Whether to zero the step where `m` and `g` differ in sign, and scale up the rest.
            See `ops.cautious`. It costs one more pass over the variables.
        **kwargs: The arguments that all rules share, such as `groups` and `global_clipnorm`.

    State:
        8 bytes per parameter, or 4 with "bfloat16" and 2.06 with "int8". `amsgrad` adds 50%, and a
        master copy adds 4 bytes.

    References:
        Kingma and Ba, "Adam" (2015); Loshchilov and Hutter, "Decoupled Weight Decay
        Regularization" (2019); Reddi et al., "On the Convergence of Adam and Beyond" (2018).
    """

    learning_rate: LearningRate = argument(1e-3)
    beta_1: float = argument(0.9, "[0, 1)")
    beta_2: float = argument(0.999, "[0, 1)")
    epsilon: float = argument(1e-8)
    weight_decay: float = argument(0.0)
    adam_w_mode: bool = argument(True)
    bias_correction: bool = argument(True)
    amsgrad: bool = argument(False)
    cautious: bool = keyword_only(argument(False))

    def slots(self, shape: tuple[int, ...]) -> dict[str, Slot]:
        return adam_slots(self.amsgrad)

    def update(self, w: Value, g: Value, s: SlotValues, h: StepInfo) -> Value:
        if not self.adam_w_mode:
            g = g + h.decay * w
        track_moments(s, g, self.beta_1, self.beta_2)
        m, v = moments_to_use(s, g, self.cautious, self.amsgrad)
        if self.adam_w_mode:
            w = shrunk(w, h)
        c1 = h.bias_correction(self.beta_1) if self.bias_correction else 1.0
        c2 = h.bias_correction(self.beta_2) if self.bias_correction else 1.0
        return w - adam_step(h.rate, m, v, c1, c2, self.epsilon)


def adam_slots(amsgrad: bool = False) -> dict[str, Slot]:
    moments = {"m": Slot(small="signed"), "v": Slot(small="positive")}
    return moments | ({"vmax": Slot(small="positive")} if amsgrad else {})


def shrunk(w: Value, h: StepInfo) -> Value:
    """The weights after decoupled weight decay."""
    return w - h.rate * h.decay * w


def decayed(w: Value, g: Value, h: StepInfo, is_decoupled: bool) -> tuple[Value, Value]:
    """Returns `(w, g)` with the weight decay applied to `w` if decoupled, and otherwise to `g`."""
    return (shrunk(w, h), g) if is_decoupled else (w, g + h.decay * w)


def track_moments(s: SlotValues, g: Value, beta_1: float, beta_2: float) -> None:
    s.m = beta_1 * s.m + (1 - beta_1) * g
    s.v = beta_2 * s.v + (1 - beta_2) * g * g


def moments_to_use(s: SlotValues, g: Value, cautious: bool, amsgrad: bool) -> tuple[Value, Value]:
    m = ops.cautious(s.m, g) if cautious else s.m
    if amsgrad:
        s.vmax = ops.maximum(s.vmax, s.v)
    return m, s.vmax if amsgrad else s.v


def adam_step(rate: Operand, m: Value, v: Value, c1: Operand, c2: Operand, epsilon: float) -> Value:
    """`rate * (m / c1) / (sqrt(v / c2) + epsilon)`, with one division for each element."""
    root_c2 = ops.sqrt(c2)
    return rate / c1 * root_c2 * m / (ops.sqrt(v) + epsilon * root_c2)
