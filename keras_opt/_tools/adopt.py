"""Replaces a stock Keras optimizer with its twin, keeping its state."""

from typing import Any

import keras

from keras_opt import _keras
from keras_opt._arguments.declarations import TWINS, twin_for
from keras_opt._backend import tensors
from keras_opt._optimizer.nesting import Nesting, is_stock_scaler, link
from keras_opt._saving import from_stock
from keras_opt._saving.restore import restore
from keras_opt._types import KerasOptimizer
from keras_opt._wrappers.fp16 import FP16Optimizer


def adopt(model: keras.Model, **changes: Any) -> KerasOptimizer:
    """Replaces a compiled model's stock optimizer with its twin from `keras_opt.optimizers`.

    Training goes on as it would have: the twin gets the arguments, schedule, weight decay
    exclusions, step counts, moments, accumulated gradients and `use_ema` average. Keras's
    `LossScaleOptimizer` becomes an `FP16Optimizer` with the same scale. Returns the new optimizer,
    which is also set as `model.optimizer`.

    >>> model = keras.Sequential([keras.Input((2,)), keras.layers.Dense(1)])
    >>> model.compile(keras.optimizers.Lion(), "mse")
    >>> _ = model.train_on_batch(np.ones((4, 2)), np.ones((4, 1)))
    >>> optimizer = ko.adopt(model, state_dtype="bfloat16")
    >>> type(optimizer) is ko.optimizers.Lion, int(optimizer.iterations)
    (True, 1)

    Args:
        model: A compiled model, such as one from `load_model`. Keras does not save weight decay
            exclusions, so give those again as `groups`.
        **changes: Arguments to set on the twin, such as `state_dtype="int8"`.
    """
    outer: Any = getattr(model, "optimizer", None) if isinstance(model, keras.Model) else None
    stock = outer.inner_optimizer if is_stock_scaler(outer) else outer
    if not (cls := twin_for(stock)):
        raise ValueError(
            f"`adopt` needs a model that is compiled with one of Keras's own {', '.join(TWINS)}. "
            f"Received: {'no optimizer' if stock is None else type(stock).__name__}. To move state "
            "between two keras_opt optimizers, use `keras_opt.carry_state`."
        )
    _keras.sync_state(model)
    rate = {"learning_rate": source} if callable(source := _keras.rate_source(stock)) else {}
    twin = cls(**stock.get_config() | rate | changes)
    optimizer = twin if stock is outer else _scaler_like(outer, twin)
    variables = _keras.built_variables(stock) if stock.built else model.trainable_variables
    if excluded := [variable for variable in variables if not _keras.decays(stock, variable)]:
        twin.exclude_from_weight_decay(var_list=excluded)
    if variables:
        optimizer.build(variables)
    if stock.built:
        state = Nesting(twin).states[0]
        restore([(state, from_stock.of_live(state, stock))])
    model.optimizer = optimizer  # `compile` would reset the metrics, and cannot be used in `fit`
    if model.train_function is not None:
        model.make_train_function(force=True)
    link(model)
    return optimizer


def _scaler_like(scaler: keras.optimizers.LossScaleOptimizer, twin: Any) -> FP16Optimizer:
    scale = float(scaler.dynamic_scale.numpy()) if scaler.built else scaler.initial_scale
    ours = FP16Optimizer(twin, scale, scale_window=scaler.dynamic_growth_steps)
    if scaler.built:
        tensors.assign(
            Nesting(ours).states[0]["calls_since_overflow"], tensors.fetch(scaler.step_counter)
        )
    return ours
