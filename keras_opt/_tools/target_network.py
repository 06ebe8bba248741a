"""A copy of a model that slowly follows its weights."""

import functools

import keras

from keras_opt import _checks, _keras
from keras_opt._backend import ops, tensors
from keras_opt._kernels.formats import FLOATS, NARROW, checked_master, wide_dtype
from keras_opt._types import Variable


class TargetNetwork:
    """Moves a target model's weights and normalization statistics toward an online model's.

        target += tau * (online - target)

    The constructor does not change the target. To start the two models equal, as is usual, copy the
    online weights into the target first. A 16-bit target is tracked in a float32 copy, so that a
    small `tau` is not lost to rounding.

    >>> online = keras.Sequential([keras.Input((1,)), keras.layers.Dense(1)])
    >>> target = keras.models.clone_model(online)
    >>> ko.TargetNetwork(online, target, tau=1.0).update()
    >>> bool(target.get_weights()[0] == online.get_weights()[0])
    True

    Args:
        online: The model that is trained.
        target: A model with weights of the same shapes.
        tau: How far an update moves the target, in [0, 1].
        every: The target moves once in this many calls of `update()`. Call `update()` after each
            training step.

    State:
        4 bytes for each 16-bit parameter of the target.
    """

    def __init__(
        self, online: keras.Layer, target: keras.Layer, tau: float = 0.005, every: int = 1
    ) -> None:
        self.tau = _checks.number("tau", tau, "[0, 1]")
        self.every = _checks.integer("every", every)
        self.online, self.target = online, target
        self._pairs = _paired_weights(online, target)
        make = functools.partial(keras.Variable, "zeros", trainable=False)
        self._calls = make((), "int")
        self._masters = {
            id(t): make(t.shape, "float32") for _, t in self._pairs if t.dtype in NARROW
        }

    @tensors.step_function
    def update(self) -> None:
        """Moves the target if it is due. Call after each step, eagerly or in a `tf.function`."""
        _keras.sync_state(self.online)
        _keras.sync_state(self.target)
        calls = tensors.known(tensors.read(self._calls)) + 1
        tensors.assign(self._calls, calls % self.every)
        tensors.when(calls % self.every == 0, (), self._move)

    def _move(self) -> None:
        for source, variable in self._pairs:
            value, master = tensors.read(source), self._masters.get(id(variable))
            if variable.dtype in FLOATS:
                dtype, old = wide_dtype(variable.dtype), tensors.read(variable)
                old = old if master is None else checked_master(tensors.read(master), old)
                value = ops.cast(value, dtype)
                value = value if self.tau == 1 else old + self.tau * (value - old)
            if master is not None:
                tensors.assign(master, value)
            tensors.assign(variable, ops.cast(value, variable.dtype))


def _paired_weights(online: keras.Layer, target: keras.Layer) -> list[tuple[Variable, Variable]]:
    if online is target or not all(getattr(model, "weights", None) for model in (online, target)):
        raise ValueError(
            "`online` and `target` must be two built models. Build or clone them first."
        )
    pairs = list(zip(online.weights, target.weights, strict=False))
    advice = "Make the target with `keras.models.clone_model(online)`."
    for a, b in pairs:
        if tuple(a.shape) != tuple(b.shape):
            raise ValueError(
                f"'{a.path}' of `online` has shape {tuple(a.shape)}, but '{b.path}' of `target` "
                f"has shape {tuple(b.shape)}. {advice}"
            )
    for name, model in (("online", online), ("target", target)):
        if len(model.weights) > len(pairs):
            raise ValueError(
                f"'{model.weights[len(pairs)].path}' of `{name}` has no counterpart. {advice}"
            )
    return [(a, b) for a, b in pairs if a is not b]
