"""A callback that adds the optimizer's metrics to each epoch's logs."""

from typing import Any

import keras
import numpy as np

from keras_opt._arguments.declarations import is_optimizer
from keras_opt._optimizer.nesting import Nesting, is_stock_scaler, optimizers_of
from keras_opt._types import KerasOptimizer


class Monitor(keras.callbacks.Callback):
    """Adds `learning_rate`, `gradient_norm`, `loss_scale` and `skipped_steps` to each epoch's logs.

    The progress bar, `History`, `CSVLogger` and `TensorBoard` then show them, wherever this
    callback is in the list. Each is the value at the end of the epoch. To report the norm, the
    callback makes the optimizer measure its gradients from then on. That costs one more pass over
    the gradients, unless the optimizer already measures them. A stock optimizer reports no
    `gradient_norm`, and Keras's own loss scaler reports no `skipped_steps`.

    If the model keeps optimizers as attributes, as a GAN does, each figure's name starts with that
    of its attribute, as in `generator_optimizer_learning_rate`.

    >>> model = keras.Sequential([keras.Input((2,)), keras.layers.Dense(1)])
    >>> model.compile(ko.FusedAdam(0.5, skip_nonfinite=True), "mse")
    >>> x, y = np.ones((8, 2)), np.array([np.nan, *range(7)])
    >>> logs = model.fit(x, y, batch_size=4, callbacks=[ko.callbacks.Monitor()], verbose=0).history
    >>> logs["learning_rate"], logs["skipped_steps"]
    ([0.5], [1.0])

    Args:
        optimizer: The one optimizer to report. None means all that the model has.
    """

    def __init__(self, optimizer: KerasOptimizer | None = None) -> None:
        super().__init__()
        self._chosen = None if optimizer is None else is_optimizer("optimizer", optimizer)

    def _by_prefix(self, model: keras.Model) -> dict[str, KerasOptimizer]:
        found = optimizers_of(model)
        if self._chosen or len(found) == 1:
            return {"": self._chosen or found.popitem()[1]}
        return {f"{name}_": optimizer for name, optimizer in found.items()}

    def set_model(self, model: keras.Model) -> None:
        super().set_model(model)
        for part in (x for each in self._by_prefix(model).values() for x in Nesting(each).parts):
            if not (state := part.levels[0]).always_measures:
                was_measuring, state.always_measures = part.norm is not None, True
                part.replan()
                if not was_measuring:
                    model.train_function = None

    def on_epoch_end(self, epoch: int, logs: Any = None) -> None:
        for prefix, optimizer in self._by_prefix(self.model).items():
            # `compile` makes a default optimizer for a model that brings its own.
            if prefix != "optimizer_" or int(keras.ops.convert_to_numpy(optimizer.iterations)):
                logs.update({prefix + name: x for name, x in _figures(optimizer).items()})


def _figures(outer: Any) -> dict[str, float]:
    parts = [part.outermost for part in Nesting(outer).parts]
    inner = outer.inner_optimizer if is_stock_scaler(outer) else outer
    norms = [float(part.gradient_norm) for part in parts if part.gradient_norm is not None]
    figures = {
        "learning_rate": getattr(inner, "learning_rate", None),
        "gradient_norm": np.linalg.norm(norms) if norms else None,
        "loss_scale": outer.scale_loss(keras.ops.ones(())),
        "skipped_steps": getattr(outer, "skipped_steps", None),
    }
    return {name: float(value) for name, value in figures.items() if value is not None}
