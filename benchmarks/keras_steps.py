"""The optimizers that the dense benchmarks compare, and their step as `fit` runs it."""

from collections.abc import Callable, Sequence

import keras
import numpy as np
from keras.optimizers import Optimizer

import keras_opt as ko

Shapes = Sequence[tuple[int, ...]]
Step = Callable[[], object]

WORKS = ("adam", "stack")
WEIGHT_DECAY, CLIP_NORM, AVERAGE_DECAY = 0.004, 1.0, 0.99
LOOKAHEAD_CYCLE = 5


def weights_and_gradients(shapes: Shapes) -> tuple[list[np.ndarray], list[np.ndarray]]:
    """Fresh arrays with the same numbers for every contender."""
    rng = np.random.default_rng(0)
    arrays = [0.02 * rng.standard_normal(shape, "float32") for shape in (*shapes, *shapes)]
    return arrays[: len(shapes)], arrays[len(shapes) :]


def our_optimizer(work: str, state_dtype: str = "float32", lookahead: bool = False) -> Optimizer:
    if work == "adam":
        return ko.FusedAdam(weight_decay=WEIGHT_DECAY, state_dtype=state_dtype)
    inner = ko.FusedAdam(weight_decay=WEIGHT_DECAY, global_clipnorm=CLIP_NORM)
    if lookahead:
        inner = ko.Lookahead(inner, k=LOOKAHEAD_CYCLE)
    return ko.FP16Optimizer(ko.ExponentialAverage(inner, decay=AVERAGE_DECAY), init_scale=1.0)


def stock_optimizer(work: str) -> Optimizer:
    if work == "adam":
        return keras.optimizers.AdamW(weight_decay=WEIGHT_DECAY)
    rule = keras.optimizers.AdamW(
        weight_decay=WEIGHT_DECAY,
        global_clipnorm=CLIP_NORM,
        use_ema=True,
        ema_momentum=AVERAGE_DECAY,
    )
    return keras.optimizers.LossScaleOptimizer(rule, initial_scale=1.0)


def eager_step(optimizer: Optimizer, gradients: list, variables: list[keras.Variable]) -> Step:
    import torch

    def step() -> None:
        with torch.no_grad():
            optimizer.apply(gradients, variables)

    return step


def graph_step(optimizer: Optimizer, gradients: list, variables: list[keras.Variable]) -> Step:
    import tensorflow as tf

    @tf.function
    def update(gradients: list) -> None:
        optimizer.apply(gradients, variables)

    return lambda: update(gradients)


def donating_step(optimizer: Optimizer, gradients: list, variables: list[keras.Variable]) -> Step:
    import jax

    def pure(carried: tuple[list, list], gradients: list) -> tuple[list, list]:
        weights, state = carried
        return optimizer.stateless_apply(state, gradients, weights)

    update = jax.jit(pure, donate_argnums=0, keep_unused=True)
    carried = tuple([v.value.copy() for v in group] for group in (variables, optimizer.variables))

    def step() -> None:
        nonlocal carried
        carried = jax.block_until_ready(update(carried, gradients))

    return step


def keras_step(optimizer: Optimizer, shapes: Shapes) -> Step:
    """One update of new variables: eager on torch, a graph on TensorFlow, donated jit on JAX."""
    weights, gradients = weights_and_gradients(shapes)
    variables = [keras.Variable(weight) for weight in weights]
    optimizer.build(variables)
    return step_of(optimizer, gradients, variables)


def step_of(optimizer: Optimizer, gradients: list, variables: list[keras.Variable]) -> Step:
    make = {"torch": eager_step, "tensorflow": graph_step, "jax": donating_step}
    tensors = [keras.ops.convert_to_tensor(gradient) for gradient in gradients]
    return make[keras.backend.backend()](optimizer, tensors, variables)


class Idle:
    """Stands in for `optimizer` in a compiled step: takes the same arguments, and does nothing."""

    def __init__(self, optimizer: Optimizer) -> None:
        self.optimizer = optimizer

    def build(self, variables: list[keras.Variable]) -> None:
        self.optimizer.build(variables)
        self.variables = self.optimizer.variables

    def apply(self, gradients: list, variables: list[keras.Variable]) -> None:
        import tensorflow as tf

        # A graph is handed only the variables that it mentions. This reads none of them.
        for variable in (*variables, *self.variables):
            tf.identity(variable.value.handle)

    def stateless_apply(self, state: list, gradients: list, weights: list) -> tuple[list, list]:
        return weights, state
