"""What a model's file needs for our optimizers to resume, beyond the optimizer's own part."""

import functools

import keras

from keras_opt import _keras
from keras_opt._keras import callers
from keras_opt._link import twin_configs
from keras_opt._link.training import Method
from keras_opt._optimizer.nesting import Nesting, inside, link, state_of
from keras_opt._saving import adapters
from keras_opt._saving.loading import entries_of
from keras_opt._state import stock
from keras_opt._types import Config, KerasOptimizer, Store, Variable

_TRAINABLE, _LORA = "trainable", "lora"  # keys beside the optimizer's config


def get_compile_config(model: keras.Model, plain: Method) -> Config:
    """Keras would save the optimizer that was passed to `compile`, not the one that trains."""
    link(model)
    config = plain()
    if config and Nesting(model.optimizer).states:
        own = twin_configs.as_stock(_keras.serialized(model.optimizer))
        config["optimizer"] = own | {_TRAINABLE: _trainable(model)}
        if ranks := adapters.ranks_of(model):
            config["optimizer"][_LORA] = ranks
    return config


def compile_from_config(model: keras.Model, plain: Method, config: Config) -> None:
    optimizer = config.get("optimizer")
    saved = optimizer if isinstance(optimizer, dict) and _TRAINABLE in optimizer else {}
    if saved:
        config = config | {"optimizer": twin_configs.as_twins(saved)}
    if saved and callers.is_loading():
        adapters.enable_again(model, saved.get(_LORA, []))
        _freeze_again(model, saved[_TRAINABLE])
    if saved and _is_hub_task(model):
        keras.Model.compile(model, **keras.saving.deserialize_keras_object(config))
        model.optimizer.build(model.trainable_variables)
    else:
        plain(config)
    _prepare_to_load(model)


def _is_hub_task(model: keras.Model) -> bool:
    """Keras would not compile a KerasHub task again, as it has a `compile` of its own.

    That method fills in defaults, and the config holds what it then passed on to Keras's.
    """
    return type(model).compile.__module__.startswith("keras_hub.")


def _parts(model: keras.Model) -> list[keras.Layer | Variable]:
    """Outer layers come first, since setting a layer's `trainable` sets that of all inside it."""
    return [*_keras.sublayers(model), *model.weights]


def _trainable(model: keras.Model) -> str:
    return "".join(str(int(part.trainable)) for part in _parts(model))


def _freeze_again(model: keras.Model, flags: str) -> None:
    """Keras forgets `trainable` of a variable, and of a layer that another makes in its `build`."""
    if len(parts := _parts(model)) == len(flags):
        for part, flag in zip(parts, flags, strict=True):
            if part.trainable != (flag == "1"):
                part.trainable = flag == "1"


def save_weights(model: keras.Model, plain: Method, *args: object, **kwargs: object) -> None:
    link(model)
    plain(*args, **kwargs)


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
    entries = entries_of(store)
    # Keras's scaler has no variable for its scale until it is built.
    if (
        optimizer is model.optimizer
        and not optimizer.built
        and any(x.ndim for x in entries.values())
    ):
        optimizer.build(model.trainable_variables)
    stock.load_own(optimizer, entries, whole=True)
