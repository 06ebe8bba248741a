"""Puts our code around public methods of `keras.Model`, which offers an optimizer no hooks."""

import functools
import inspect
import weakref
from collections.abc import Callable
from typing import Any, TypeAlias

import keras

# (model, the plain method bound to it, *args, **kwargs) -> the method's result
Around: TypeAlias = Callable[..., Any]

# The models that may hold a compiled step, which is stale once one of their tables grows.
models_in_use: "weakref.WeakSet[keras.Model]" = weakref.WeakSet()


def wrap(name: str, around: Around, where_defined: bool = False) -> None:
    """`where_defined` is for `compile`, which Keras must not find overridden in `Model`."""
    owners = (cls for cls in keras.Model.__mro__ if name in vars(cls))
    plain = getattr(keras.Model, name)

    @functools.wraps(plain)
    def method(model: keras.Model, /, *args: object, **kwargs: object) -> object:
        models_in_use.add(model)
        return around(model, functools.partial(plain, model), *args, **kwargs)

    setattr(next(owners) if where_defined else keras.Model, name, method)


_signature = functools.cache(inspect.signature)


def arguments_of(plain: functools.partial[Any], *args: object, **kwargs: object) -> dict[str, Any]:
    """The arguments of a call of a plain method, by name."""
    _, *given = _signature(plain.func).bind(None, *args, **kwargs).arguments.items()
    others = dict(given).pop("kwargs", {})
    return {name: value for name, value in given if name != "kwargs"} | others
