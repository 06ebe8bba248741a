"""Inspects the call stack to learn what Keras is doing, where Keras offers no hook for that."""

import dataclasses
import itertools
import sys
from collections.abc import Callable, Collection, Iterator
from types import FrameType
from typing import Any

from keras.src.saving import saving_lib

from keras_opt._keras import changed


def _frames() -> Iterator[FrameType]:
    """The frames of the call stack, from the innermost outward."""
    frame: FrameType | None = sys._getframe(1)
    while frame := frame and frame.f_back:
        yield frame


def _is_called_from(*modules: str) -> bool:
    return any(frame.f_globals.get("__name__", "").startswith(modules) for frame in _frames())


@dataclasses.dataclass(frozen=True)
class FileLoad:
    """One call of `load_model` or `load_weights`, which visits each layer and optimizer."""

    skips_mismatches: bool
    store: Any
    _failed: Collection[int]

    def when_done(self, action: Callable[[bool], None]) -> None:
        """Calls `action(succeeded)` if Keras closes the file after its last visit."""
        store, close, handled = self.store, self.store.close, sys.exception()

        def close_and_act() -> None:
            close()
            if file_load() is None:  # sharded weights also close a file to open the next
                is_cut_short = sys.exception() is not handled
                action(not is_cut_short and (self.skips_mismatches or not self._failed))

        store.close = close_and_act


def file_load(is_expected: bool = False) -> FileLoad | None:
    """The load that is under way. With `is_expected`, a call from Keras must be part of one."""
    visits = [frame for frame in _frames() if frame.f_code is saving_lib._load_state.__code__]
    if not visits:
        if is_expected and is_loading():
            raise changed("`saving_lib._load_state` for loading")
        return None
    root = visits[-1].f_locals
    failed = root["failed_saveables"]
    return FileLoad(root["skip_mismatch"], root["weights_store"], () if failed is None else failed)


def is_loading() -> bool:
    return _is_called_from("keras.src.saving")


def is_in_fit() -> bool:
    """Whether Keras's own `fit` is running. Only used to check that the link was made."""
    return any(
        frame.f_code.co_name == "fit" and frame.f_globals["__name__"].startswith("keras.src.")
        for frame in _frames()
    )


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


def is_compiled_by_trainer(model: object) -> bool:
    """Whether the step being traced is compiled by Keras alone, and by no decorator of a user's."""
    modules = (frame.f_globals.get("__name__", "") for frame in _frames())
    compilers = "jax._src.pjit", "tensorflow.python.eager.polymorphic_function"
    outside = itertools.dropwhile(lambda name: not name.startswith(compilers), modules)
    caller = next((name for name in outside if not name.startswith(("jax.", "tensorflow."))), "")
    is_decorated = hasattr(getattr(model, "train_step", None), "python_function")
    return caller.startswith("keras.src.") and not is_decorated
