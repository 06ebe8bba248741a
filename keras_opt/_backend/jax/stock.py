"""Steps a stock Keras optimizer inside one of our wrappers, on JAX."""

import keras
from keras import Variable

from keras_opt import _keras
from keras_opt._backend.common import assign_all
from keras_opt._backend.jax.tensors import tensors
from keras_opt._backend.protocols import Stock
from keras_opt._backend.sparse_rows import Gradient
from keras_opt._types import Flag


class JaxStock(Stock):
    def apply(
        self,
        flag: Flag,
        optimizer: keras.Optimizer,
        gradients: list[Gradient],
        variables: list[Variable],
    ) -> None:
        built = _keras.built_variables(optimizer)

        def act() -> None:
            if not isinstance(optimizer, keras.optimizers.LossScaleOptimizer):
                optimizer.apply(gradients, variables)
                return
            # Its `apply` assigns inside a conditional, which JAX does not allow.
            given = {id(v): g for v, g in zip(variables, gradients, strict=True)}
            weights, state = optimizer.stateless_apply(
                [v.value for v in optimizer.variables],
                [given.get(id(v)) for v in built],
                [v.value for v in built],
            )
            assign_all([*built, *optimizer.variables], [*weights, *state])

        tensors.when(flag, [*built, *optimizer.variables], act)


stock = JaxStock()
