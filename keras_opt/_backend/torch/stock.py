"""Steps a stock Keras optimizer inside one of our wrappers, on torch."""

from typing import Any

import keras
from keras import Variable

from keras_opt._backend.torch.tensors import writable


def apply(
    flag: Any, optimizer: keras.Optimizer, gradients: list[Any], variables: list[Variable]
) -> None:
    if flag:
        # Stock optimizers update in place even in a stateless call, so give them copies.
        writable([*variables, *optimizer.variables])
        optimizer.apply(gradients, variables)
