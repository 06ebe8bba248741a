"""RMSprop, with momentum and centering."""

from keras_opt._optimizer import LearningRate, Rule, argument, keyword_only, saved_as
from keras_opt._rules.adam import decayed
from keras_opt._trace import Slot, SlotValues, StepInfo, Value, ops


@saved_as("FusedRMSprop")
class FusedRMSprop(Rule):
    """RMSprop. Matches `torch.optim.RMSprop`, whose `alpha` is called `rho` here.

        g += weight_decay * w
        v = rho * v + (1 - rho) * g * g
        a = rho * a + (1 - rho) * g                     if centered, and else 0
        b = momentum * b + g / (sqrt(max(v - a * a, 0)) + epsilon)
        w -= rate * b

    torch omits the `max`, and gives NaN when a constant gradient makes `v - a * a` round below 0.
    Keras's RMSprop adds `epsilon` inside the square root, and includes the learning rate in `b`.

    >>> w = keras.Variable([1.0, 2.0])
    >>> ko.FusedRMSprop(0.025).apply([np.array([3.0, -3.0])], [w])
    >>> w.numpy().astype(float).round(4).tolist()
    [0.75, 2.25]

    Args:
        learning_rate: A number, a schedule, or a callable of no arguments.
        rho: The decay of `v` and `a`.
        momentum: The decay of `b`. With 0, `b` is not stored.
        epsilon: Added to the square root in the denominator.
        centered: Whether to divide by the gradient's standard deviation instead of its root mean
            square. `v` and `a` then stay in float32, because rounding errors would swamp
            `v - a * a`.
        weight_decay: L2 weight decay: `weight_decay * w` is added to the gradient.
        state_dtype: How `v` and `b` are stored: "float32", "bfloat16" or "int8".
        master_weights: Whether to keep a float32 master copy of each 16-bit variable.
        decoupled_weight_decay: Whether to apply the decay as Keras does, by
            `w -= rate * weight_decay * w`, instead of adding it to the gradient.
        **kwargs: The arguments that all rules share, such as `groups` and `global_clipnorm`.

    State:
        4 bytes per parameter, and 4 more for each of `momentum` and `centered`.

    Reference:
        Graves, "Generating Sequences With Recurrent Neural Networks" (2013), after Hinton (2012).
    """

    learning_rate: LearningRate = argument(1e-2)
    rho: float = argument(0.99, "[0, 1)")
    momentum: float = argument(0.0, "[0, 1]")
    epsilon: float = argument(1e-8)
    centered: bool = argument(False)
    weight_decay: float = argument(0.0)
    decoupled_weight_decay: bool = keyword_only(argument(False))

    def slots(self, shape: tuple[int, ...]) -> dict[str, Slot]:
        return rmsprop_slots(self.centered, self.momentum)

    def update(self, w: Value, g: Value, s: SlotValues, h: StepInfo) -> Value:
        w, g = decayed(w, g, h, self.decoupled_weight_decay)
        step = g / (ops.sqrt(tracked_variance(s, g, self.rho, self.centered)) + self.epsilon)
        return w - h.rate * with_momentum(s, step, self.momentum)


def rmsprop_slots(centered: bool, momentum: float) -> dict[str, Slot]:
    averages = {"v": Slot(), "a": Slot()} if centered else {"v": Slot(small="positive")}
    return averages | ({"b": Slot(small="signed")} if momentum else {})


def tracked_variance(s: SlotValues, g: Value, rho: float, centered: bool) -> Value:
    s.v = rho * s.v + (1 - rho) * g * g
    if not centered:
        return s.v
    s.a = rho * s.a + (1 - rho) * g
    return ops.maximum(s.v - s.a * s.a, 0)


def with_momentum(s: SlotValues, step: Value, momentum: float) -> Value:
    if momentum:
        s.b = step = momentum * s.b + step
    return step
