"""A callback that swaps the averaged weights in for validation and for other callbacks."""

import warnings
from collections.abc import Iterable, Iterator
from typing import Any

import keras

from keras_opt import _keras
from keras_opt._backend import tensors
from keras_opt._optimizer.nesting import Nesting
from keras_opt._state.averaging import Average
from keras_opt._tools.batch_norm import refresh_batch_norm
from keras_opt._types import KerasOptimizer, Tensor, Variable


class UseAverage(keras.callbacks.Callback):
    """Chooses how `fit` uses an average, or lets `evaluate` and `predict` use it.

    Without this callback, `fit` already validates, saves and ends with an optimizer's average, and
    trains on from the training weights. Pass it to give `refresh_on`, or for an optimizer with
    `use_average=False`. Its position in the list of callbacks does not matter.

    >>> model = keras.Sequential([keras.Input((2,)), keras.layers.Dense(1)])
    >>> model.compile(ko.ExponentialAverage(ko.FusedAdam()), "mse")
    >>> x, y = np.ones((8, 2)), np.ones((8, 1))
    >>> history = model.fit(x, y, callbacks=[ko.callbacks.UseAverage(refresh_on=x)], verbose=0)

    Args:
        optimizer: The optimizer whose average to use, if the model has several, as a GAN does. None
            means `model.optimizer`.
        refresh_on: Inputs, as for `refresh_batch_norm`, on which to recompute the batch
            normalization statistics for the averaged weights. Training keeps its own statistics.
            The inputs are passed to the innermost model that contains all averaged variables.
            Arrays are read 32 rows at a time after every epoch, so pass a sample of large data.
            None means about 1,000 rows of what `fit` trains on.
    """

    only_in_use = False  # whether it leaves out an average with `use_average=False`

    def __init__(self, optimizer: KerasOptimizer | None = None, refresh_on: Any = None) -> None:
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
        self.optimizer, self._refresh_on, self._has_warned = optimizer, refresh_on, False
        self.sample: Iterable[Any] | None = None  # of the inputs, from the last `fit`
        # Validation and `on_epoch_end` use the same average, so the statistics are computed once.
        self._refreshed: list[tuple[Variable, Tensor]] = []
        self._refreshed_at: list[int] = []
        self._to_swap_out: list[Average] = []

    def set_model(self, model: keras.Model) -> None:
        super().set_model(model)
        self._refreshed = []
        if not self._nesting().averages:
            raise ValueError(
                "UseAverage found no average in the model's optimizer. Wrap it in "
                "keras_opt.ExponentialAverage, StochasticWeightAverage or ModelAverage, or use "
                "ScheduleFreeAdamW. If the model has several optimizers, pass one as `optimizer`. "
                "For the average of `use_ema`, use Keras's SwapEMAWeights."
            )

    def _nesting(self) -> Nesting:
        model = self.model  # on JAX, reading `self.model` copies `fit`'s values into the variables
        return Nesting(self.optimizer or getattr(model, "optimizer", None))

    def _averages(self) -> list[Average]:
        # A loaded average is applied when the optimizer is built, which Keras does late or never.
        nesting, model = self._nesting(), self.model
        is_waiting = any(state.pending for state in nesting.states)
        if is_waiting and model.built and getattr(model, "optimizer", None) is nesting.outermost:
            model.optimizer.build(model.trainable_variables)
        return nesting.built_averages(self.only_in_use)

    def _swap_in(self, is_brief: bool = False) -> list[Average]:
        """Returns the averages that were not swapped in already."""
        swapped = [average for average in self._averages() if average.swap_in(is_brief)]
        if swapped:
            self._give_statistics(swapped)
        return swapped

    def _owner_of(self, variables: Iterable[Variable]) -> keras.Model:
        """The innermost model that has all of `variables`."""
        wanted = set(map(id, variables))
        models = [x for x in _keras.sublayers(self.model) if isinstance(x, keras.Model)]
        owners = [each for each in models if wanted <= set(map(id, each.weights))]
        return min(owners, key=lambda each: len(each.weights), default=self.model)

    def on_train_begin(self, logs: Any = None) -> None:
        model = self.model
        if self._refresh_on is None or self.optimizer not in (None, model.optimizer):
            return
        owner = self._owner_of(model.trainable_variables) if model.weights else model
        if _keras.statistics_of(owner) and type(owner).call is keras.Model.call:
            raise ValueError(
                f"`refresh_on` is passed to '{owner.name}', which has no `call`. Define one that "
                "runs its layers on a batch of inputs, as `train_step` does."
            )

    def _refresh(self, owner: keras.Model) -> None:
        if self._refresh_on is not None:
            return refresh_batch_norm(owner, self._refresh_on)
        problem = "no `fit` has had its inputs"
        if self.sample is not None and owner is self.model:
            try:
                return refresh_batch_norm(owner, self.sample)
            except Exception as error:  # the run is worth more than its statistics
                problem = f"calling the model on `fit`'s inputs raised {type(error).__name__}"
        if not self._has_warned:
            self._has_warned = True
            warnings.warn(
                f"The average of '{owner.name}' has the batch normalization statistics of the "
                f"training weights, since {problem}. For its own, pass some of its inputs: "
                "`keras_opt.callbacks.UseAverage(refresh_on=x)`.",
                stacklevel=2,
            )
        return None

    def _give_statistics(self, averages: list[Average]) -> None:
        if not _keras.statistics_of(self.model):
            return
        # With a step of its own, as a GAN has, the averaged part may take other inputs than `fit`.
        owner = self.model
        if self._refresh_on is not None or type(owner).train_step is not keras.Model.train_step:
            owner = self._owner_of(p.variable for average in averages for p in average.parameters)
        if not (statistics := _keras.statistics_of(owner)):
            return
        calls = [tensors.fetch(state.calls) for state in self._nesting().states]
        if self._refreshed and calls == self._refreshed_at:
            averages[0].back_up_statistics(statistics)
            for variable, value in self._refreshed:
                tensors.assign(variable, value)
        else:
            self._refresh(owner)
            self._refreshed = [(v, tensors.copy(tensors.read(v))) for v in statistics]
            self._refreshed_at = calls

    def on_epoch_begin(self, epoch: int, logs: Any = None) -> None:
        for average in self._averages():
            if not average.error.forbids_steps:
                average.swap_out()

    def on_epoch_end(self, epoch: int, logs: Any = None) -> None:
        self._swap_in()

    def on_train_end(self, logs: Any = None) -> None:
        self._swap_in()

    def on_test_begin(self, logs: Any = None) -> None:
        self._to_swap_out = self._swap_in(is_brief=True)

    def on_test_end(self, logs: Any = None) -> None:
        _keras.sync_state(self.model)
        while self._to_swap_out:
            self._to_swap_out.pop().swap_out()

    on_predict_begin = on_test_begin
    on_predict_end = on_test_end
