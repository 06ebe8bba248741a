"""The arguments that every rule takes: Keras's own, the rate, schedules and groups."""

import functools
import types
from collections.abc import Callable, Mapping, Sequence
from typing import Any, ClassVar, Self

import keras

from keras_opt import _checks, _keras
from keras_opt._arguments.declarations import argument, in_kwargs, number_in
from keras_opt._arguments.groups import Group, checked_groups, group_from_config
from keras_opt._arguments.layouts import Layout
from keras_opt._arguments.matching import Matcher, Membership
from keras_opt._arguments.schedules import (
    Check,
    OrSchedule,
    Schedules,
    as_scalar,
    is_schedule,
)
from keras_opt._backend import tensors
from keras_opt._keras import callers
from keras_opt._kernels import formats
from keras_opt._optimizer.configurable import KerasBase
from keras_opt._optimizer.optimizer import Optimizer
from keras_opt._trace import values
from keras_opt._types import Config, LearningRate, Scalar, Tensor, Variable

_CLIPS = ("clipnorm", "clipvalue", "global_clipnorm")
POSITIVE = number_in("(0, inf)")


def _rate(name: str, value: object) -> object:
    return value if callable(value) else _checks.number(name, value)


def _decay_or_none(name: str, value: object) -> float:
    return _checks.number(name, 0.0 if value is None else value)


class RuleArguments(Optimizer):
    # Set on the per-group copies that `_as_seen_by` returns.
    _group: Mapping[str, Any] = types.MappingProxyType({})
    _variant: int | Layout = 0
    # Declared here and not below, because the attributes with these names are properties.
    _arguments: ClassVar = {
        "learning_rate": argument(1e-3, _rate),
        "groups": in_kwargs(argument(None, _checks.anything)),  # checked once the others are known
    }

    weight_decay: float = in_kwargs(argument(0.0, OrSchedule(_decay_or_none)))
    clipnorm: float | None = in_kwargs(argument(None, POSITIVE))
    clipvalue: float | None = in_kwargs(argument(None, POSITIVE))
    global_clipnorm: float | None = in_kwargs(argument(None, POSITIVE))
    use_ema: bool = in_kwargs(argument(False, fixed=True))
    ema_momentum: float = in_kwargs(argument(0.99, number_in("[0, 1]")))
    ema_overwrite_frequency: int | None = in_kwargs(argument(None, _checks.integer))
    loss_scale_factor: float | None = in_kwargs(argument(None, POSITIVE))
    gradient_accumulation_steps: int | None = in_kwargs(
        argument(None, functools.partial(_checks.integer, interval="[2, inf)"), fixed=True)
    )
    schedule_counts: str = in_kwargs(argument("calls", ("calls", "updates")))
    skip_nonfinite: bool | None = in_kwargs(argument(None, _checks.flag))
    name: str = in_kwargs(argument(None, _checks.anything))

    # What subclasses supply.

    def _variants_of(self, variables: Sequence[Variable]) -> Sequence[int | Layout]:
        """Each variable's `Membership.variant`."""
        return [0] * len(variables)

    def _group_options(self) -> dict[str, Check]:
        """What a group may set."""
        own = {
            name: each.check
            for name, each in self._arguments.items()
            if not (each.is_in_kwargs or each.is_trailing)
        }
        own = {name: own[name] for name in own if name not in ("learning_rate", "use_average")}
        decay = OrSchedule(_checks.number)
        return own | {"learning_rate_scale": _checks.number, "weight_decay": decay}

    def _take_arguments(self, given: dict[str, Any]) -> None:
        if "learning_rate" in given:  # from the constructor
            self._matcher = self._state.matcher = Matcher(self._variants_of)
            if not callable(rate := given.pop("learning_rate")):
                # Keras would use floatx, and 16 bits are too few for a rate.
                dtype = formats.wide_dtype(keras.config.floatx())
                rate = self._state.add_number("learning_rate", dtype, rate)
            _keras.set_rate_source(self, rate)
            self._state.add_number("gradient_norm", "float32")
        if "groups" in given:
            self._matcher.regroup(checked_groups(given.pop("groups"), self._group_options()))
        Optimizer._take_arguments(self, given)
        of_groups = (value for group in self.groups for value in group.options.values())
        self._schedules = Schedules([*map(vars(self).get, self._arguments), *of_groups])

    def _check_combination(self) -> None:
        clips = {name: getattr(self, name) for name in _CLIPS if getattr(self, name) is not None}
        if len(clips) > 1 and clips != vars(self).get("_saved_clips"):
            received = ", ".join(f"{name}={limit}" for name, limit in clips.items())
            raise ValueError(f"Set only one of {', '.join(_CLIPS)}. Received: {received}.")
        if self.ema_overwrite_frequency and not (self.use_ema or self._state.is_twin):
            raise ValueError("`ema_overwrite_frequency` needs `use_ema=True`.")

    # The learning rate, and the step at which schedules are read.

    @property
    def iterations(self) -> Tensor:
        self._finish_loading()
        return KerasBase.iterations.fget(self)

    def _schedule_count(self) -> Tensor:
        calls, period = tensors.read(self._state.calls), self.gradient_accumulation_steps
        return calls // period if period and self.schedule_counts == "updates" else calls

    @property
    def learning_rate(self) -> LearningRate:
        self._finish_loading()
        if is_schedule(source := _keras.rate_source(self)):
            return source(self._schedule_count())
        return KerasBase.learning_rate.fget(self)

    @learning_rate.setter
    def learning_rate(self, learning_rate: LearningRate) -> None:
        if model := self._state.is_in_fit and self._state.model():
            _keras.sync_state(model)  # or JAX's trainer would write the old rate back
        self._finish_loading()
        if callable(learning_rate):
            self._state.compiled.discard("learning_rate")
            self._state.entries.pop("learning_rate", None)
        elif not isinstance(_keras.rate_source(self), keras.Variable):
            raise TypeError(
                "The learning rate comes from a schedule or a callable, so it cannot be set to a "
                "number. Make the optimizer with a number as `learning_rate`."
            )
        elif not keras.ops.is_tensor(learning_rate):
            learning_rate = self._arguments["learning_rate"].check("learning_rate", learning_rate)
        KerasBase.learning_rate.fset(self, learning_rate)

    def _current_rate(self) -> Scalar:
        source = _keras.rate_source(self)
        rate = source if isinstance(source, keras.Variable) else self.learning_rate
        if isinstance(rate, keras.Variable):
            rate = tensors.read(rate)
        if callable(source) and not is_schedule(source):
            self._note_if_compiled_in("learning_rate", source)
        return as_scalar(rate)

    def _scheduled_values(self) -> list[Scalar]:
        for argument_in_a_variable in self._schedules.following:
            self._note_if_compiled_in("a setting", argument_in_a_variable)
        return self._schedules.at(self._schedule_count)

    def _note_if_compiled_in(self, name: str, read: Callable[[], Scalar]) -> None:
        if (value := tensors.constant_from(read)) is None:
            return
        state = self._state
        if not (state.is_in_fit and callers.is_compiled_by_trainer(state.model())):
            raise ValueError(
                f"`{name}` is a callable or a variable, which a step that you compile would read "
                "only once. Use a LearningRateSchedule, or a number that you set between steps."
            )
        state.compiled.constants[read] = name, value

    # Groups.

    @property
    def groups(self) -> tuple[Group, ...]:
        return tuple(self._matcher.groups)

    @groups.setter
    def groups(self, groups: Sequence[Group] | None) -> None:
        memberships = self._matcher.memberships
        try:
            self._set_argument("groups", groups)
        except Exception:
            self._matcher.memberships = memberships
            raise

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
        """A shallow copy of this rule, with one variable's variant and its groups' arguments.

        In the copy, each argument that is a schedule is replaced by a placeholder for tracing.
        """
        indices, group = self._schedules.indices, self._matcher.options(membership)
        if not (membership.groups or membership.variant or indices):
            return self
        own = {**vars(self), **group, "_group": group, "_variant": membership.variant}
        for name in (name for name in self._arguments if id(own.get(name)) in indices):
            own[name] = values.scheduled(indices[id(own[name])])
        stand_in = object.__new__(type(self))
        object.__setattr__(stand_in, "__dict__", own)
        return stand_in

    # The config.

    def get_config(self) -> Config:
        rate = {"learning_rate": KerasBase.get_config(self)["learning_rate"]}
        model = self._state.model()
        expected = model.trainable_variables if model and model.built and not self.built else ()
        return rate | Optimizer.get_config(self) | self._matcher.get_config(self.built, expected)

    @classmethod
    def from_config(cls, config: Config, custom_objects: Any = None) -> Self:
        arguments = cls._arguments_in(config, custom_objects)
        matched, groups = arguments.pop("matched", None), arguments.get("groups") or ()
        arguments["groups"] = [x if isinstance(x, Group) else group_from_config(x) for x in groups]
        # Release 0.1 let a run clip by value beside a norm, if the two were set one at a time.
        clips = {name: POSITIVE(name, arguments[name]) for name in _CLIPS if arguments.get(name)}
        is_both = len(clips) == 2 and "clipvalue" in clips
        rule = cls(**arguments | ({"clipvalue": None} if is_both else {}))
        if is_both:
            rule.__dict__.update(clips, _saved_clips=clips)
        rule._matcher.is_from_config = True
        if matched:
            rule._matcher.load_config(matched)
        return rule
