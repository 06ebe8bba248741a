"""Puts an optimizer's figures into each epoch's logs."""

import warnings
from typing import Any

import keras
import numpy as np

from keras_opt import _keras
from keras_opt._base.optimizer import is_stock_scaler, outermost_of_ours
from keras_opt._keras import callers


class Monitor(keras.callbacks.Callback):
    """Adds `learning_rate`, `gradient_norm`, `loss_scale` and `skipped_steps` to each epoch's logs.

    So the progress bar, `History`, `CSVLogger` and `TensorBoard` show them, wherever it stands
    among the callbacks. Each is the value at the end of the epoch. To have a norm, the optimizer
    measures its gradients from now on, which takes one more pass unless it does so already. A stock
    optimizer has no norm, and Keras's own loss scaler does not count what it skips.

    A skipped batch changes no weight, but it has passed through batch normalization. If that has
    left statistics that are not finite, a warning names the repair.

    >>> model = keras.Sequential([keras.Input((2,)), keras.layers.Dense(1)])
    >>> model.compile(ko.FusedAdam(0.5, skip_nonfinite=True), "mse")
    >>> x, y = np.ones((8, 2)), np.full((8, 1), np.nan)
    >>> logs = model.fit(x, y, callbacks=[ko.callbacks.Monitor()], verbose=0).history
    >>> logs["learning_rate"], logs["skipped_steps"]
    ([0.5], [1.0])
    """

    def set_model(self, model: keras.Model) -> None:
        super().set_model(model)
        callers.move_to_front(self)  # the others must find the figures in the logs
        for part in outermost_of_ours(getattr(model, "optimizer", None)):
            if not part._state.always_measures:
                was_measuring, part._state.always_measures = part._norm() is not None, True
                part._use_new_arguments()
                if not was_measuring:
                    model.train_function = None

    def on_epoch_end(self, epoch: int, logs: Any = None) -> None:
        model = self.model
        outer, parts = model.optimizer, outermost_of_ours(model.optimizer)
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
