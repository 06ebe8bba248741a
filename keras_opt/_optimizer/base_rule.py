"""What dense and row-wise rules share: their state, and their part of a plan."""

import dataclasses
import functools
import math
import warnings
from collections.abc import Mapping, Sequence
from typing import Any, ClassVar, NamedTuple, Self, TypeAlias

import numpy as np

from keras_opt import _keras
from keras_opt._arguments.matching import Membership
from keras_opt._backend import shards, tensors
from keras_opt._kernels import formats
from keras_opt._kernels.actions import Blend
from keras_opt._kernels.parameter import Parameter
from keras_opt._kernels.scalars import both, select
from keras_opt._kernels.sharded.state import Sharding
from keras_opt._kernels.update import Formula, GroupOptions, Update
from keras_opt._optimizer.optimizer import Optimizer
from keras_opt._optimizer.rule_arguments import RuleArguments
from keras_opt._optimizer.summary import Treatment, number
from keras_opt._saving.format import Identity
from keras_opt._state import slots as slot_state
from keras_opt._step.accumulation import Accumulator
from keras_opt._step.counters import Counters
from keras_opt._step.plan import Enclosure, Partition, RulePlan, WrapperPlan
from keras_opt._trace.slots import Slot, StoredSlot
from keras_opt._trace.values import Decay
from keras_opt._types import Flag, Variable

# A dummy shape, for inspecting a rule's slots before it has any variable.
PROBE_SHAPE = (2, 2)


Case: TypeAlias = tuple[Membership, tuple[int, ...]]  # all that a variable's formula depends on


class Storage(NamedTuple):
    """How a rule stores the state of one variable."""

    slots: Mapping[str, Slot]
    state_dtype: str = "float32"  # applies to the slots that are declared `small`
    has_master: bool = False  # applies only to a 16-bit variable
    rounds_stochastically: bool = False  # applies only to a 16-bit variable without a master


class BaseRule(RuleArguments):
    """Turns gradients into new weights. `Rule` and `RowRule` define how a formula is written."""

    _is_row_wise: ClassVar[bool]
    _accumulator: Accumulator | None = None

    # What subclasses supply. The first three are called on the per-group copy of the rule that
    # `_as_seen_by` returns.

    def _storage(self, shape: tuple[int, ...]) -> Storage:
        raise NotImplementedError

    def _formula(self, shape: tuple[int, ...], has_decay: bool | Decay) -> Formula:
        raise NotImplementedError

    def _decay(self) -> float:
        return self.weight_decay

    def _kinds_of(self, variables: Sequence[Variable]) -> Sequence[int]:
        """The `Membership.kind` of each variable."""
        return [0] * len(variables)

    def _check_paths(self, variables: Sequence[Variable]) -> None:
        """Raises or warns if the rule finds none of the variables that an argument names."""

    def _slot_category(self, name: str, slot: Slot) -> str:
        """The slot's category in the memory report."""
        return "moments"

    def _devices(self) -> Any:
        """The devices that its state is sharded over, or None."""
        return None

    # What groups and exclusions decide.

    def _decay_of(self, membership: Membership) -> float | Decay:
        return self._as_seen_by(membership)._decay() if membership.decays else 0.0

    def _options(self, membership: Membership) -> GroupOptions:
        scale = self._matcher.options(membership).get("learning_rate_scale", 1.0)
        decay = self._decay_of(membership)
        return GroupOptions(scale, 0.0 if isinstance(decay, Decay) else decay)

    def _treatment_of(self, parameter: Parameter) -> Treatment:
        membership, found = self._matcher.memberships[parameter.index], self._schedules()
        options, decay = self._matcher.options(membership), self._decay_of(membership)
        rate, scale = float(self._current_rate()), options.pop("learning_rate_scale", 1.0)
        # Show scale and rate apart: a warm-up starts at 0, where their product would hide the
        # scale.
        scaled = f"{number(scale)} x {number(rate, True)}" if scale != 1 else number(rate, True)
        is_scheduled = isinstance(decay, Decay)
        decay = self._values_of(found)[decay.detail] if isinstance(decay, Decay) else decay  # type: ignore[call-overload]
        small = [slot.values.dtype for slot in parameter.slots if slot.is_small]
        state = next(iter(small), parameter.wide_dtype if parameter.all_slots else "none")
        return Treatment(
            self._kind,
            scaled if callable(_keras.rate_source(self)) else number(rate * scale),
            number(float(decay), is_scheduled),
            state + (", sharded" if parameter.sharding else ""),
            {name: x for name, x in options.items() if name not in ("weight_decay", "state_dtype")},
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
        self._matcher.warn_of_idle_groups()
        if self._matcher.excludes_in_vain(trained) and not self._shares_exclusions():
            warnings.warn(
                "`exclude_from_weight_decay` excludes no variable. Its `var_names` are matched "
                "against `variable.name`, such as 'bias'. To match a path, use `groups`.",
                stacklevel=2,
            )
        distinct = list(dict.fromkeys(memberships))
        allows_masters = not (scaler and scaler.memory_efficient)

        state.add_vector("steps", trained)
        if self.skip_nonfinite:
            state.add_number("skipped_steps", "int")
        devices = self._devices()
        for i, (variable, membership) in enumerate(zip(trained, memberships, strict=True)):
            storage = self._as_seen_by(membership)._storage(tuple(variable.shape))
            master, sharding = None, _sharding_of(devices, variable, storage)
            if allows_masters and storage.has_master and variable.dtype in formats.NARROW:
                # The master starts at zero. The first update sees that it does not match the
                # variable, and copies the variable into it.
                master = state.add_for(
                    variable, "master", i, "masters", "float32", sharding=sharding
                )
            slots = [self._add_slot(trained, i, name, storage, sharding) for name in storage.slots]
            state.parameters.append(
                Parameter(i, variable, master, slots, distinct.index(membership), sharding)
            )
        if self.gradient_accumulation_steps:
            self._accumulator = self._new_accumulator(self.gradient_accumulation_steps)
        if self.use_ema:
            for p in state.parameters:
                state.add_for(
                    p.variable, "ema", p.index, "averages", p.wide_dtype, sharding=p.sharding
                )

    def _shares_exclusions(self) -> bool:
        """Whether an enclosing wrapper passes its decay exclusions to several optimizers.

        If so, it is not a mistake that they match none of this rule's variables.
        """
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

    def _add_slot(
        self,
        trained: list[Variable],
        i: int,
        name: str,
        storage: Storage,
        sharding: Sharding | None,
    ) -> StoredSlot:
        state, slot = self._state, storage.slots[name]
        category = self._slot_category(name, slot)
        if self._is_row_wise:
            return slot_state.add_table_slot(state, trained[i], i, name, slot, category)
        if slot.shape == ():
            return slot_state.number_slot(state, trained, name, slot)
        return slot_state.add_slot(
            state, trained[i], i, name, slot, storage.state_dtype, category, sharding
        )

    def _new_accumulator(self, period: int) -> Accumulator:
        state, parameters = self._state, self._state.parameters
        add = functools.partial(state.add_for, category="accumulated gradients")
        return Accumulator(
            period,
            parameters,
            state.add_vector("accumulated_calls", [p.variable for p in parameters]),
            [
                add(p.variable, "sum", p.index, dtype=p.wide_dtype, sharding=p.sharding)
                for p in parameters
            ],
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
            functools.partial(self._values_of, self._schedules()),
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
            shape = () if self._is_row_wise else parameter.shape  # one formula serves any table
            alike.setdefault((membership, shape), []).append(parameter)
        return alike

    def _formulas(self, cases: Sequence[Case]) -> list[Formula]:
        formulas = []
        for membership, shape in cases:
            decay = self._decay_of(membership)
            has_decay = decay if isinstance(decay, Decay) else bool(decay)
            formulas.append(self._as_seen_by(membership)._formula(shape, has_decay))
        return formulas

    def _updates(self) -> list[Update]:
        """Traces a formula for each group and shape. Equal formulas share one `Update`."""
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
        return bool(self.clipnorm or self.global_clipnorm or self.skip_nonfinite)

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

    # State that is loaded, or carried over from another optimizer.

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
        """Sets the counters to `updates` whole updates, and restarts `use_ema` at the weights."""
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


def _sharding_of(devices: Any, variable: Variable, storage: Storage) -> Sharding | None:
    """How to shard the state. None if the variable is sharded, as its state then follows it."""
    has_blocks = storage.state_dtype == "int8" and any(x.small for x in storage.slots.values())
    size = 0 if devices is None or shards.split_axes(variable) else math.prod(variable.shape)
    return Sharding.of(devices, size, formats.INT8_BLOCK if has_blocks else 1)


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
        f"{what} once the optimizer is built. Create a new optimizer, and use "
        "`keras_opt.carry_state` to keep the old one's state."
    )
