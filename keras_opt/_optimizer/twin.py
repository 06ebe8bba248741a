"""The base of the rules that stand in for Keras's own: its arguments, and its order in a call."""

import functools
import warnings
from typing import Any, TypeVar

from keras_opt import _checks
from keras_opt._arguments.declarations import TWINS, argument, number_in, trailing
from keras_opt._arguments.schedules import Check, OrSchedule
from keras_opt._kernels.actions import Blend
from keras_opt._kernels.scalars import both, either, select, value_of
from keras_opt._optimizer.configurable import saved_as
from keras_opt._optimizer.rule import Rule
from keras_opt._step.counters import Counters
from keras_opt._types import Flag, LearningRate

ANY = "(-inf, inf)"

_Twin = TypeVar("_Twin", bound=type["Twin"])


def twin(cls: _Twin) -> _Twin:
    """Declares the stand-in for the class of the same name in `keras.optimizers`."""
    TWINS[cls.__name__] = cls
    return saved_as(cls.__name__)(cls)


def switch(default: bool, *, fixed: bool = False) -> Any:
    """Declares a flag that, as in Keras, may also be 0, 1 or None."""

    def check(name: str, value: object) -> bool:
        return bool(value) if value in (0, 1, None) else _checks.flag(name, value)

    return argument(default, check, fixed=fixed)


def _optional(check: Check, *, fixed: bool = False) -> Any:
    """Declares a setting that Keras turns off with None, 0 or less."""

    def unless_off(name: str, value: object) -> object:
        is_off = value is False or _checks.number(name, value, "[-inf, inf]") <= 0
        return None if is_off else check(name, value)

    return trailing(argument(None, unless_off, fixed=fixed))


class Twin(Rule):
    learning_rate: LearningRate = argument(1e-3, number_in(ANY))
    weight_decay: float = trailing(argument(None, OrSchedule(number_in(ANY))))
    clipnorm: float | None = _optional(number_in("(0, inf]"))
    clipvalue: float | None = _optional(number_in("(0, inf]"))
    global_clipnorm: float | None = _optional(number_in("(0, inf]"))
    use_ema: bool = trailing(switch(False, fixed=True))
    ema_momentum: float = trailing(argument(0.99, _checks.anything))  # checked if it is used
    ema_overwrite_frequency: int | None = _optional(_checks.integer)
    loss_scale_factor: float | None = trailing(argument(None, number_in("(0, inf)")))
    gradient_accumulation_steps: int | None = _optional(
        functools.partial(_checks.integer, interval="[2, inf)"), fixed=True
    )
    name: str = trailing(argument(None, _checks.anything))

    def _known_arguments(self, given: dict[str, Any]) -> dict[str, Any]:
        if given.pop("decay", None) is not None:
            warnings.warn(
                "`decay` is ignored, as it is in Keras. Use a schedule as `learning_rate`.",
                stacklevel=4,
            )
        return Rule._known_arguments(self, given)

    def _take_arguments(self, given: dict[str, Any]) -> None:
        self._state.is_twin = True
        Rule._take_arguments(self, given)

    def _check_combination(self) -> None:
        if self.use_ema:
            _checks.number("ema_momentum", self.ema_momentum, "[0, 1]")
        Rule._check_combination(self)

    def _decide_ema(self, is_update: Flag, counters: Counters, dtype: str) -> Blend:
        """Keras takes a sample in every call, and goes by the updates before that call."""
        calls = value_of(self._state.calls)
        is_admitted = either(is_update, counters.get(self._state.calls) != calls)
        updates = calls // (self.gradient_accumulation_steps or 1)
        weight = select(updates == 0, 1.0, 1 - self.ema_momentum, dtype)
        every = self.ema_overwrite_frequency
        return Blend(
            weight=select(is_admitted, weight, 0.0, dtype),
            write_back=both(is_admitted, (updates + 1) % every == 0) if every else False,
        )
