"""What a model's file needs for our optimizers to resume, beyond the optimizer's own part."""

import functools

import keras
import numpy as np

from keras_opt import _keras
from keras_opt._link.training import Method
from keras_opt._optimizer.nesting import Nesting, inside, link, state_of
from keras_opt._state import stock
from keras_opt._types import Config, KerasOptimizer, Store


def get_compile_config(model: keras.Model, plain: Method) -> Config:
    """Keras would save the optimizer that was passed to `compile`, not the one that trains."""
    config = plain()
    if config and Nesting(model.optimizer).states:
        link(model)
        config["optimizer"] = _keras.serialized(model.optimizer)
    return config


def compile_from_config(model: keras.Model, plain: Method, config: Config) -> None:
    plain(config)
    _prepare_to_load(model)


def load_weights(model: keras.Model, plain: Method, *args: object, **kwargs: object) -> None:
    _prepare_to_load(model)
    plain(*args, **kwargs)


def _prepare_to_load(model: keras.Model) -> None:
    """Stops a stock wrapper around ours from loading our variables by their position."""
    for nesting in link(model):
        outer = [nesting.outermost]
        for optimizer in (each for each in outer if not state_of(each)):
            outer += inside(optimizer)
            if Nesting(optimizer).states:
                _keras.divert_loading(optimizer, functools.partial(_load_own, model, optimizer))


def _load_own(model: keras.Model, optimizer: KerasOptimizer, store: Store) -> None:
    _keras.divert_loading(optimizer, None)
    entries = {name: np.asarray(store[name]) for name in store.keys()}  # noqa: SIM118
    # Keras's scaler has no variable for its scale until it is built.
    if (
        optimizer is model.optimizer
        and not optimizer.built
        and any(x.ndim for x in entries.values())
    ):
        optimizer.build(model.trainable_variables)
    stock.load_own(optimizer, entries, whole=True)
