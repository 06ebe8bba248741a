"""Replaces a stock Keras optimizer with the matching keras_opt rule, keeping its state."""

import math
import warnings
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

import keras
import numpy as np

from keras_opt import _keras
from keras_opt._arguments.schedules import is_schedule
from keras_opt._backend import tensors
from keras_opt._kernels.parameter import Parameter
from keras_opt._optimizer.nesting import Nesting, is_stock_scaler, link
from keras_opt._optimizer.rule import Rule
from keras_opt._rules.adagrad import FusedAdagrad
from keras_opt._rules.adam import FusedAdam
from keras_opt._rules.lion import FusedLion
from keras_opt._rules.rmsprop import FusedRMSprop
from keras_opt._rules.sgd import FusedSGD
from keras_opt._saving.restore import Lacking, restore
from keras_opt._saving.snapshot import Snapshot
from keras_opt._state import slot_values
from keras_opt._types import KerasOptimizer, Variable
from keras_opt._wrappers.fp16 import FP16Optimizer


class _Counterpart(NamedTuple):
    rule: type[Rule]
    arguments: tuple[str, ...]  # the arguments that mean the same in both optimizers
    slots: Mapping[str, str]  # our slot name -> the stock optimizer's attribute


_ADAM = _Counterpart(
    FusedAdam,
    ("beta_1", "beta_2", "epsilon", "amsgrad"),
    {"m": "_momentums", "v": "_velocities", "vmax": "_velocity_hats"},
)
_COUNTERPARTS = {
    "Adam": _ADAM,
    "AdamW": _ADAM,
    "SGD": _Counterpart(FusedSGD, ("momentum", "nesterov"), {"b": "momentums"}),
    "RMSprop": _Counterpart(
        FusedRMSprop,
        ("rho", "momentum", "epsilon", "centered"),
        {"v": "_velocities", "a": "_average_gradients", "b": "_momentums"},
    ),
    "Adagrad": _Counterpart(
        FusedAdagrad, ("initial_accumulator_value", "epsilon"), {"s": "_accumulators"}
    ),
    "Lion": _Counterpart(FusedLion, ("beta_1", "beta_2"), {"m": "_momentums"}),
}
_SHARED_ARGUMENTS = (
    *("weight_decay", "clipnorm", "clipvalue", "global_clipnorm", "loss_scale_factor"),
    *("use_ema", "ema_momentum", "ema_overwrite_frequency", "gradient_accumulation_steps"),
)


def adopt(model: keras.Model, **changes: Any) -> KerasOptimizer:
    """Replaces a compiled model's stock optimizer with the matching keras_opt rule.

    It accepts Keras's Adam, AdamW, SGD, RMSprop, Adagrad and Lion. Training continues where it left
    off: the new optimizer gets the arguments, schedule, weight decay exclusions, step counts,
    moments, accumulated gradients and `use_ema` average of the old one. Keras's
    `LossScaleOptimizer` becomes an `FP16Optimizer` with the same scale.

    Where the two formulas differ, a warning describes the difference and estimates how much it
    changes the next step. Returns the new optimizer, which is also set as `model.optimizer`.

    >>> model = keras.Sequential([keras.Input((2,)), keras.layers.Dense(1)])
    >>> model.compile(keras.optimizers.Lion(), "mse")
    >>> _ = model.train_on_batch(np.ones((4, 2)), np.ones((4, 1)))
    >>> optimizer = ko.adopt(model, state_dtype="bfloat16")
    >>> type(optimizer).__name__, int(optimizer.iterations)
    ('FusedLion', 1)

    Args:
        model: A compiled model. To adopt a saved run, load it first with the stock optimizer.
            Keras does not save weight decay exclusions, so give those again as `groups`.
        **changes: Arguments to set on the new rule, such as `state_dtype="int8"`.
    """
    outer: Any = getattr(model, "optimizer", None) if isinstance(model, keras.Model) else None
    stock = outer.inner_optimizer if is_stock_scaler(outer) else outer
    match = _COUNTERPARTS.get(type(stock).__name__)
    if match is None or not type(stock).__module__.startswith("keras."):
        raise ValueError(
            f"`adopt` needs a model that is compiled with one of Keras's own "
            f"{', '.join(_COUNTERPARTS)}. "
            f"Received: {'no optimizer' if stock is None else type(stock).__name__}. To move state "
            "between two keras_opt optimizers, use `keras_opt.carry_state`."
        )
    _keras.sync_state(model)
    rule = match.rule(**_arguments(stock, match) | changes)
    optimizer = rule if stock is outer else _scaler_like(outer, rule)
    variables = _keras.built_variables(stock) if stock.built else model.trainable_variables
    if excluded := [variable for variable in variables if not _keras.decays(stock, variable)]:
        rule.exclude_from_weight_decay(var_list=excluded)
    if variables:
        optimizer.build(variables)
    calls = tensors.fetch(_keras.call_counter(stock))
    updates = calls // (stock.gradient_accumulation_steps or 1)
    if stock.built:
        _take_state(stock, rule, match, calls, updates)
    if differences := _differences(stock, rule, updates):
        message = f"{type(stock).__name__} is now {match.rule.__name__}. {' '.join(differences)}"
        warnings.warn(message, stacklevel=2)
    model.optimizer = optimizer  # `compile` would reset the metrics, and cannot be used in `fit`
    if model.train_function is not None:
        model.make_train_function(force=True)
    link(model)
    return optimizer


def _arguments(stock: Any, match: _Counterpart) -> dict[str, Any]:
    arguments = {name: getattr(stock, name) for name in (*match.arguments, *_SHARED_ARGUMENTS)}
    rate = _keras.rate_source(stock)
    arguments["learning_rate"] = rate if callable(rate) else float(rate.numpy())
    if match.rule in (FusedSGD, FusedRMSprop, FusedAdagrad):
        arguments["decoupled_weight_decay"] = True
    if match.rule is FusedSGD:
        arguments["nesterov"] &= bool(stock.momentum)
    if match.rule is FusedAdagrad:  # Keras adds `epsilon` to the sum, inside the square root
        arguments["initial_accumulator_value"] += stock.epsilon
    if not stock.use_ema:
        arguments["ema_overwrite_frequency"] = None
    return arguments


def _scaler_like(scaler: keras.optimizers.LossScaleOptimizer, rule: Rule) -> FP16Optimizer:
    scale = float(scaler.dynamic_scale.numpy()) if scaler.built else scaler.initial_scale
    ours = FP16Optimizer(rule, scale, scale_window=scaler.dynamic_growth_steps)
    if scaler.built:
        tensors.assign(
            Nesting(ours).states[0]["calls_since_overflow"], tensors.fetch(scaler.step_counter)
        )
    return ours


def _as_array(variable: Variable) -> np.ndarray:
    array = keras.ops.convert_to_numpy(variable)
    return array if array.dtype == "float64" else array.astype("float32")


def _take_state(stock: Any, rule: Rule, match: _Counterpart, calls: int, updates: int) -> None:
    state, period = Nesting(rule).states[0], stock.gradient_accumulation_steps
    is_optional = {"vmax": "amsgrad", "a": "centered", "b": "momentum"}
    names = [name for name in match.slots if getattr(stock, is_optional.get(name, "built"))]
    theirs = {name: _keras.stock_slots(stock, match.slots[name]) for name in names}
    rate = _keras.rate_source(stock)
    last_call = max(updates * (period or 1) - 1, 0)
    last_rate = float(rate(last_call) if is_schedule(rate) else stock.learning_rate)

    def slots_of(parameter: Parameter) -> dict[str, Any]:
        own = (name for name in parameter.all_slots if name in theirs)
        slots = {name: _as_array(theirs[name][id(parameter.variable)]) for name in own}
        # Keras's momentum includes the learning rate, and in SGD also the minus sign.
        if "b" in slots:
            slots["b"] *= (-1 if match.rule is FusedSGD else 1) / (last_rate or math.inf)
        if "s" in slots:
            slots["s"] += stock.epsilon
        if "vmax" in parameter.all_slots:
            slots.setdefault("vmax", slots["v"])
        return {**slots, "steps": updates}

    entries = slot_values.entries_for(
        state, ((p, slots_of(p)) for p in state.parameters if updates)
    )
    entries["iterations"] = updates * (state.period or 1)
    copied = {"ema": _keras.EMA} if stock.use_ema and updates else {}
    if period and period == state.period:
        copied["sum"] = _keras.SUMS
        entries |= {
            "iterations": calls,
            "accumulated_calls": [calls % period] * len(state.parameters),
        }
    for role, attribute in copied.items():
        sources = _keras.stock_slots(stock, attribute)
        entries |= {v.name: _as_array(sources[key]) for key, v in state.owned(role).items()}
    restore([(state, Snapshot(entries, period=state.period))], lacking=Lacking.RESET)


def _differences(stock: Any, rule: Rule, updates: int) -> list[str]:
    found, t = [], updates + 1
    if isinstance(rule, FusedAdam):
        root = math.sqrt(1 - stock.beta_2**t)
        size = _change_of_step(
            stock,
            rule,
            lambda v: (np.sqrt(v) + stock.epsilon * root) / (np.sqrt(v) + stock.epsilon),
        )
        found.append(
            "It adds `epsilon` after the bias correction, while Keras adds it before. That matters "
            "only where gradients are about as small as `epsilon`, and the difference fades as "
            f"training goes on.{size}"
        )
    if isinstance(rule, FusedRMSprop):
        size = _change_of_step(
            stock, rule, lambda v: (np.sqrt(v) + stock.epsilon) / np.sqrt(v + stock.epsilon)
        )
        found.append(
            "It adds `epsilon` outside the square root, while Keras adds it inside. So gradients "
            f"below about {math.sqrt(stock.epsilon):.0e} get longer steps.{size}"
        )
    if isinstance(rule, FusedSGD | FusedRMSprop) and stock.momentum:
        found.append(
            "It multiplies the whole momentum by the current learning rate, while Keras multiplies "
            "each gradient by the rate of its own step. The two agree as long as the rate stays "
            "the same."
        )
    if stock.use_ema and stock.gradient_accumulation_steps:
        found.append(
            "Its `use_ema` takes a sample after each update, while Keras takes one after each "
            "call, including calls that only accumulate."
        )
    return found


def _change_of_step(
    stock: Any, rule: Rule, ratio_of_divisors: Callable[[np.ndarray], np.ndarray]
) -> str:
    """A sentence on how much the step changes, or "" if there are no moments to judge by.

    It is estimated from the current second moments, with each element weighted by its step size.
    """
    moments = _keras.stock_slots(stock, "_velocities") if stock.built else {}
    firsts = (
        _keras.stock_slots(stock, "_momentums") if moments and isinstance(rule, FusedAdam) else {}
    )
    gap = length = 0.0
    for key, moment in moments.items():
        v = _as_array(moment).astype("float64")
        m = _as_array(firsts[key]) if key in firsts else np.sqrt(v)
        with np.errstate(all="ignore"):
            ours = np.nan_to_num(m / (np.sqrt(v) + stock.epsilon))
            gap += np.nansum((ours * (1 - ratio_of_divisors(v))) ** 2)
        length += np.sum(ours**2)
    if not length:
        return ""
    return f" Each step now differs by about {math.sqrt(gap / length):.1e} of its length."
