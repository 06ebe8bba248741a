"""Writes a twin in a model's config as its stock class, so that plain Keras opens the file too."""

import inspect
from typing import Any

import keras

from keras_opt._arguments.declarations import TWINS

_OURS = "keras_opt"  # a key beside `config`, with all that the stock class would refuse


def as_stock(config: Any) -> Any:
    if isinstance(config, list):
        return [as_stock(item) for item in config]
    if not isinstance(config, dict):
        return config
    name = str(config.get("class_name"))
    if name not in TWINS or config.get("registered_name") != f"keras_opt>{name}":
        return {key: as_stock(value) for key, value in config.items()}
    known = inspect.signature(getattr(keras.optimizers, name).__init__).parameters
    theirs = {
        key: value
        for key, value in config["config"].items()
        if key in known and (key == "learning_rate" or not isinstance(value, dict))  # a schedule
    }
    ours = {key: value for key, value in config["config"].items() if key not in theirs}
    return config | {
        "module": "keras.optimizers",
        "registered_name": None,
        "config": theirs,
        _OURS: ours,
    }


def as_twins(config: Any) -> Any:
    if isinstance(config, list):
        return [as_twins(item) for item in config]
    if not isinstance(config, dict):
        return config
    if _OURS not in config or (name := str(config.get("class_name"))) not in TWINS:
        return {key: as_twins(value) for key, value in config.items()}
    return {
        **{key: value for key, value in config.items() if key != _OURS},
        "module": TWINS[name].__module__,
        "registered_name": f"keras_opt>{name}",
        "config": config["config"] | config[_OURS],
    }
