"""Steps a stock Keras optimizer inside one of our wrappers, on torch."""

import keras
from keras import Variable

from keras_opt._backend.protocols import Stock
from keras_opt._backend.sparse_rows import Gradient
from keras_opt._backend.torch.tensors import writable
from keras_opt._types import Flag


class TorchStock(Stock):
    def apply(
        self,
        flag: Flag,
        optimizer: keras.Optimizer,
        gradients: list[Gradient],
        variables: list[Variable],
    ) -> None:
        if flag:
            # Stock optimizers update in place even in a stateless call, so give them copies.
            writable([*variables, *optimizer.variables])
            optimizer.apply(gradients, variables)


stock = TorchStock()
