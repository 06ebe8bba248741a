"""The twin of Keras's SGD."""

from keras_opt._optimizer import LearningRate, argument
from keras_opt._optimizer.twin import Twin, switch, twin
from keras_opt._rules.adam import shrunk
from keras_opt._rules.rmsprop import with_momentum
from keras_opt._trace import Slot, SlotValues, StepInfo, Value
from keras_opt._trace.values import Shape


@twin
class SGD(Twin):
    """`keras.optimizers.SGD`, fused. The momentum includes the rate of each earlier step.

        b = momentum * b - rate * g
        w += b                                  or momentum * b - rate * g, with nesterov

    State:
        4 bytes per parameter; none without momentum.
    """

    learning_rate: LearningRate = argument(0.01)
    momentum: float = argument(0.0, "[0, 1]")
    nesterov: bool = switch(False)

    def slots(self, shape: Shape) -> dict[str, Slot]:
        return {"b": Slot(small="signed")} if self.momentum else {}

    def update(self, w: Value, g: Value, s: SlotValues, h: StepInfo) -> Value:
        step = -h.rate * g
        b = with_momentum(s, step, self.momentum)
        return shrunk(w, h) + (self.momentum * b + step if self.nesterov else b)
