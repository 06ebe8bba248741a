"""Inspects the call stack to learn what Keras is doing, where Keras offers no hook for that.

Most functions return None, False or an empty list if they do not find the frame they look for. The
optimizer then behaves as if a user had called it directly.
"""

import dataclasses
import enum
import sys
from collections.abc import Callable, Collection, Iterator
from types import FrameType
from typing import Any, NamedTuple

import keras
from keras.src.optimizers.base_optimizer import BaseOptimizer
from keras.src.saving import saving_lib


def _frames() -> Iterator[FrameType]:
    """The frames of the call stack, from the innermost outward."""
    frame: FrameType | None = sys._getframe(1)
    while frame := frame and frame.f_back:
        yield frame


def _is_in_keras(frame: FrameType) -> bool:
    return frame.f_globals.get("__name__", "").startswith("keras.src.")


def move_to_front(callback: keras.callbacks.Callback) -> keras.callbacks.CallbackList | None:
    """Moves `callback` to the front of the `CallbackList` that is calling it. Returns that list."""
    owners = (frame.f_locals.get("self") for frame in _frames())
    lists = (owner for owner in owners if isinstance(owner, keras.callbacks.CallbackList))
    found = next((each for each in lists if callback in each.callbacks), None)
    if found is not None:
        found.callbacks = [callback, *(each for each in found.callbacks if each is not callback)]
    return found


def model(method: str | None = None) -> keras.Model | None:
    """The innermost model on the call stack. With `method`, only frames of that method count."""
    for frame in filter(_is_in_keras, _frames()):
        if method in (None, frame.f_code.co_name):
            owner = frame.f_locals.get("self")
            if isinstance(owner, keras.Model):
                return owner
    return None


class Purpose(enum.Enum):
    """What Keras is reading `optimizer.variables` for."""

    LOAD_BY_POSITION = enum.auto()  # a stock optimizer that wraps ours is loading its state
    GET_STATE_TREE = enum.auto()
    SET_STATE_TREE = enum.auto()
    TRAIN_ON_JAX = enum.auto()  # JAX's trainer is about to take the values out of all variables


_PURPOSES = {
    BaseOptimizer.load_own_variables.__code__: Purpose.LOAD_BY_POSITION,
    keras.Model.get_state_tree.__code__: Purpose.GET_STATE_TREE,
    keras.Model.set_state_tree.__code__: Purpose.SET_STATE_TREE,
}


def purpose_of_variables() -> Purpose | None:
    """Why Keras is reading `variables`. Call it from that property.

    It skips the frames of other `variables` properties, such as those of stock wrappers.
    """
    on_the_way = ("purpose_of_variables", "variables")
    reader = next(frame for frame in _frames() if frame.f_code.co_name not in on_the_way)
    if reader.f_code.co_name == "_get_jax_state":  # by name, as its module imports JAX
        return Purpose.TRAIN_ON_JAX
    return _PURPOSES.get(reader.f_code)


class StateTree(NamedTuple):
    optimizer_paths: Collection[str]
    trains_other_variables: bool  # whether its trainable variables differ from the model's


def state_tree() -> StateTree:
    """Describes the state tree that the running `set_state_tree` call is about to assign."""
    setting = next(f for f in _frames() if f.f_code is keras.Model.set_state_tree.__code__).f_locals
    model, trained = setting["self"], setting["state_tree"].get("trainable_variables")
    own = {variable.path for variable in model.trainable_variables}
    differs = trained is not None and model._flatten_nested_dict(trained).keys() != own
    return StateTree(setting["path_value_dict"], differs)


@dataclasses.dataclass(frozen=True)
class FileLoad:
    """One call of `load_model` or `load_weights`, which visits each layer and optimizer."""

    skips_mismatches: bool
    _store: Any
    _failed: Collection[int]

    def when_done(self, action: Callable[[bool], None]) -> None:
        """Calls `action(succeeded)` once Keras has visited every layer and optimizer."""
        store, close, handled = self._store, self._store.close, sys.exception()

        def close_and_act() -> None:
            close()
            if file_load() is None:  # sharded weights also close a file to open the next
                is_cut_short = sys.exception() is not handled
                action(not is_cut_short and (self.skips_mismatches or not self._failed))

        store.close = close_and_act


def file_load() -> FileLoad | None:
    visits = [frame for frame in _frames() if frame.f_code is saving_lib._load_state.__code__]
    if not visits:
        return None
    root = visits[-1].f_locals
    failed = root["failed_saveables"]
    return FileLoad(root["skip_mismatch"], root["weights_store"], () if failed is None else failed)


def _is_called_from(*modules: str) -> bool:
    return any(frame.f_globals.get("__name__", "").startswith(modules) for frame in _frames())


def is_traced_by_keras() -> bool:
    """Whether TensorFlow's trainer is tracing one of its steps, or Keras is inferring shapes."""
    infers = any(frame.f_code.co_name == "compute_output_spec" for frame in _frames())
    return infers or _is_called_from("keras.src.backend.tensorflow.trainer")


def is_exporting() -> bool:
    """Whether Keras, or the framework's own tool, is tracing a model in order to export it."""
    return _is_called_from(
        "keras.src.export",
        "tensorflow.python.saved_model.save",
        "tensorflow.lite",
        "jax._src.export",
        "jax.experimental.jax2tf",
    )


def models() -> list[keras.Model]:
    """All Keras models on the call stack, from the innermost outward."""
    owners = (frame.f_locals.get("self") for frame in filter(_is_in_keras, _frames()))
    return [owner for owner in owners if isinstance(owner, keras.Model)]
