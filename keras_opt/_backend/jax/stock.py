"""Steps a stock Keras optimizer inside one of our wrappers, on JAX."""

from typing import Any

import keras
from keras import Variable

from keras_opt import _keras
from keras_opt._backend.jax.tensors import when


def apply(
    flag: Any, optimizer: keras.Optimizer, gradients: list[Any], variables: list[Variable]
) -> None:
    """One call of a stock optimizer, if `flag` is set."""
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
        for variable, value in zip([*built, *optimizer.variables], [*weights, *state], strict=True):
            variable.assign(value)

    when(flag, [*built, *optimizer.variables], act)
