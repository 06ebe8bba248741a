"""What dense and row-wise rules share: their state, and their part of a plan."""

import functools
import math
from collections.abc import Sequence
from typing import Any, TypeAlias

from keras_opt._arguments.matching import Membership
from keras_opt._backend import data_parallel, shards
from keras_opt._kernels import formats
from keras_opt._kernels.actions import Blend
from keras_opt._kernels.parameter import Parameter
from keras_opt._kernels.scalars import both, select
from keras_opt._kernels.sharded.state import Sharding
from keras_opt._kernels.update import Formula, GroupOptions, Update
from keras_opt._optimizer.configurable import cannot_change
from keras_opt._optimizer.nesting import releases, skips_nonfinite
from keras_opt._optimizer.rule_arguments import RuleArguments
from keras_opt._state import slots
from keras_opt._state.copies import Copy
from keras_opt._state.state import State
from keras_opt._step.accumulation import Accumulator
from keras_opt._step.counters import Counters
from keras_opt._step.plan import Enclosure, Partition, RulePlan, WrapperPlan
from keras_opt._trace.slots import Slot, Storage
from keras_opt._trace.trace import Trace
from keras_opt._trace.values import Decay, Shape
from keras_opt._types import Flag, Variable

# A dummy shape, for inspecting a rule's slots before it has any variable.
PROBE_SHAPE = (2, 2)

Case: TypeAlias = tuple[Membership, Shape]  # all that a variable's formula depends on


class BaseRule(RuleArguments):
    """Turns gradients into new weights. `Rule` and `RowRule` define how a formula is written."""

    # What subclasses supply. The first three are called on the per-group copy of the rule that
    # `_as_seen_by` returns.

    def _storage(self, shape: Shape) -> Storage:
        raise NotImplementedError

    def _formula(self, shape: Shape, has_decay: bool | Decay) -> Formula:
        raise NotImplementedError

    def _decay(self) -> float:
        return 0.0 if self.weight_decay is None else self.weight_decay

    def _check_paths(self, variables: Sequence[Variable]) -> None:
        """Raises if the rule finds none of the variables that an argument names."""

    # Building.

    def _decay_of(self, membership: Membership) -> float | Decay:
        return self._as_seen_by(membership)._decay() if membership.decays else 0.0

    def _cases(self, variables: Sequence[Variable]) -> list[Case]:
        if variables and not self._matcher.is_from_config:
            self._check_paths(variables)
        pairs = zip(self._matcher.match(variables), variables, strict=True)
        return [(membership, tuple(variable.shape)) for membership, variable in pairs]

    def _check_variables(self, variables: list[Variable], scaler: State | None) -> None:
        if not self.built:
            self._cases([v for v in variables if not v.overwrite_with_gradient])

    def _create_state(self, variables: list[Variable], scaler: State | None) -> None:
        state, matcher = self._state, self._matcher
        state.overwritten = [v for v in variables if v.overwrite_with_gradient]
        trained = [v for v in variables if not v.overwrite_with_gradient]
        cases = self._cases(trained)
        matcher.variables, matcher.memberships = trained, [membership for membership, _ in cases]
        state.storage_of = lambda p: self._as_seen_by(matcher.memberships[p.index])._storage(
            p.shape
        )
        state.was_built_blind = not (state.model() or matcher.saved)
        state.add_vector("steps", trained)
        self._count_skips()
        devices = data_parallel.devices() if vars(self).get("shard_state") else None
        allows_masters = not (scaler and scaler.scaler) or scaler.scaler.allows_masters()
        for i, (variable, (membership, shape)) in enumerate(zip(trained, cases, strict=True)):
            storage = self._as_seen_by(membership)._storage(shape)
            master, sharding = None, _sharding_of(devices, variable, storage)
            if allows_masters and storage.has_master and variable.dtype in formats.NARROW:
                # The master starts at zero. The first update sees that it does not match the
                # variable, and copies the variable into it.
                master = state.add_for(
                    variable, "master", i, "masters", "float32", sharding=sharding
                )
            own = [
                slots.add_table_slot(state, variable, i, name, slot)
                if storage.is_row_wise
                else slots.add_slot(state, trained, i, name, slot, storage.state_dtype, sharding)
                for name, slot in storage.slots.items()
            ]
            state.parameters.append(Parameter(i, variable, master, own, sharding))
        if self.gradient_accumulation_steps:
            self._add_sums()
        if self.use_ema:
            state.copies["ema"] = Copy(follows_writes=False)  # as Keras's own does not
            state.add_copies(["ema"])

    def _count_skips(self) -> None:
        if skips_nonfinite(self._state) and "skipped_steps" not in self._state:
            self._state.add_number("skipped_steps", "int")

    def _add_sums(self) -> None:
        state = self._state
        add = functools.partial(state.add_for, category="accumulated gradients")
        state.add_vector("accumulated_calls", self._matcher.variables)
        for p in state.parameters:
            is_small = vars(self).get("accumulation_dtype") == "bfloat16" and p.dtype != "float64"
            dtype = "bfloat16" if is_small else p.wide_dtype
            add(p.variable, "sum", p.index, dtype=dtype, sharding=p.sharding)
        if self._storage(PROBE_SHAPE).is_row_wise:
            for p in state.parameters:
                add(p.variable, "touches", p.index, dtype="float32", per_row=True)
        for k, variable in enumerate(state.overwritten):
            add(variable, "peak", k, dtype=variable.dtype)

    # The plan.

    def _partitions(self, enclosure: Enclosure) -> list[Partition]:
        state, accumulator = self._state, None
        self._count_skips()  # a clip may have been set since the build
        if state.period:
            sums = ([*state.owned(role).values()] for role in ("sum", "touches", "peak"))
            counts = state["accumulated_calls"]
            accumulator = Accumulator(state.period, state.parameters, counts, *sums)
        rule = RulePlan(
            self._updates(),
            self._storage(PROBE_SHAPE).is_row_wise,
            self._current_rate,
            self._scheduled_values,
            state.calls,
            (self.gradient_accumulation_steps or 1) * (self.ema_overwrite_frequency or 1),
            state["steps"],
            accumulator,
            self.clipnorm,
            self.global_clipnorm,
            acts_on_every_call=state.is_twin,
            wrappers_before_constraints=int(state.is_twin and self.use_ema),
            releases=releases(state),
            variable_skips=state["skipped_steps"]
            if releases(state) and skips_nonfinite(state)
            else None,
        )
        if self.use_ema:  # it acts as the innermost wrapper
            copies = {key: (average,) for key, average in state.owned("ema").items()}
            enclosure = enclosure.with_innermost(WrapperPlan(Blend, copies, self._decide_ema))
        return [Partition(rule, state.parameters, state.overwritten, enclosure)]

    def _alike(self) -> dict[Case, list[Parameter]]:
        alike: dict[Case, list[Parameter]] = {}
        is_row_wise = self._storage(PROBE_SHAPE).is_row_wise  # then one formula serves any table
        for p, membership in zip(self._state.parameters, self._matcher.memberships, strict=True):
            alike.setdefault((membership, () if is_row_wise else p.shape), []).append(p)
        return alike

    def _formulas(self, cases: Sequence[Case]) -> list[Formula]:
        formulas = []
        for membership, shape in cases:
            decay = self._decay_of(membership)
            has_decay = decay if isinstance(decay, Decay) else bool(decay)
            formulas.append(self._as_seen_by(membership)._formula(shape, has_decay))
        graphs = [formula.graph if isinstance(formula, Trace) else None for formula in formulas]
        if len({len(graph.totals) if graph else 0 for graph in graphs}) > 1:
            raise ValueError(
                f"{self._state.kind} calls `ops.total` for some groups or shapes and not for "
                "others. Call it outside the `if`, and pass 0 for a variable that adds nothing."
            )
        if releases(self._state) and any(graph and graph.needs_all_variables for graph in graphs):
            raise ValueError(
                f"{self._state.kind} sums over all variables before it updates any, so it cannot "
                "have `release_gradients`. Leave that out, and save memory with `state_dtype`."
            )
        if len({graph.shared for graph in graphs if graph and graph.shared}) > 1:
            raise ValueError(
                f"{self._state.kind} has slots that all variables share, but their formula differs "
                "between groups or shapes. Pass the arguments that this formula uses to the "
                "optimizer, and not to a group."
            )
        return formulas

    def _updates(self) -> list[Update]:
        """Traces a formula for each group and shape. Equal formulas share one `Update`."""
        alike = self._alike()
        options: dict[GroupOptions, int] = {}
        sharing: dict[tuple[Formula, bool], list[Parameter]] = {}
        for (membership, shape), formula in zip(alike, self._formulas(list(alike)), strict=True):
            own, decay = self._as_seen_by(membership), self._decay_of(membership)
            scale, storage = own._group.get("learning_rate_scale", 1.0), own._storage(shape)
            group = GroupOptions(scale, 0.0 if isinstance(decay, Decay) else decay)
            for parameter in alike[membership, shape]:
                _check_same_state(parameter, storage)
                parameter.constrained_slots = storage.constrained
                parameter.group = options.setdefault(group, len(options))
                sharing.setdefault((formula, storage.rounds_stochastically), []).append(parameter)
        groups = list(options)
        return [
            Update(
                formula,
                sorted(parameters, key=lambda parameter: parameter.index),
                groups=groups,
                clip_value=self.clipvalue,
                rounds_stochastically=rounds_stochastically,
            )
            for (formula, rounds_stochastically), parameters in sharing.items()
        ]

    def _decide_ema(self, is_update: Flag, counters: Counters, dtype: str) -> Blend:
        u = counters.get(self._state.calls) // (self.gradient_accumulation_steps or 1)
        weight = select(u == 1, 1.0, 1 - self.ema_momentum, dtype)
        every = self.ema_overwrite_frequency
        return Blend(
            weight=select(is_update, weight, 0.0, dtype),
            write_back=both(is_update, u % every == 0) if every else False,
        )


def _sharding_of(devices: Any, variable: Variable, storage: Storage) -> Sharding | None:
    """How to shard the state. None if the variable is sharded, as its state then follows it."""
    has_blocks = storage.state_dtype == "int8" and any(x.small for x in storage.slots.values())
    size = 0 if devices is None or shards.split_axes(variable) else math.prod(variable.shape)
    return Sharding.of(devices, size, formats.INT8_BLOCK if has_blocks else 1)


def _check_same_state(parameter: Parameter, storage: Storage) -> None:
    def described(slot: Slot, is_small: bool, dtype: str) -> str:
        return f"{dtype} " * is_small + f"{slot.shape} " * (slot.shape is not None)

    is_small = storage.state_dtype != "float32"
    old = {
        described(x.slot, x.is_small, x.values.dtype) + n for n, x in parameter.all_slots.items()
    }
    new = {
        described(slot, is_small and bool(slot.small), storage.state_dtype) + name
        for name, slot in storage.slots.items()
    }
    if old != new:
        raise cannot_change(f"{sorted(old)} would become {sorted(new)}, but the slots")
