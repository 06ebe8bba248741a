"""Callbacks for optimizers that keep an average."""

import contextlib
import functools
from collections.abc import Iterator
from typing import Any

import keras

from keras_opt import _keras
from keras_opt._base.averaging import Average
from keras_opt._base.optimizer import outermost_of_ours
from keras_opt._keras import callers

__all__ = ["UseAverage"]


class UseAverage(keras.callbacks.Callback):
    """Lets validation, checkpoints and early stopping see the averaged weights.

    Training goes on from its own weights, also after loading a checkpoint that was written under
    this callback. `fit` ends with the average in the model, and a later `fit` with this callback
    goes on from the training weights again. Its place among the callbacks makes no difference.

    >>> model = keras.Sequential([keras.Input((2,)), keras.layers.Dense(1)])
    >>> model.compile(ko.ExponentialAverage(ko.FusedAdam()), "mse")
    >>> x, y = np.ones((8, 2)), np.ones((8, 1))
    >>> history = model.fit(x, y, callbacks=[ko.callbacks.UseAverage()], verbose=0)
    """

    def __init__(self) -> None:
        super().__init__()
        self._to_hide: list[Average] = []

    def set_model(self, model: keras.Model) -> None:
        super().set_model(model)
        self._averages()
        callbacks = callers.callback_list(self)
        if callbacks is None:
            return
        # The weights must be swapped before any other callback looks at them.
        others = [callback for callback in callbacks.callbacks if callback is not self]
        callbacks.callbacks = [self, *others]
        for callback in others:
            if (
                isinstance(callback, keras.callbacks.ModelCheckpoint)
                and callback.save_freq != "epoch"
            ):
                showing = functools.partial(self._showing_to, callback, callbacks)
                _keras.around_saving(callback, showing)

    def _averages(self) -> list[Average]:
        optimizer = getattr(self.model, "optimizer", None)
        parts = [part for part in outermost_of_ours(optimizer) if part._averages()]
        if not parts:
            raise ValueError(
                "UseAverage found no average in the model's optimizer. Wrap it in "
                "keras_opt.ExponentialAverage, StochasticWeightAverage or ModelAverage, or use "
                "ScheduleFreeAdamW."
            )
        return [average for part in parts if part.built for average in part._averages()]

    def _build_if_loaded(self) -> None:
        # Keras builds the optimizer late or never, and a file's average and parked weights wait.
        optimizer = self.model.optimizer
        if self.model.built and any(part._state.pending for part in outermost_of_ours(optimizer)):
            optimizer.build(self.model.trainable_variables)
        for part in outermost_of_ours(optimizer):
            if part.built:
                part._plan()  # which checks restored state against the weights, before they change

    def _show(self) -> list[Average]:
        """Returns those that were not shown before."""
        self._build_if_loaded()
        return [average for average in self._averages() if average.show()]

    @contextlib.contextmanager
    def _showing_to(self, checkpoint: Any, callbacks: Any) -> Iterator[None]:
        if checkpoint.params is not callbacks.params:  # it serves a later `fit`, without us
            yield
            return
        self.on_test_begin()
        try:
            yield
        finally:
            self.on_test_end()

    def on_train_begin(self, logs: Any = None) -> None:
        self._build_if_loaded()

    def on_epoch_begin(self, epoch: int, logs: Any = None) -> None:
        for average in self._averages():
            if not average.error.forbids_steps:
                average.hide()

    def on_epoch_end(self, epoch: int, logs: Any = None) -> None:
        self._show()

    def on_train_end(self, logs: Any = None) -> None:
        self._show()

    def on_test_begin(self, logs: Any = None) -> None:
        self._to_hide = self._show()

    def on_test_end(self, logs: Any = None) -> None:
        _keras.sync_state(self.model)
        while self._to_hide:
            self._to_hide.pop().hide()

    on_predict_begin = on_test_begin
    on_predict_end = on_test_end
