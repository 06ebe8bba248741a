"""Gives our optimizers their model, and a place in `fit`, `evaluate` and `predict`."""

import contextlib
import functools
from collections.abc import Iterator, Sequence
from typing import Any

import keras

from keras_opt import _backend, _keras
from keras_opt._callbacks.monitor import Monitor
from keras_opt._callbacks.use_average import UseAverage
from keras_opt._keras.link import arguments_of
from keras_opt._optimizer.nesting import Nesting, link, models_in_training
from keras_opt._step import tables

Method = functools.partial[Any]  # Keras's own, bound to the model


def fit(model: keras.Model, plain: Method, *args: object, **kwargs: object) -> object:
    with _in_training(model):
        return infer(model, plain, *args, **kwargs)


def train_on_batch(model: keras.Model, plain: Method, *args: object, **kwargs: object) -> object:
    with _in_training(model):
        return plain(*args, **kwargs)


def infer(model: keras.Model, plain: Method, *args: object, **kwargs: object) -> object:
    link(model)
    arguments = arguments_of(plain, *args, **kwargs)
    given: Any = arguments.get("callbacks")
    is_list = isinstance(given, keras.callbacks.CallbackList)
    callbacks = given.callbacks if is_list else keras.tree.flatten(given or [])
    # Other callbacks must see the averaged weights, and the figures in the logs.
    first = [each for each in callbacks if isinstance(each, UseAverage | Monitor)]
    if not first:
        return plain(*args, **kwargs)
    callbacks[:] = [*first, *(each for each in callbacks if each not in first)]
    with _saving_averages(callbacks):
        return plain(**arguments | {"callbacks": given if is_list else callbacks})


@contextlib.contextmanager
def _in_training(model: keras.Model) -> Iterator[None]:
    models_in_training.append(model)
    try:
        for nesting in link(model):
            _check_variables(model, nesting)
        yield
    finally:
        models_in_training.remove(model)
        link(model)


def _check_variables(model: keras.Model, nesting: Nesting) -> None:
    """Checks before the step, since on JAX an error inside it leaves the model without weights."""
    has_halves = any(state.kind == "SparseDense" for state in nesting.states)
    if has_halves and model.built and not any(map(tables.is_table, model.weights)):
        raise tables.none_found()
    if not (_backend.FIT_IS_STATELESS and nesting.outermost is getattr(model, "optimizer", None)):
        return
    trained = set(map(id, model.trainable_variables))
    for part in (each for each in nesting.parts if each.outermost.built):
        if stray := [variable for variable in part.plan().variables if id(variable) not in trained]:
            raise ValueError(
                f"The optimizer was built for '{stray[0].path}', which the model does not train. "
                "Compile the model with a new optimizer, and keep the state with "
                "`keras_opt.carry_state`."
            )


@contextlib.contextmanager
def _saving_averages(callbacks: Sequence[keras.callbacks.Callback]) -> Iterator[None]:
    """A checkpoint in the middle of an epoch gets the average, as validation does."""
    with contextlib.ExitStack() as stack:
        for checkpoint in (x for x in callbacks if isinstance(x, keras.callbacks.ModelCheckpoint)):
            for use in (x for x in callbacks if isinstance(x, UseAverage)):
                if checkpoint.save_freq != "epoch":
                    around = use.on_test_begin, use.on_test_end
                    stack.enter_context(_keras.around_saving(checkpoint, *around))
        yield
