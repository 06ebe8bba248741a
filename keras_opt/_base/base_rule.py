"""What dense and row-wise rules share: Keras's own arguments, groups, and the state of formulas."""

import dataclasses
import functools
import types
import warnings
from collections.abc import Mapping, Sequence
from typing import Any, ClassVar, NamedTuple, Self, TypeAlias

import keras
import numpy as np

from keras_opt import _checks, _keras
from keras_opt._backend import ops, tensors
from keras_opt._base import slot_state
from keras_opt._base.arguments import Check, Place, argument, placed
from keras_opt._base.configurable import KerasBase
from keras_opt._base.groups import Group, checked_groups, editable
from keras_opt._base.matching import Matcher, Membership
from keras_opt._base.optimizer import Optimizer
from keras_opt._base.saving import Identity
from keras_opt._kernels import formats
from keras_opt._kernels.actions import Blend
from keras_opt._kernels.parameter import Parameter
from keras_opt._kernels.scalars import both, dtype_of, is_known, select
from keras_opt._kernels.slots import Slot, StoredSlot
from keras_opt._kernels.update import Formula, GroupOptions, Update
from keras_opt._step.accumulation import Accumulator
from keras_opt._step.counters import Counters
from keras_opt._step.plan import Enclosure, Partition, RulePlan, WrapperPlan
from keras_opt._types import Config, Flag, Scalar, Variable

# For questions about a rule's state that come before there is any variable.
PROBE_SHAPE = (2, 2)
_CLIPS = ("clipnorm", "clipvalue", "global_clipnorm")


def _keyword(default: object, allowed: str | Check | None = None, fixed: bool = False) -> Any:
    return placed(Place.KEYWORDS, argument(default, allowed, fixed=fixed))


def _rate(name: str, value: object) -> object:
    return value if callable(value) else _checks.number(name, value)


def _decay_or_none(name: str, value: object) -> float:
    return _checks.number(name, 0.0 if value is None else value)


Case: TypeAlias = tuple[Membership, tuple[int, ...]]  # all that a variable's formula depends on


class Storage(NamedTuple):
    """How a rule keeps one variable."""

    slots: Mapping[str, Slot]
    state_dtype: str = "float32"  # of the slots that may be small
    has_master: bool = False  # if it is a 16-bit variable
    rounds_stochastically: bool = False  # likewise, if it has no master


class BaseRule(Optimizer):
    """Turns gradients into new weights. `Rule` and `RowRule` say how to give the formula."""

    _is_row_wise: ClassVar[bool]
    # Set on the stand-ins of `_as_seen_by`.
    _group: Mapping[str, Any] = types.MappingProxyType({})
    _variable_kind = 0
    # Not among the declarations below, since the attributes of these names are properties.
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
    name: str = _keyword(None, _checks.anything)

    def _take_arguments(self, values: dict[str, Any]) -> None:
        rate, groups = values.pop("learning_rate"), values.pop("groups")
        Optimizer._take_arguments(self, values)
        self._matcher = Matcher(checked_groups(groups, self._group_options()))
        self._accumulator: Accumulator | None = None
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

    # What subclasses supply. The first three are called on a stand-in from `_as_seen_by`.

    def _storage(self, shape: tuple[int, ...]) -> Storage:
        raise NotImplementedError

    def _formula(self, shape: tuple[int, ...], has_decay: bool) -> Formula:
        raise NotImplementedError

    def _decay(self) -> float:
        return self.weight_decay

    def _kinds_of(self, variables: Sequence[Variable]) -> Sequence[int]:
        """The `kind` of each one's membership."""
        return [0] * len(variables)

    def _check_paths(self, variables: Sequence[Variable]) -> None:
        """Raises or warns if the rule finds none of the variables that an argument names."""

    def _slot_category(self, name: str, slot: Slot) -> str:
        """Under which heading the memory report lists it."""
        return "moments"

    def _group_options(self) -> dict[str, Check]:
        """What a group may set."""
        return {"learning_rate_scale": _checks.number, "weight_decay": _checks.number}

    # The learning rate.

    @property
    def learning_rate(self) -> Any:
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
        if is_known(rate):
            return rate
        rate = tensors.as_tensor(rate)
        rate = ops.reshape(rate, ()) if len(rate.shape) else rate
        return ops.cast(rate, formats.wide_dtype(dtype_of(rate)))

    def _warn_if_frozen(self, source: object, rate: Scalar) -> None:
        is_traced = tensors.is_traced(tensors.read(self._state.calls))
        is_schedule = isinstance(source, keras.optimizers.schedules.LearningRateSchedule)
        if is_traced and not is_schedule and (is_known(rate) or not tensors.is_traced(rate)):
            warnings.warn(
                "`learning_rate` is a callable, and a compiled step keeps what it returns now. Use "
                "a LearningRateSchedule, or a number that you set between steps.",
                stacklevel=2,
            )

    # Groups.

    @property
    def groups(self) -> list[Group]:
        return editable(lambda: self._matcher.groups, functools.partial(setattr, self, "groups"))

    @groups.setter
    def groups(self, groups: Sequence[Group] | None) -> None:
        old, new = self._matcher.groups, checked_groups(groups, self._group_options())
        if new == old:
            return
        if self.built and self._fixed_options(new) != self._fixed_options(old):
            warnings.warn(
                "Once the optimizer is built, its groups keep their patterns and their kind of "
                "state, so this edit has no effect. Make a new optimizer, and keep the state with "
                "`keras_opt.carry_state`.",
                stacklevel=2,
            )
            return
        self._change_arguments(self._matcher.replace_groups, old, new)
        self._warn_if_compiled("groups")

    def _fixed_options(self, groups: Sequence[Group]) -> list[Group]:
        fixed = {"match", *(name for name, each in self._arguments.items() if each.is_fixed)}
        return [{key: group[key] for key in fixed & group.keys()} for group in groups]

    def exclude_from_weight_decay(
        self, var_list: Sequence[Variable] | None = None, var_names: Sequence[str] | None = None
    ) -> None:
        """Exempts variables, and those whose `name` matches a pattern. The choice is saved."""
        if self.built:
            raise ValueError("Call `exclude_from_weight_decay` before the optimizer is built.")
        names = [var_names] if isinstance(var_names, str) else var_names or ()
        self._matcher.exclude(var_list or (), names)

    def _as_seen_by(self, membership: Membership) -> Self:
        """A stand-in for this rule, with a variable's kind and the arguments of its group."""
        if membership.group is None and not membership.kind:
            return self
        group = {} if membership.group is None else self._matcher.groups[membership.group]
        own = {"_group": group, "_variable_kind": membership.kind}
        stand_in = object.__new__(type(self))
        object.__setattr__(stand_in, "__dict__", {**vars(self), **group, **own})
        return stand_in

    def _options(self, membership: Membership) -> GroupOptions:
        rule = self._as_seen_by(membership)
        return GroupOptions(
            rule._group.get("learning_rate_scale", 1.0),
            rule._decay() if membership.decays else 0.0,
        )

    def _memberships(self, variables: list[Variable]) -> list[Membership]:
        if variables and not self._matcher.has_saved_outcomes:
            self._check_paths(variables)
        return self._matcher.match(variables, self._kinds_of(variables))

    # Building.

    def _check_variables(self, variables: list[Variable], scaler: Optimizer | None) -> None:
        if not self.built:
            self._memberships([v for v in variables if not v.overwrite_with_gradient])

    def _create_state(self, variables: list[Variable], scaler: Optimizer | None) -> None:
        state = self._state
        state.overwritten = [v for v in variables if v.overwrite_with_gradient]
        trained = [v for v in variables if not v.overwrite_with_gradient]
        memberships = self._memberships(trained)
        self._matcher.remember(trained, memberships)
        if self._matcher.excludes_in_vain(trained) and not self._shares_exclusions():
            warnings.warn(
                "`exclude_from_weight_decay` excludes no variable. Its `var_names` are matched "
                "against `variable.name`, such as 'bias'. To match a path, use `groups`.",
                stacklevel=2,
            )
        distinct = list(dict.fromkeys(memberships))
        allows_masters = not (scaler and scaler.memory_efficient)

        state.add_vector("steps", trained)
        for i, (variable, membership) in enumerate(zip(trained, memberships, strict=True)):
            storage = self._as_seen_by(membership)._storage(tuple(variable.shape))
            master = None
            if allows_masters and storage.has_master and variable.dtype in formats.NARROW:
                # It starts at zero. The first update finds the variable written from outside.
                master = state.add_for(variable, "master", i, "masters", "float32")
            slots = [self._add_slot(trained, i, name, storage) for name in storage.slots]
            state.parameters.append(
                Parameter(i, variable, master, slots, distinct.index(membership))
            )
        if self.gradient_accumulation_steps:
            self._accumulator = self._new_accumulator(self.gradient_accumulation_steps)
        if self.use_ema:
            for p in state.parameters:
                state.add_for(p.variable, "ema", p.index, "averages", p.wide_dtype)

    def _shares_exclusions(self) -> bool:
        """A wrapper of two optimizers hands them to both, and one may have no use for them."""
        holders = list(self._state.holders)
        for holder in holders:
            holders += holder._state.holders
        return any(len(holder._inner()) > 1 for holder in holders)

    def _build(self, variables: list[Variable], scaler: Optimizer | None) -> None:
        Optimizer._build(self, variables, scaler)
        self._publish_ema()

    def _publish_ema(self) -> None:
        if self.use_ema:
            averages = self._state.owned("ema")
            _keras.publish_ema(self, [averages.get(id(v)) for v in _keras.built_variables(self)])

    def _add_slot(self, trained: list[Variable], i: int, name: str, storage: Storage) -> StoredSlot:
        state, slot = self._state, storage.slots[name]
        category = self._slot_category(name, slot)
        if self._is_row_wise:
            return slot_state.add_table_slot(state, trained[i], i, name, slot, category)
        if slot.shape == ():
            return slot_state.number_slot(state, trained, name, slot)
        return slot_state.add_slot(state, trained[i], i, name, slot, storage.state_dtype, category)

    def _new_accumulator(self, period: int) -> Accumulator:
        state, parameters = self._state, self._state.parameters
        add = functools.partial(state.add_for, category="accumulated gradients")
        return Accumulator(
            period,
            parameters,
            state.add_vector("accumulated_calls", [p.variable for p in parameters]),
            [add(p.variable, "sum", p.index, dtype=p.wide_dtype) for p in parameters],
            [
                add(p.variable, "touches", p.index, dtype="float32", per_row=True)
                for p in (parameters if self._is_row_wise else ())
            ],
            [add(v, "peak", k, dtype=v.dtype) for k, v in enumerate(state.overwritten)],
        )

    # The plan.

    def _partitions(self, enclosure: Enclosure) -> list[Partition]:
        state, accumulator = self._state, self._accumulator
        if self.gradient_accumulation_steps != (accumulator.period if accumulator else None):
            raise _needs_other_state("`gradient_accumulation_steps` cannot change")
        rule = RulePlan(
            self._updates(),
            self._is_row_wise,
            self._current_rate,
            state.calls,
            state["steps"],
            accumulator,
            self.clipnorm,
            self.global_clipnorm,
        )
        if self.use_ema:  # it acts as the innermost wrapper
            copies = {key: (average,) for key, average in state.owned("ema").items()}
            enclosure = enclosure.with_innermost(WrapperPlan(Blend, copies, self._decide_ema))
        return [Partition(rule, state.parameters, state.overwritten, enclosure)]

    def _alike(self) -> dict[Case, list[Parameter]]:
        alike: dict[Case, list[Parameter]] = {}
        for parameter, membership in zip(
            self._state.parameters, self._matcher.memberships, strict=True
        ):
            alike.setdefault((membership, parameter.shape), []).append(parameter)
        return alike

    def _formulas(self, cases: Sequence[Case]) -> list[Formula]:
        return [
            self._as_seen_by(membership)._formula(shape, bool(self._options(membership).decay))
            for membership, shape in cases
        ]

    def _updates(self) -> list[Update]:
        """There is a formula for each group and shape. Equal ones share one update."""
        options = [self._options(each) for each in dict.fromkeys(self._matcher.memberships)]
        alike = self._alike()
        sharing: dict[tuple[Formula, bool], list[Parameter]] = {}
        for (membership, shape), formula in zip(alike, self._formulas(list(alike)), strict=True):
            storage = self._as_seen_by(membership)._storage(shape)
            parameters = alike[membership, shape]
            for parameter in parameters:
                _check_same_state(parameter, storage.slots)
            sharing.setdefault((formula, storage.rounds_stochastically), []).extend(parameters)
        return [
            Update(
                formula,
                sorted(parameters, key=lambda parameter: parameter.index),
                groups=options,
                clip_value=self.clipvalue,
                rounds_stochastically=rounds_stochastically,
            )
            for (formula, rounds_stochastically), parameters in sharing.items()
        ]

    def _measures_norm(self) -> bool:
        return bool(self.clipnorm or self.global_clipnorm)

    # Keras's `use_ema`.

    def _decide_ema(self, is_update: Flag, counters: Counters, dtype: str) -> Blend:
        u = counters.get(self._state.calls) // (self.gradient_accumulation_steps or 1)
        weight = select(u == 1, 1.0, 1 - self.ema_momentum, dtype)
        every = self.ema_overwrite_frequency
        return Blend(
            weight=select(is_update, weight, 0.0, dtype),
            write_back=both(is_update, u % every == 0) if every else False,
        )

    def _finalize(self) -> None:
        if not (self.use_ema and self.built) or _keras.storage(self._state.calls) is None:
            return
        calls, averages = tensors.fetch(self._state.calls), self._state.owned("ema")
        if calls is None or calls >= (self.gradient_accumulation_steps or 1):
            for parameter in self._state.parameters:
                parameter.assign(tensors.read(averages[id(parameter.variable)]))

    # State from elsewhere.

    def _identity(self) -> Identity:
        period = self.gradient_accumulation_steps
        return dataclasses.replace(Optimizer._identity(self), accumulation_steps=period)

    def _start_afresh(self, parameters: Sequence[Parameter]) -> None:
        averages = self._state.owned("ema")
        for parameter in parameters if self.use_ema else ():
            tensors.assign(averages[id(parameter.variable)], parameter.current())

    def _multiples_of_weights(self) -> dict[str, int]:
        slots = (each for parameter in self._state.parameters for each in parameter.slots)
        copies = [each.name for each in slots if each.slot.start == "weights"]
        return dict.fromkeys(["master", "ema", *copies], 1)

    def _note_new_shapes(self) -> None:
        Optimizer._note_new_shapes(self)
        for parameter in self._accumulator.update.parameters if self._accumulator else ():
            parameter.note_shape()
        variables = [parameter.variable for parameter in self._state.parameters]
        self._matcher.remember(variables, self._matcher.memberships)

    def _note_places_in_file(self, places: Sequence[int | None]) -> None:
        if not self._matcher.has_saved_outcomes:
            return
        parameters = self._state.parameters
        variables, before = [p.variable for p in parameters], self._matcher.memberships
        self._matcher.correct(variables, places[: len(variables)], self._kinds_of(variables))
        if (memberships := self._matcher.memberships) != before:
            distinct = list(dict.fromkeys(memberships))
            for parameter, membership in zip(parameters, memberships, strict=True):
                parameter.group = distinct.index(membership)
            self._use_new_arguments()

    def _resume_at(self, updates: int) -> None:
        """Sets the counts to the end of an update, and starts `use_ema` at the present weights."""
        tensors.assign(self._state.calls, updates * (self.gradient_accumulation_steps or 1))
        self._start_afresh(self._state.parameters)
        if self._accumulator:
            counts = self._accumulator.counts
            tensors.assign(counts, np.zeros(counts.shape, "int32"))

    def _take_over(self, old: Self) -> None:
        self._resume_at(tensors.fetch(old._state.calls) // (old.gradient_accumulation_steps or 1))
        own = ["learning_rate", "gradient_norm"]
        if self.gradient_accumulation_steps != old.gradient_accumulation_steps:
            own += ["iterations", "accumulated_calls", "sum", "touches", "peak"]
        self._state.take_over(old._state, except_for=own)

    def _description(self) -> str:
        """Two rules with the same description can take over each other's state."""
        storage = self._storage(PROBE_SHAPE)
        size = "" if storage.state_dtype == "float32" else f"{storage.state_dtype} "
        slots = (f"{size if slot.small else ''}{name}" for name, slot in storage.slots.items())
        return f"{self._kind} with state {', '.join(slots) or 'none'}"

    # The config.

    def _own_config(self) -> Config:
        rate = KerasBase.get_config(self)["learning_rate"]
        own = {name: getattr(self, name) for name in self._arguments if name != "learning_rate"}
        return {"learning_rate": rate, **own, **self._matcher.get_config(self.built)}

    @classmethod
    def _from_own_config(cls, config: Config) -> Self:
        matched = config.pop("matched", None)
        rule = cls(**config)
        if matched:
            rule._matcher.load_config(matched)
        return rule


def _check_same_state(parameter: Parameter, slots: Mapping[str, Slot]) -> None:
    kept = {name: stored.slot for name, stored in parameter.all_slots.items()}
    old, new = (
        [
            name if slot.shape is None else f"{name} of shape {slot.shape}"
            for name, slot in sorted(each.items(), key=lambda item: not item[1].is_elementwise)
        ]
        for each in (kept, slots)
    )
    if old != new:
        raise _needs_other_state(f"The slots cannot change from {old} to {new}")


def _needs_other_state(what: str) -> ValueError:
    return ValueError(
        f"{what} once the optimizer is built. Make a new one; `keras_opt.carry_state` can keep "
        "the state of the old."
    )
