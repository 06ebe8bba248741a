"""Gives our optimizers their model, and a place in `fit`, `evaluate` and `predict`."""

import contextlib
import functools
from collections.abc import Iterator
from typing import Any

import keras

from keras_opt import _backend, _keras
from keras_opt._callbacks.monitor import probing
from keras_opt._keras.link import arguments_of
from keras_opt._link import callbacks
from keras_opt._link import tables as for_tables
from keras_opt._link.tables import raising_for_ids
from keras_opt._optimizer import skips
from keras_opt._optimizer.nesting import Nesting, link, models_in_training, releases
from keras_opt._saving import adapters
from keras_opt._state import relayout
from keras_opt._state.watch import own_writes
from keras_opt._step import tables
from keras_opt._step.release import refusal
from keras_opt._tools.batch_norm import guarded_statistics
from keras_opt._tools.training_inputs import Sample

Method = functools.partial[Any]  # Keras's own, bound to the model


def compile(model: keras.Model, plain: Method, *args: object, **kwargs: object) -> None:
    plain(*args, **kwargs)
    link(model)


def fit(model: keras.Model, plain: Method, *args: object, **kwargs: object) -> object:
    arguments = arguments_of(plain, *args, **kwargs)
    with _in_training(model) as nestings, raising_for_ids():
        for nesting in nestings:
            adapters.revive(nesting.states[0].owners)  # a part of the model may have been loaded
        sample, given = Sample(model, arguments), _callbacks_in(arguments)
        own = callbacks.for_fit(model, nestings, given, sample)
        own += for_tables.for_fit(model, arguments)
        if any(nesting.averages for nesting in nestings):
            sample.set_aside()
        with callbacks.saving_averages(own), probing(model, own):
            history = _call_with(model, plain, arguments, own)
        for nesting in nestings:
            nesting.rest()
        return history


def train_on_batch(model: keras.Model, plain: Method, *args: object, **kwargs: object) -> object:
    with _in_training(model) as nestings, raising_for_ids():
        for nesting in (each for each in nestings if not all(x.is_ready for x in each.states)):
            callbacks.prepare(model, nesting)
        with own_writes:  # JAX's trainer writes its results back
            logs = plain(*args, **kwargs)
        for nesting in filter(callbacks.can_skip, nestings):
            skips.check(nesting)
        return logs


def infer(model: keras.Model, plain: Method, *args: object, **kwargs: object) -> object:
    nestings, arguments = link(model), arguments_of(plain, *args, **kwargs)
    for_tables.for_inference(model, plain.func.__name__, arguments)
    try:
        with raising_for_ids():
            return _call_with(model, plain, arguments, callbacks.in_order(_callbacks_in(arguments)))
    except BaseException:
        if nestings:
            with own_writes:
                _keras.sync_state(model)  # or JAX's trainer would leave the model without weights
        raise


def infer_on_batch(model: keras.Model, plain: Method, *args: object, **kwargs: object) -> object:
    link(model)
    with own_writes, raising_for_ids():
        return plain(*args, **kwargs)


def _callbacks_in(arguments: dict[str, Any]) -> list[keras.callbacks.Callback]:
    given: Any = arguments.get("callbacks")
    is_list = isinstance(given, keras.callbacks.CallbackList)
    return list(given.callbacks) if is_list else keras.tree.flatten(given or [])


def _call_with(
    model: keras.Model, plain: Method, arguments: dict[str, Any], own: list[Any]
) -> object:
    given: Any = arguments.get("callbacks")
    if own == (before := _callbacks_in(arguments)):
        return plain(**arguments)
    if not isinstance(given, keras.callbacks.CallbackList):
        return plain(**arguments | {"callbacks": own})
    for callback in (each for each in own if each not in before):
        callback.set_model(model)
    given.callbacks = own
    try:
        return plain(**arguments)
    finally:
        given.callbacks = before


@contextlib.contextmanager
def _in_training(model: keras.Model) -> Iterator[list[Nesting]]:
    models_in_training.append(model)
    try:
        nestings = link(model)
        for nesting in nestings:
            _check_variables(model, nesting)
            for state in nesting.states:
                relayout.follow_model(state)
                state.compiled.discard_if_stale()
        is_guarded = any(map(callbacks.can_skip, nestings))
        with guarded_statistics(model) if is_guarded else contextlib.nullcontext():
            yield nestings
    finally:
        models_in_training.remove(model)
        for state in (state for nesting in link(model) for state in nesting.states):
            if state.released:  # the run was cut between a backward pass and its `apply`
                state.released.close()


def _check_variables(model: keras.Model, nesting: Nesting) -> None:
    """Checks before the step, since on JAX an error inside it leaves the model without weights."""
    nesting.check_release()
    if (
        _backend.backward
        and model.jit_compile
        and not model.run_eagerly
        and any(map(releases, nesting.states))
    ):
        raise refusal("`torch.compile` makes them all at once. Set `model.jit_compile = False`")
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
