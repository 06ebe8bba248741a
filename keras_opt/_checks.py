"""Argument checks. Each returns the value as a plain Python one, or raises ValueError."""

import math
import numbers
import re
from collections.abc import Collection, Container, Iterable, Mapping, Sequence
from typing import Any

import keras
import numpy as np

# What other libraries call each of our arguments.
_OTHER_NAMES = {
    "learning_rate": ("lr",),
    "beta_1": ("betas", "beta1", "b1"),
    "beta_2": ("betas", "beta2", "b2"),
    "beta_3": ("betas", "beta3", "b3"),
    "rho": ("alpha",),
    "epsilon": ("eps",),
    "epsilon_root": ("eps_root",),
    "learning_rate_decay": ("lr_decay",),
    "weight_decay": ("decay",),
    "global_clipnorm": ("max_grad_norm",),
    "state_dtype": ("mu_dtype", "exp_avg_dtype"),
    "k": ("sync_period",),
    "alpha": ("slow_step_size",),
    "decay": ("average_decay", "ema_momentum", "momentum"),
    "warmup": ("dynamic_decay",),
    "every": ("average_period",),
    "start_step": ("start_averaging",),
    "init_scale": ("initial_scale",),
    "scale_window": ("dynamic_growth_steps", "growth_interval"),
    "momentum": ("step_ema_coef",),
    "coef_ema": ("step_ema_coef",),
}


def our_names_for(other_name: str, own: Container[str]) -> list[str]:
    return [name for name, others in _OTHER_NAMES.items() if other_name in others and name in own]


def no_others(label: str, unknown: Mapping[str, object], own: Container[str], advice: str) -> None:
    """Raises if there are `unknown` arguments.

    If one is another library's name for an argument in `own`, the error gives our name. Otherwise
    it gives `advice`.
    """
    for key, value in unknown.items():
        meant = our_names_for(key, own)
        hint = f"Use {' and '.join(meant)}." if meant else advice
        if key == "decay" and meant:  # in old Keras, `decay` lowered the learning rate
            hint = "Use weight_decay, or a schedule as learning_rate."
        raise ValueError(f"{label} has no argument `{key}`. Received: {key}={value!r}. {hint}")


def _refuse(name: str, expected: str, value: object) -> ValueError:
    return ValueError(f"`{name}` must be {expected}. Received: {name}={value!r}.")


def anything(name: str, value: object) -> object:
    return value


def _ends(interval: str) -> tuple[float, float]:
    low, high = interval[1:-1].split(",")
    return float(low), float(high)


def _as_number(value: Any) -> object:
    """Converts a scalar array, tensor or variable to a float. Other values pass through."""
    is_array = isinstance(value, keras.Variable | np.ndarray) or keras.ops.is_tensor(value)
    return float(value) if is_array and len(value.shape) == 0 else value


def number(name: str, value: object, interval: str = "[0, inf)") -> float:
    """Checks a real number. In `interval`, a round bracket excludes its endpoint."""
    low, high = _ends(interval)
    value = _as_number(value)
    if isinstance(value, numbers.Real) and not isinstance(value, bool):
        real = float(value)
        above = real >= low if interval[0] == "[" else real > low
        below = real <= high if interval[-1] == "]" else real < high
        if above and below:
            return real
    raise _refuse(name, f"a number in {interval}", value)


def integer(name: str, value: Any, interval: str = "[1, inf)") -> int:
    """Checks an integer. The finite endpoints of `interval` are always included."""
    # Counts are int32 on two backends.
    low, high = (int(np.clip(end, -(2**31), 2**31 - 1)) for end in _ends(interval))
    is_real = isinstance(value, numbers.Real) and not isinstance(value, bool)
    if is_real and math.isfinite(value) and value == int(value) and low <= value <= high:
        return int(value)
    raise _refuse(name, f"an integer in [{low}, {high}]", value)


def flag(name: str, value: object) -> bool:
    if isinstance(value, bool | np.bool_):
        return bool(value)
    raise _refuse(name, "True or False", value)


def choice(name: str, value: object, choices: Sequence[str | None]) -> Any:
    if isinstance(value, str | None) and value in choices:
        return value
    raise _refuse(name, f"one of {', '.join(map(repr, choices))}", value)


def pattern(name: str, value: object) -> str:
    if not isinstance(value, str):
        raise _refuse(name, "a regular expression, as a string", value)
    try:
        re.compile(value)
    except re.error as error:
        raise _refuse(name, f"a valid regular expression ({error})", value) from None
    return value


def listed(names: Iterable[object]) -> str:
    """Formats the first three distinct names for a message, and counts the rest."""
    distinct = list(dict.fromkeys(names))
    more = f" and {len(distinct) - 3} more" if len(distinct) > 3 else ""
    return ", ".join(map(repr, distinct[:3])) + more or "none"


def known(label: str, name: object, names: Collection[str]) -> str:
    if isinstance(name, str) and name in names:
        return name
    raise ValueError(f"Unknown {label} {name!r}. Known names: {listed(names)}.")
