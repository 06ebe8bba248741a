"""A callback that adds the optimizer's metrics to each epoch's logs."""

import warnings
from typing import Any

import keras
import numpy as np

from keras_opt import _keras
from keras_opt._optimizer.nesting import Nesting, is_stock_scaler


class Monitor(keras.callbacks.Callback):
    """Adds `learning_rate`, `gradient_norm`, `loss_scale` and `skipped_steps` to each epoch's logs.

    The progress bar, `History`, `CSVLogger` and `TensorBoard` then show them, wherever this
    callback is in the list. Each is the value at the end of the epoch. To report the norm, the
    callback makes the optimizer measure its gradients from then on. That costs one more pass over
    the gradients, unless the optimizer already measures them. A stock optimizer reports no
    `gradient_norm`, and Keras's own loss scaler reports no `skipped_steps`.

    A skipped batch changes no trainable weight, but it still updates the statistics of batch
    normalization. If those are no longer finite, the callback warns and says how to repair them.

    >>> model = keras.Sequential([keras.Input((2,)), keras.layers.Dense(1)])
    >>> model.compile(ko.FusedAdam(0.5, skip_nonfinite=True), "mse")
    >>> x, y = np.ones((8, 2)), np.full((8, 1), np.nan)
    >>> logs = model.fit(x, y, callbacks=[ko.callbacks.Monitor()], verbose=0).history
    >>> logs["learning_rate"], logs["skipped_steps"]
    ([0.5], [1.0])
    """

    def set_model(self, model: keras.Model) -> None:
        super().set_model(model)
        for part in Nesting(getattr(model, "optimizer", None)).parts:
            if not (state := part.levels[0]).always_measures:
                was_measuring, state.always_measures = part.norm is not None, True
                part.replan()
                if not was_measuring:
                    model.train_function = None

    def on_epoch_end(self, epoch: int, logs: Any = None) -> None:
        model = self.model
        outer, parts = model.optimizer, [x.outermost for x in Nesting(model.optimizer).parts]
        inner = outer.inner_optimizer if is_stock_scaler(outer) else outer
        norms = [float(part.gradient_norm) for part in parts if part.gradient_norm is not None]
        figures = {
            "learning_rate": getattr(inner, "learning_rate", None),
            "gradient_norm": np.linalg.norm(norms) if norms else None,
            "loss_scale": outer.scale_loss(keras.ops.ones(())),
            "skipped_steps": getattr(outer, "skipped_steps", None),
        }
        logs.update({name: float(value) for name, value in figures.items() if value is not None})

        statistics = _keras.statistics_of(model)
        if spoiled := [v.path for v in statistics if not np.isfinite(v.numpy()).all()]:
            warnings.warn(
                f"'{spoiled[0]}' is not finite, so the model predicts NaN. A skipped batch changes "
                "no weight, but it still passes through batch normalization. To repair that, call "
                "`keras_opt.refresh_batch_norm(model, x)` with some clean inputs.",
                stacklevel=2,
            )
