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
from keras_opt._optimizer.optimizer import is_stock_scaler
from keras_opt._optimizer.rule import Rule
from keras_opt._rules.adagrad import FusedAdagrad
from keras_opt._rules.adam import FusedAdam
from keras_opt._rules.lion import FusedLion
from keras_opt._rules.rmsprop import FusedRMSprop
from keras_opt._rules.sgd import FusedSGD
from keras_opt._types import KerasOptimizer, Variable
from keras_opt._wrappers.fp16 import FP16Optimizer


class _Twin(NamedTuple):
    rule: type[Rule]
    arguments: tuple[str, ...]  # the arguments that mean the same in both optimizers
    slots: Mapping[str, str]  # our slot name -> the stock optimizer's attribute


_ADAM = _Twin(
    FusedAdam,
    ("beta_1", "beta_2", "epsilon", "amsgrad"),
    {"m": "_momentums", "v": "_velocities", "vmax": "_velocity_hats"},
)
_TWINS = {
    "Adam": _ADAM,
    "AdamW": _ADAM,
    "SGD": _Twin(FusedSGD, ("momentum", "nesterov"), {"b": "momentums"}),
    "RMSprop": _Twin(
        FusedRMSprop,
        ("rho", "momentum", "epsilon", "centered"),
        {"v": "_velocities", "a": "_average_gradients", "b": "_momentums"},
    ),
    "Adagrad": _Twin(
        FusedAdagrad, ("initial_accumulator_value", "epsilon"), {"s": "_accumulators"}
    ),
    "Lion": _Twin(FusedLion, ("beta_1", "beta_2"), {"m": "_momentums"}),
}
_SHARED_ARGUMENTS = (
    *("weight_decay", "clipnorm", "clipvalue", "global_clipnorm", "loss_scale_factor"),
    *("use_ema", "ema_momentum", "ema_overwrite_frequency", "gradient_accumulation_steps"),
)
_LOST_EXCLUSIONS = (
    "It decays every variable. Keras does not save `exclude_from_weight_decay`, so if this run was "
    "loaded from a file and had exclusions, load it again and give them as groups: "
    "`adopt(model, groups=[keras_opt.no_decay()])`."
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
    twin = _TWINS.get(type(stock).__name__)
    if twin is None or not type(stock).__module__.startswith("keras."):
        raise ValueError(
            f"`adopt` needs a model that is compiled with one of Keras's own {', '.join(_TWINS)}. "
            f"Received: {'no optimizer' if stock is None else type(stock).__name__}. To move state "
            "between two keras_opt optimizers, use `keras_opt.carry_state`."
        )
    _keras.sync_state(model)
    rule = twin.rule(**_arguments(stock, twin) | changes)
    optimizer = rule if stock is outer else _scaler_like(outer, rule)
    variables = _keras.built_variables(stock) if stock.built else model.trainable_variables
    if excluded := [variable for variable in variables if not _keras.decays(stock, variable)]:
        rule.exclude_from_weight_decay(var_list=excluded)
    if variables:
        optimizer.build(variables)
    calls = tensors.fetch(_keras.call_counter(stock))
    updates = calls // (stock.gradient_accumulation_steps or 1)
    if stock.built:
        _take_state(stock, rule, twin, calls, updates)
    differences = _differences(stock, rule, updates)
    if (
        stock.weight_decay
        and updates
        and not (excluded or rule.groups or _keras.has_stepped(model))
    ):
        differences.append(_LOST_EXCLUSIONS)
    if differences:
        message = f"{type(stock).__name__} is now {twin.rule.__name__}. {' '.join(differences)}"
        warnings.warn(message, stacklevel=2)
    _keras.replace_optimizer(model, optimizer)
    return optimizer


def _arguments(stock: KerasOptimizer, twin: _Twin) -> dict[str, Any]:
    arguments = {name: getattr(stock, name) for name in (*twin.arguments, *_SHARED_ARGUMENTS)}
    rate = _keras.rate_source(stock)
    arguments["learning_rate"] = rate if callable(rate) else float(rate.numpy())
    if "decoupled_weight_decay" in twin.rule._arguments:
        arguments["decoupled_weight_decay"] = True
    if twin.rule is FusedSGD:
        arguments["nesterov"] &= bool(stock.momentum)
    if twin.rule is FusedAdagrad:  # Keras adds `epsilon` to the sum, inside the square root
        arguments["initial_accumulator_value"] += stock.epsilon
    if not stock.use_ema:
        arguments["ema_overwrite_frequency"] = None
    return arguments


def _scaler_like(scaler: KerasOptimizer, rule: Rule) -> FP16Optimizer:
    scale = float(scaler.dynamic_scale.numpy()) if scaler.built else scaler.initial_scale
    ours = FP16Optimizer(rule, scale, scale_window=scaler.dynamic_growth_steps)
    if scaler.built:
        tensors.assign(ours._clean, tensors.fetch(scaler.step_counter))
    return ours


def _as_array(variable: Variable) -> np.ndarray:
    array = keras.ops.convert_to_numpy(variable)
    return array if array.dtype == "float64" else array.astype("float32")


def _take_state(stock: KerasOptimizer, rule: Rule, twin: _Twin, calls: int, updates: int) -> None:
    state, period = rule._state, stock.gradient_accumulation_steps
    theirs = {name: _keras.stock_slots(stock, attribute) for name, attribute in twin.slots.items()}
    rate = _keras.rate_source(stock)
    last_call = max(updates * (period or 1) - 1, 0)
    last_rate = float(rate(last_call) if is_schedule(rate) else stock.learning_rate)
    for parameter in state.parameters if updates else ():
        key, names = id(parameter.variable), parameter.all_slots
        slots = {name: _as_array(theirs[name][key]) for name in names if key in theirs[name]}
        # Keras's momentum includes the learning rate, and in SGD also the minus sign.
        if "b" in slots:
            slots["b"] *= (-1 if twin.rule is FusedSGD else 1) / (last_rate or math.inf)
        if "s" in slots:
            slots["s"] += stock.epsilon
        if "vmax" in names:
            slots.setdefault("vmax", slots["v"])
        rule.set_state_of(parameter.variable, {**slots, "steps": updates})
    rule._resume_at(updates)

    def copy(role: str, attribute: str) -> None:
        sources = _keras.stock_slots(stock, attribute)
        for key, variable in state.owned(role).items() if sources else ():
            tensors.assign(variable, _as_array(sources[key]))

    if updates:
        copy("ema", "_model_variables_moving_average")
    if period and period == rule.gradient_accumulation_steps:
        copy("sum", "_accumulated_gradients")
        tensors.assign(state["accumulated_calls"], [calls % period] * len(state.parameters))
        tensors.assign(state.calls, calls)


def _differences(stock: KerasOptimizer, rule: Rule, updates: int) -> list[str]:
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
    stock: KerasOptimizer, rule: Rule, ratio_of_divisors: Callable[[np.ndarray], np.ndarray]
) -> str:
    """A sentence on how much the step changes, or "" if there are no moments to judge by.

    It is estimated from the current second moments, with each element weighted by its step size.
    """
    moments = _keras.stock_slots(stock, "_velocities") if stock.built else {}
    firsts = _keras.stock_slots(stock, "_momentums") if isinstance(rule, FusedAdam) else {}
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
