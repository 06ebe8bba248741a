"""A callback that swaps the averaged weights in for validation and for other callbacks."""

import contextlib
import functools
import warnings
from collections.abc import Iterator
from typing import Any

import keras

from keras_opt import _keras
from keras_opt._backend import tensors
from keras_opt._keras import callers
from keras_opt._optimizer.optimizer import outermost_of_ours
from keras_opt._state.averaging import Average
from keras_opt._tools.batch_norm import refresh_batch_norm
from keras_opt._types import KerasOptimizer, Tensor, Variable


class UseAverage(keras.callbacks.Callback):
    """Lets validation, checkpoints and early stopping see the averaged weights.

    Training itself always uses the training weights, even after loading a checkpoint that was saved
    with this callback. `fit` ends with the average in the model, and a later `fit` with this
    callback resumes from the training weights. Its position in the list of callbacks does not
    matter.

    >>> model = keras.Sequential([keras.Input((2,)), keras.layers.Dense(1)])
    >>> model.compile(ko.ExponentialAverage(ko.FusedAdam()), "mse")
    >>> x, y = np.ones((8, 2)), np.ones((8, 1))
    >>> history = model.fit(x, y, callbacks=[ko.callbacks.UseAverage()], verbose=0)

    Args:
        optimizer: The optimizer whose average to use, if the model has several, as a GAN does. None
            means `model.optimizer`.
        refresh_on: Inputs, as for `refresh_batch_norm`, on which to recompute the batch
            normalization statistics for the averaged weights. Training keeps its own statistics.
            The inputs are passed to the innermost model that contains all averaged variables.
            Arrays are read 32 rows at a time after every epoch, so pass a sample of large data.
            Without them, a model with batch normalization gets a warning, since the statistics of
            the training weights can make the average look much worse than it is.
    """

    def __init__(self, optimizer: KerasOptimizer = None, refresh_on: Any = None) -> None:
        super().__init__()
        if not isinstance(optimizer, keras.optimizers.Optimizer | None):
            raise ValueError(
                f"`optimizer` must be an optimizer. Received: optimizer={optimizer!r}."
            )
        if isinstance(refresh_on, Iterator):
            raise ValueError(
                "`refresh_on` is read after each epoch, and an iterator is used up after the "
                "first. Pass arrays, a dataset, or a list of batches."
            )
        self._chosen, self._refresh_on, self._has_warned = optimizer, refresh_on, False
        # Validation and `on_epoch_end` use the same average, so the statistics are computed once.
        self._refreshed: list[tuple[Variable, Tensor]] = []
        self._refreshed_at: list[int] = []
        self._to_hide: list[Average] = []

    def set_model(self, model: keras.Model) -> None:
        super().set_model(model)
        self._averages()
        self._refreshed = []
        # The weights must be swapped before any other callback looks at them.
        callbacks = callers.move_to_front(self)
        for callback in callbacks.callbacks if callbacks else ():
            if (
                isinstance(callback, keras.callbacks.ModelCheckpoint)
                and callback.save_freq != "epoch"
            ):
                showing = functools.partial(self._showing_to, callback, callbacks)
                _keras.around_saving(callback, showing)

    def _optimizer(self) -> KerasOptimizer:
        model = self.model  # on JAX, reading `self.model` copies `fit`'s values into the variables
        return self._chosen or getattr(model, "optimizer", None)

    def _averages(self) -> list[Average]:
        parts = [part for part in outermost_of_ours(self._optimizer()) if part._averages()]
        if not parts:
            raise ValueError(
                "UseAverage found no average in the model's optimizer. Wrap it in "
                "keras_opt.ExponentialAverage, StochasticWeightAverage or ModelAverage, or use "
                "ScheduleFreeAdamW. If the model has several optimizers, pass one as `optimizer`. "
                "For the average of `use_ema`, use Keras's SwapEMAWeights."
            )
        return [average for part in parts if part.built for average in part._averages()]

    def _build_if_loaded(self) -> None:
        # A loaded average and its training weights are applied only when the optimizer is built,
        # which Keras does late or never.
        optimizer = self._optimizer()
        is_waiting = any(part._state.pending for part in outermost_of_ours(optimizer))
        is_the_models = optimizer is getattr(self.model, "optimizer", None)
        if is_waiting and self.model.built and is_the_models:
            optimizer.build(self.model.trainable_variables)
        for part in outermost_of_ours(optimizer):
            if part.built:
                part._plan()  # checks restored state against the weights, before we swap them

    def _show(self) -> list[Average]:
        """Swaps the averages in. Returns those that were not already shown."""
        self._build_if_loaded()
        shown = [average for average in self._averages() if average.show()]
        if shown:
            self._give_statistics(shown)
        return shown

    def _give_statistics(self, averages: list[Average]) -> None:
        wanted = {id(p.variable) for average in averages for p in average.parameters}
        models = [x for x in _keras.sublayers(self.model) if isinstance(x, keras.Model)]
        owners = [each for each in models if wanted <= set(map(id, each.weights))]
        owner = min(owners, key=lambda each: len(each.weights), default=self.model)
        statistics = _keras.statistics_of(owner)
        if self._refresh_on is None:
            if statistics and not self._has_warned:
                self._has_warned = True
                warnings.warn(
                    f"The average of '{owner.name}' is evaluated with the batch normalization "
                    "statistics of the training weights, which can make it look much worse than it "
                    "is. Pass some training inputs: `UseAverage(refresh_on=x)`.",
                    stacklevel=2,
                )
            return
        calls = [average.calls() for average in averages]
        if self._refreshed and calls == self._refreshed_at:
            averages[0].park_statistics(statistics)
            for variable, value in self._refreshed:
                tensors.assign(variable, value)
        else:
            refresh_batch_norm(owner, self._refresh_on)
            self._refreshed = [(v, tensors.copy(tensors.read(v))) for v in statistics]
            self._refreshed_at = calls

    @contextlib.contextmanager
    def _showing_to(self, checkpoint: Any, callbacks: Any) -> Iterator[None]:
        if checkpoint.params is not callbacks.params:  # reused in a `fit` without this callback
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
