"""The arguments that every rule takes: Keras's own, the rate, schedules and groups."""

import functools
import types
import warnings
from collections.abc import Mapping, Sequence
from typing import Any, ClassVar, Self

import keras

from keras_opt import _checks, _keras
from keras_opt._arguments import schedules
from keras_opt._arguments.declarations import Check, Place, argument, placed
from keras_opt._arguments.groups import Options, checked_groups, editable
from keras_opt._arguments.matching import Matcher, Membership
from keras_opt._backend import tensors
from keras_opt._kernels import formats
from keras_opt._kernels.scalars import is_known
from keras_opt._optimizer.configurable import KerasBase
from keras_opt._optimizer.optimizer import Optimizer
from keras_opt._trace import values
from keras_opt._types import Config, Scalar, Tensor, Variable

_CLIPS = ("clipnorm", "clipvalue", "global_clipnorm")


def _keyword(default: object, allowed: Any = None, fixed: bool = False) -> Any:
    return placed(Place.KEYWORDS, argument(default, allowed, fixed=fixed))


def _rate(name: str, value: object) -> object:
    return value if callable(value) else _checks.number(name, value)


def _decay_or_none(name: str, value: object) -> float:
    return _checks.number(name, 0.0 if value is None else value)


class RuleArguments(Optimizer):
    # Set on the per-group copies that `_as_seen_by` returns.
    _group: Mapping[str, Any] = types.MappingProxyType({})
    _variable_kind = 0
    # Declared here and not below, because the attributes with these names are properties.
    _arguments: ClassVar = {
        "learning_rate": argument(1e-3, _rate),
        "groups": _keyword(None, _checks.anything),  # checked once the other arguments are known
    }

    weight_decay: float = _keyword(0.0, _decay_or_none)
    clipnorm: float | None = _keyword(None, "(0, inf)")
    clipvalue: float | None = _keyword(None, "(0, inf)")
    global_clipnorm: float | None = _keyword(None, "(0, inf)")
    use_ema: bool = _keyword(False, fixed=True)
    ema_momentum: float = _keyword(0.99, "[0, 1]")
    ema_overwrite_frequency: int | None = _keyword(None, _checks.integer)
    loss_scale_factor: float | None = _keyword(None, "(0, inf)")
    gradient_accumulation_steps: int | None = _keyword(
        None, functools.partial(_checks.integer, interval="[2, inf)")
    )
    schedule_counts: str = _keyword("calls", ("calls", "updates"))
    skip_nonfinite: bool = _keyword(False, fixed=True)
    name: str = _keyword(None, _checks.anything)

    def _take_arguments(self, given: dict[str, Any]) -> None:
        rate, groups = given.pop("learning_rate"), given.pop("groups")
        Optimizer._take_arguments(self, given)
        self._matcher = Matcher(checked_groups(groups, self._group_options()))
        if not callable(rate):
            # Keras would use floatx, and 16 bits are too few for a rate.
            dtype = formats.wide_dtype(keras.config.floatx())
            rate = self._state.add_number("learning_rate", dtype, rate)
        _keras.set_rate_source(self, rate)
        self._state.add_number("gradient_norm", "float32")

    def _check_combination(self) -> None:
        clips = {name: getattr(self, name) for name in _CLIPS if getattr(self, name) is not None}
        if len(clips) > 1:
            received = ", ".join(f"{name}={limit}" for name, limit in clips.items())
            raise ValueError(f"Set only one of {', '.join(_CLIPS)}. Received: {received}.")
        if self.ema_overwrite_frequency is not None and not self.use_ema:
            raise ValueError("`ema_overwrite_frequency` needs `use_ema=True`.")

    def _group_options(self) -> dict[str, Check]:
        """What a group may set."""
        own = {
            name: declared.check
            for name, declared in self._arguments.items()
            if declared.place != Place.KEYWORDS and name != "learning_rate"
        }
        decay = schedules.OrSchedule(_checks.number)
        return own | {"learning_rate_scale": _checks.number, "weight_decay": decay}

    # Schedules.

    @classmethod
    def _takes_a_schedule(cls, argument: str) -> bool:
        declared = cls._arguments[argument]
        is_real = isinstance(declared.default, float | None) and not declared.is_fixed
        return is_real and schedules.is_a_decay(argument)

    def _schedule_count(self) -> Tensor:
        calls, period = tensors.read(self._state.calls), self.gradient_accumulation_steps
        return calls // period if period and self.schedule_counts == "updates" else calls

    def _schedules(self) -> list[Any]:
        """The schedules among its arguments and its groups' options, except the learning rate."""
        own = (vars(self).get(name) for name in self._arguments)
        given = (*own, *(value for group in self._matcher.groups for value in group.values()))
        return list({id(each): each for each in given if schedules.is_schedule(each)}.values())

    def _values_of(self, found: Sequence[Any]) -> list[Scalar]:
        return [tensors.known(schedules.as_scalar(each(self._schedule_count()))) for each in found]

    # The learning rate.

    @property
    def learning_rate(self) -> Any:
        if schedules.is_schedule(source := _keras.rate_source(self)):
            return source(self._schedule_count())
        return KerasBase.learning_rate.fget(self)

    @learning_rate.setter
    def learning_rate(self, learning_rate: Any) -> None:
        if callable(learning_rate):
            self._state.entries.pop("learning_rate", None)
            self._warn_if_compiled("learning_rate")
        elif not isinstance(_keras.rate_source(self), keras.Variable):
            raise TypeError(
                "The learning rate comes from a schedule or a callable, so it cannot be set to a "
                "number. Make the optimizer with a number as `learning_rate`."
            )
        elif not keras.ops.is_tensor(learning_rate):
            learning_rate = _checks.number("learning_rate", learning_rate)
        KerasBase.learning_rate.fset(self, learning_rate)

    def _current_rate(self) -> Scalar:
        source = _keras.rate_source(self)
        rate = source if isinstance(source, keras.Variable) else self.learning_rate
        if isinstance(rate, keras.Variable):
            rate = tensors.read(rate)
        if callable(source) and self._is_in_compiled_step:
            self._warn_if_frozen(source, rate)
        return schedules.as_scalar(rate)

    def _warn_if_frozen(self, source: object, rate: Scalar) -> None:
        is_traced = tensors.is_traced(tensors.read(self._state.calls))
        is_schedule = schedules.is_schedule(source)
        if is_traced and not is_schedule and (is_known(rate) or not tensors.is_traced(rate)):
            warnings.warn(
                "`learning_rate` is a callable, but a compiled step calls it only while compiling "
                "and then keeps that value. Use a LearningRateSchedule, or a number that you set "
                "between steps.",
                stacklevel=2,
            )

    # Groups.

    @property
    def groups(self) -> list[Options]:
        return editable(lambda: self._matcher.groups, functools.partial(setattr, self, "groups"))

    @groups.setter
    def groups(self, groups: Sequence[Options] | None) -> None:
        old, new = self._matcher.groups, checked_groups(groups, self._group_options())
        if new == old:
            return
        if self.built and self._fixed_options(new) != self._fixed_options(old):
            warnings.warn(
                "This edit of `groups` has no effect: once the optimizer is built, the groups' "
                "selection of variables and their kind of state cannot change. Create a new "
                "optimizer, and keep the state with `keras_opt.carry_state`.",
                stacklevel=2,
            )
            return
        self._change_arguments(self._matcher.replace_groups, old, new)
        self._warn_if_compiled("groups")

    def _fixed_options(self, groups: Sequence[Options]) -> list[Options]:
        fixed = {
            "match",
            "select",
            *(name for name, each in self._arguments.items() if each.is_fixed),
        }
        return [{key: group[key] for key in fixed & group.keys()} for group in groups]

    def exclude_from_weight_decay(
        self, var_list: Sequence[Variable] | None = None, var_names: Sequence[str] | None = None
    ) -> None:
        """Turns off weight decay for `var_list`, and for names that match one of `var_names`.

        Call it before the optimizer is built. The exclusions are saved with the optimizer.
        """
        if self.built:
            raise ValueError(
                "Call `exclude_from_weight_decay` before the optimizer is built. With `adopt`, "
                "pass the exclusions as `groups`, such as `groups=[keras_opt.no_decay()]`."
            )
        names = [var_names] if isinstance(var_names, str) else var_names or ()
        self._matcher.exclude(var_list or (), names)

    def _as_seen_by(self, membership: Membership) -> Self:
        """A shallow copy of this rule, with one variable's kind and its groups' arguments.

        In the copy, each argument that is a schedule is replaced by a placeholder for tracing.
        """
        found, group = list(map(id, self._schedules())), self._matcher.options(membership)
        if not (membership.groups or membership.kind or found):
            return self
        own = {**vars(self), **group, "_group": group, "_variable_kind": membership.kind}
        for name in (name for name in self._arguments if id(own.get(name)) in found):
            own[name] = values.scheduled(found.index(id(own[name])))
        stand_in = object.__new__(type(self))
        object.__setattr__(stand_in, "__dict__", own)
        return stand_in

    # The config.

    def _own_config(self) -> Config:
        names = (name for name in self._arguments if name != "learning_rate")
        own = {name: schedules.serialized(getattr(self, name)) for name in names}
        rate = KerasBase.get_config(self)["learning_rate"]
        return {"learning_rate": rate, **own, **self._matcher.get_config(self.built)}

    @classmethod
    def _from_own_config(cls, config: Config) -> Self:
        matched = config.pop("matched", None)
        rule = cls(**config)
        if matched:
            rule._matcher.load_config(matched)
        return rule
