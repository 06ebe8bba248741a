"""A callback that samples the optimizer's figures, for the logs and for a picture."""

import contextlib
import math
from collections.abc import Iterator, Sequence
from typing import Any

import keras

from keras_opt import _backend, _checks, _keras
from keras_opt._arguments.declarations import is_optimizer
from keras_opt._backend import tensors
from keras_opt._callbacks import layer_figures
from keras_opt._optimizer.nesting import Nesting, is_stock_scaler, optimizers_of
from keras_opt._step.probe import Probe
from keras_opt._types import KerasOptimizer


class Monitor(keras.callbacks.Callback):
    """Adds the optimizer's figures to the logs, and keeps them for `plot`.

    The figures are `learning_rate` and `gradient_norm`, and `loss_scale` and `skipped_steps` if the
    optimizer scales or skips. A stock optimizer has no `gradient_norm`. The progress bar,
    `History`, `CSVLogger` and `TensorBoard` show them, wherever this callback is in the list. If
    the model keeps several optimizers, as a GAN does, each figure's name starts with that of the
    attribute, as in `generator_optimizer_learning_rate`.

    A sample costs one pass over the gradients. Other steps cost nothing, and no number of the run
    changes.

    >>> model = keras.Sequential([keras.Input((2,)), keras.layers.Dense(1)])
    >>> model.compile(ko.FusedAdam(0.5, skip_nonfinite=True), "mse")
    >>> x, y = np.ones((8, 2)), np.array([np.nan, *range(7)])
    >>> logs = model.fit(x, y, batch_size=4, callbacks=[ko.callbacks.Monitor()], verbose=0).history
    >>> logs["learning_rate"], logs["skipped_steps"]
    ([0.5], [1.0])

    Args:
        optimizer: The one optimizer to report. None means all that the model has.
        every: "epoch" samples the last update of each epoch. A number samples once in so many
            batches, and adds the figures to those batches' logs too. Give `TensorBoard` the same
            number as `update_freq`. An epoch's logs have the last norm that was sampled.

    Attributes:
        history: A dict for each sample, over all calls of `fit`: its `batch`, counted from 1, the
            logs, the figures, and by layer the `layer_gradient_norms` and `layer_updates`. An
            update is `norm(change) / norm(weights)`, estimated from 65,536 values of a larger
            variable.
    """

    def __init__(self, optimizer: KerasOptimizer | None = None, every: int | str = "epoch") -> None:
        super().__init__()
        self._chosen = None if optimizer is None else is_optimizer("optimizer", optimizer)
        if isinstance(every, str) and every not in ("epoch", "batch"):
            raise ValueError(
                f'`every` must be "epoch" or a number of batches. Received: {every!r}.'
            )
        self._every = (
            {"epoch": None, "batch": 1}[every]
            if isinstance(every, str)
            else _checks.integer("every", every)
        )
        self.history: list[dict[str, Any]] = []
        # Counts of batches over all calls of `fit`: now, and when this call and this epoch began.
        self._batches = self._first = self._epoch_start = 0
        self._due = 0  # that at which the next sample ends
        self._period = 1  # so many batches in a row hold one update
        self._at_once = 1  # batches for each call of the hooks
        self._length: int | None = None  # of an epoch, if it is known
        self._last_sample: dict[str, Any] | None = None  # of this epoch
        self._norms: dict[str, float] = {}  # of the last sample, by prefix
        # While a sample is being taken: the count of updates, and the weights, before it.
        self._before: tuple[int, layer_figures.Excerpts] | None = None

    def optimizers(self, model: keras.Model) -> dict[str, KerasOptimizer]:
        """Those that it reports, by the prefix of their figures."""
        found = optimizers_of(model)
        if self._chosen or len(found) == 1:
            return {"": self._chosen or found.popitem()[1]}
        return {f"{name}_": optimizer for name, optimizer in found.items()}

    # Which batches are sampled. Reading `self.model` is slow on JAX, so only those read it.

    def on_train_begin(self, logs: Any = None) -> None:
        nestings = map(Nesting, self.optimizers(self.model).values())
        every_one = (optimizer for nesting in nestings for optimizer in nesting.optimizers)
        periods = (vars(each).get("gradient_accumulation_steps") or 1 for each in every_one)
        self._period = max(periods, default=1)
        self._at_once = getattr(self.model, "steps_per_execution", 1)
        self._length = (self.params or {}).get("steps")
        self._first, self._before, self._norms = self._batches, None, {}

    def on_epoch_begin(self, epoch: int, logs: Any = None) -> None:
        self._epoch_start, self._last_sample = self._batches, None

    def _next_due(self) -> int:
        if self._every:
            return self._batches + self._every - (self._batches - self._first) % self._every
        done = self._batches - self._epoch_start
        is_in_sight = self._length and done < self._length
        # The end of a first epoch of unknown length comes unannounced.
        return self._epoch_start + (
            self._length if self._length and is_in_sight else 2 ** done.bit_length()
        )

    def on_train_batch_begin(self, batch: int, logs: Any = None) -> None:
        self._due = self._next_due()
        if self._before is None and self._batches + self._at_once > self._due - self._period:
            model = self.model
            self._before = self._updates(), layer_figures.excerpts(model.trainable_variables)
            for nesting in map(Nesting, self.optimizers(model).values()):
                for probe in _probes(nesting):
                    probe.switch(is_on=True)

    def on_train_batch_end(self, batch: int, logs: Any = None) -> None:
        self._batches = self._epoch_start + batch + 1
        if self._before and self._batches >= self._due:
            figures = self._finish_sample(*self._before, logs)
            logs.update(figures if self._every else {})

    def on_epoch_end(self, epoch: int, logs: Any = None) -> None:
        if self._before and not self._every:  # the epoch was cut short
            self._finish_sample(*self._before, logs)
        self._length = self._length or self._batches - self._epoch_start
        if self._last_sample and not self._every:
            self._last_sample |= _numbers_in(logs)  # with those of validation
        logs.update(self._figures(self._norms))

    # What a sample holds.

    def _updates(self) -> int:
        counts = (each.iterations for each in self.optimizers(self.model).values())
        return max((int(keras.ops.convert_to_numpy(count)) for count in counts), default=0)

    def _finish_sample(
        self, updates_before: int, before: layer_figures.Excerpts, logs: Any
    ) -> dict[str, float]:
        """Adds it to `history`, and returns its figures."""
        variables, optimizers = self.model.trainable_variables, self.optimizers(self.model)
        found = {prefix: _take_norms(Nesting(each)) for prefix, each in optimizers.items()}
        norms = {prefix: math.hypot(*own.values()) for prefix, own in found.items() if own}
        of_each = {key: norm for own in found.values() for key, norm in own.items()}
        updates, figures = self._updates() - updates_before, self._figures(norms)
        is_comparable = updates > 0 and len(before) == len(variables)  # it may be built since
        changes = layer_figures.relative_changes(variables, before) if is_comparable else {}
        self._last_sample = {
            "batch": self._batches,
            **_numbers_in(logs),
            **figures,
            "layer_gradient_norms": layer_figures.gradient_norms(variables, of_each),
            "layer_updates": {layer: change / updates for layer, change in changes.items()},
        }
        self.history.append(self._last_sample)
        self._before, self._norms = None, self._norms | norms
        return figures

    def _figures(self, norms: dict[str, float]) -> dict[str, float]:
        figures: dict[str, float] = {}
        for prefix, optimizer in self.optimizers(self.model).items():
            # `compile` makes a default optimizer for a model that brings its own.
            if prefix != "optimizer_" or int(keras.ops.convert_to_numpy(optimizer.iterations)):
                own = _figures_of(optimizer, norms.get(prefix))
                figures |= {
                    prefix + name: float(keras.ops.convert_to_numpy(x))
                    for name, x in own.items()
                    if x is not None
                }
        return figures

    def plot(self) -> Any:
        """Returns a matplotlib figure of `history`. It needs matplotlib.

        It has the loss, the rate and the gradient norm over the run, and below them each layer's
        gradient norm and update relative to its weights.
        """
        if not self.history:
            raise ValueError(
                "This Monitor has no samples to plot. Pass it to `fit` in `callbacks`, with an "
                "`every` that is shorter than the run."
            )
        from keras_opt._callbacks import plot

        return plot.figure(self.history)


def _numbers_in(logs: Any) -> dict[str, float]:
    return {name: x for name, x in logs.items() if isinstance(x, float)}


def _figures_of(outer: Any, sampled_norm: float | None) -> dict[str, Any]:
    nesting = Nesting(outer)
    inner = outer.inner_optimizer if is_stock_scaler(outer) else outer
    is_scaler = isinstance(outer, keras.optimizers.LossScaleOptimizer)
    counts = [tensors.fetch(part.skip_counts[0]) for part in nesting.parts if part.skip_counts]
    return {
        "learning_rate": getattr(inner, "learning_rate", None),
        "gradient_norm": sampled_norm,
        "loss_scale": outer.scale_loss(keras.ops.ones(()))
        if is_scaler or outer.loss_scale_factor
        else None,
        "skipped_steps": max(counts) if counts and not is_stock_scaler(outer) else None,
    }


def _probes(nesting: Nesting) -> list[Probe]:
    return [probe for part in nesting.parts if (probe := part.levels[0].probe)]


def _take_norms(nesting: Nesting) -> dict[int, float]:
    """Ends a sample. Returns the norm of each gradient, by the id of its variable."""
    norms: dict[int, float] = {}
    for state in (part.levels[0] for part in nesting.parts):
        if probe := state.probe:
            norms |= (own := probe.norms())
            state.sampled_norm = math.hypot(*own.values()) if own else state.sampled_norm
            probe.switch(is_on=False)
    return norms


@contextlib.contextmanager
def probing(model: keras.Model, callbacks: Sequence[keras.callbacks.Callback]) -> Iterator[None]:
    """For the length of a `fit`, lets the step measure its gradients when a `Monitor` asks."""
    monitors = (each for each in callbacks if isinstance(each, Monitor))
    nestings = [Nesting(x) for monitor in monitors for x in monitor.optimizers(model).values()]
    for part in (part for nesting in nestings for part in nesting.parts):
        if not (state := part.levels[0]).probe:
            state.probe = Probe(state.untracked_variable)
            part.replan()
            model.train_function = None
    probes = [probe for nesting in nestings for probe in _probes(nesting)]

    def set_in_fit(is_in_fit: bool) -> None:
        for probe in probes:
            probe.switch(is_on=False)
            probe.is_in_fit = is_in_fit
        if probes and _backend.FIT_IS_STATELESS and keras.distribution.distribution():
            _keras.forget_compiled_steps(model)  # they hold a layout for each variable

    set_in_fit(True)
    try:
        yield
    finally:
        set_in_fit(False)
