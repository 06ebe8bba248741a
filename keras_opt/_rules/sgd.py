"""Stochastic gradient descent with momentum."""

from keras_opt._optimizer import LearningRate, Rule, argument, keyword_only, saved_as
from keras_opt._rules.adam import decayed
from keras_opt._trace import Slot, SlotValues, StepInfo, Value, ops


@saved_as("FusedSGD")
class FusedSGD(Rule):
    """SGD with momentum. Matches `torch.optim.SGD`.

        g += weight_decay * w
        b = momentum * b + (1 - dampening) * g          b = g at the first update
        w -= rate * b                                   or g + momentum * b, with nesterov

    Keras's SGD includes the learning rate in `b`, so the two differ as soon as the rate changes.
    Keras's weight decay is also decoupled from the gradient.

    >>> w = keras.Variable([1.0, 2.0])
    >>> ko.FusedSGD(0.25, momentum=0.9).apply([np.array([3.0, -3.0])], [w])
    >>> w.numpy().astype(float).round(4).tolist()
    [0.25, 2.75]

    Args:
        learning_rate: A number, a schedule, or a callable of no arguments.
        momentum: The decay of `b`. With 0 there is no `b`, and the step is along `g`.
        dampening: The fraction of each gradient after the first that is left out of `b`.
        nesterov: Whether to use Nesterov momentum. It needs `momentum > 0` and `dampening=0`.
        weight_decay: L2 weight decay: `weight_decay * w` is added to the gradient.
        state_dtype: How `b` is stored: "float32", "bfloat16" or "int8".
        master_weights: Whether to keep a float32 master copy of each 16-bit variable.
        decoupled_weight_decay: Whether to apply the decay as Keras does, by
            `w -= rate * weight_decay * w`, instead of adding it to the gradient.
        **kwargs: The arguments that all rules share, such as `groups` and `global_clipnorm`.

    State:
        4 bytes per parameter; none without momentum.

    Reference:
        Sutskever et al., "On the importance of initialization and momentum in deep learning"
        (2013).
    """

    learning_rate: LearningRate = argument(1e-3)
    momentum: float = argument(0.0, "[0, 1]")
    dampening: float = argument(0.0, "[0, 1]")
    nesterov: bool = argument(False)
    weight_decay: float = argument(0.0)
    decoupled_weight_decay: bool = keyword_only(argument(False))

    def _check_arguments(self) -> None:
        if self.nesterov and (self.dampening or not self.momentum):
            raise ValueError(
                "`nesterov=True` needs a `momentum` above 0 and no `dampening`. "
                f"Received: momentum={self.momentum}, dampening={self.dampening}."
            )

    def slots(self, shape: tuple[int, ...]) -> dict[str, Slot]:
        return {"b": Slot(small="signed")} if self.momentum else {}

    def update(self, w: Value, g: Value, s: SlotValues, h: StepInfo) -> Value:
        w, g = decayed(w, g, h, self.decoupled_weight_decay)
        if not self.momentum:
            return w - h.rate * g
        s.b = ops.where(h.t == 1, g, self.momentum * s.b + (1 - self.dampening) * g)
        return w - h.rate * (g + self.momentum * s.b if self.nesterov else s.b)
