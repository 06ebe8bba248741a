"""The plan: a rule and its wrappers, flattened into plain records.

It is made when the optimizer is built, and again when an argument is set. A step reads nothing but
the plan.
"""

import copy
import dataclasses
from collections.abc import Callable, Mapping, Sequence
from typing import Any

from keras_opt._backend import native, tensors
from keras_opt._backend.paths import Path
from keras_opt._kernels.actions import Action, Blend
from keras_opt._kernels.parameter import Parameter
from keras_opt._kernels.scalars import both, never
from keras_opt._kernels.selection import selector
from keras_opt._kernels.sharded import variables as sharded
from keras_opt._kernels.sharded.state_passes import ShardedStatePasses
from keras_opt._kernels.update import NO_RULE, Copies, MasterUse, Passes, Update
from keras_opt._step import buckets
from keras_opt._step.accumulation import Accumulator
from keras_opt._step.counters import Counters
from keras_opt._step.deferred_error import DeferredError
from keras_opt._step.probe import Probe
from keras_opt._types import Flag, KerasOptimizer, Scalar, Tensor, Variable


@dataclasses.dataclass(frozen=True)
class RulePlan:
    """One of our rules."""

    updates: Sequence[Update]  # one for each distinct formula among its variables
    is_row_wise: bool
    learning_rate: Callable[[], Scalar]
    schedules: Callable[[], Sequence[Scalar]]  # the values of the arguments that are schedules
    calls: Variable  # counts the calls that were not skipped
    period: int  # of `calls`: after so many, accumulation and `use_ema` do the same again
    steps: Variable  # each variable's count of updates
    accumulator: Accumulator | None
    clipnorm: float | None
    global_clipnorm: float | None
    # Keras's own order: `use_ema` and constraints also act when a call only accumulates, and
    # `use_ema`, which is the first wrapper, takes its sample before the constraints.
    acts_on_every_call: bool
    wrappers_before_constraints: int
    releases: bool  # whether it has `release_gradients`
    # If it releases and clips by norm: the count of calls in which a variable was skipped.
    variable_skips: Variable | None


@dataclasses.dataclass(frozen=True, eq=False)
class WrapperPlan:
    """A wrapper that keeps copies of the weights. One around `SparseDense` is in two partitions."""

    action: type[Action]
    copies: Mapping[int, tuple[Variable, ...]]  # by the id of the variable
    # (is_update, counters, dtype) -> this step's action. It also counts the update. `dtype` is for
    # any floating-point tensor that it creates.
    decide: Callable[[Flag, Counters, str], Action]
    # Whether the copies must be initialized with the weights from before the next update.
    needs_seed: Callable[[Counters], Flag] = lambda counters: False
    # Makes the wrapper's state consistent again after a step was interrupted in the update pass.
    repair: Callable[[], None] = lambda: None

    def action_in(self, is_update: Flag, counters: Counters, dtype: str) -> Action:
        seed = both(is_update, self.needs_seed(counters))  # before `decide` advances the counts
        action = self.decide(is_update, counters, dtype)
        return (
            dataclasses.replace(action, seed=seed)
            if isinstance(action, Blend) and not never(seed)
            else action
        )


@dataclasses.dataclass(frozen=True, eq=False)
class JointClip:
    """A limit on one norm across all partitions that share this object."""

    limit: float


@dataclasses.dataclass(frozen=True)
class Enclosure:
    """What the optimizers around a rule add to it."""

    wrappers: tuple[WrapperPlan, ...] = ()  # from the inside out
    joint_clip: JointClip | None = None

    def with_innermost(self, wrapper: WrapperPlan) -> "Enclosure":
        return dataclasses.replace(self, wrappers=(wrapper, *self.wrappers))


@dataclasses.dataclass(frozen=True)
class ScalerPlan:
    """A dynamic loss scale. It is in no partition, so its place in a nesting does not matter."""

    scale: Variable
    # (is_finite, is_admitted, counters) -> whether the scale has fallen to its minimum. It also
    # updates the scale.
    adjust: Callable[[Flag, Flag, Counters], Flag]
    error: DeferredError
    state: Sequence[Variable]  # all that `adjust` sets
    allows_masters: Callable[[], bool]


class Partition:
    """One rule or stock optimizer, with its variables, its wrappers and its path."""

    def __init__(
        self,
        optimizer: RulePlan | KerasOptimizer,
        parameters: Sequence[Parameter],
        overwritten: Sequence[Variable],
        enclosure: Enclosure,
    ) -> None:
        self.rule = optimizer if isinstance(optimizer, RulePlan) else None
        self.stock: Any = None if self.rule else optimizer
        self.parameters = parameters
        self.variables = [parameter.variable for parameter in parameters]
        self.overwritten = overwritten  # the variables with `overwrite_with_gradient`
        self.wrappers, self.joint_clip = enclosure.wrappers, enclosure.joint_clip

        copies = [
            Copies(wrapper.action, [wrapper.copies[id(variable)] for variable in self.variables])
            for wrapper in self.wrappers
        ]
        rule = self.rule
        clips_by_norm = bool(self.joint_clip or (rule and (rule.clipnorm or rule.global_clipnorm)))
        own = self.rule.updates if self.rule else [Update(NO_RULE, parameters)]
        self.updates = [
            dataclasses.replace(
                update,
                wrappers=copies,
                masters=_master_use(update.parameters),
                may_shrink=clips_by_norm,
            )
            for update in own
        ]
        self.buckets = buckets.of(self.updates)
        self.has_graphs = any(update.graph for update in self.updates)
        # In a piece of a partition: the indices of its variables, and the sums of squares that the
        # earlier pieces of this call have measured.
        self.members: frozenset[int] | None = None
        self.measured_before: Tensor | None = None
        self._pieces: dict[frozenset[int], Partition] = {}
        self.tabulates = False  # whether its passes are `TabulatingPasses`
        self._has_sharded_state = any(parameter.sharding for parameter in parameters)
        self.path: Path | None = None  # the latest choice; None is keras.ops
        self._passes: Passes | None = None
        self._placement: object = None

    def piece(self, members: frozenset[int]) -> "Partition":
        """A rule's partition for a call that updates some of its variables before the others."""
        self.passes()
        if members not in self._pieces:
            if len(self._pieces) > 2 * len(self.parameters):  # they may differ from step to step
                self._pieces.clear()
            self._pieces[members] = self._new_piece(members)
        return copy.copy(self._pieces[members])

    def _new_piece(self, members: frozenset[int]) -> "Partition":
        assert self.rule
        piece, accumulator = copy.copy(self), self.rule.accumulator
        own = ((x, [p for p in x.parameters if p.index in members]) for x in self.updates)
        piece.updates = [update.only(parameters) for update, parameters in own if parameters]
        piece.buckets, piece.members, piece._pieces = buckets.of(piece.updates), members, {}
        piece.rule = dataclasses.replace(
            self.rule, accumulator=accumulator and accumulator.only(members)
        )
        if self._passes:
            piece._prepare(self._passes)
        return piece

    def passes(self) -> Passes:
        return (
            ShardedStatePasses(self._own_passes())
            if self._has_sharded_state
            else self._own_passes()
        )

    def _own_passes(self) -> Passes:
        """The passes of its path. The path is chosen again if the first variable has moved."""
        if not selector.has_paths or selector.is_switched_off or not self.variables:
            return selector.passes(None)
        placement = native.placement(self.variables[0])
        if self._passes is None or (placement is not None and placement != self._placement):
            self._passes, self._placement = self._choose_path(), placement
        return self._passes

    def _with_other_passes(self, updates: Sequence[Update]) -> list[Update]:
        accumulator = self.rule.accumulator if self.rule else None
        sums = (each for update in updates for each in update.sum_passes)
        return [*updates, *([accumulator.update] if accumulator else ()), *sums]

    def _choose_path(self) -> Passes:
        choice = selector.choose(self.variables, self._with_other_passes(self.updates))
        selector.tell(choice)
        path, self.path, self._pieces = choice.path, choice.path, {}
        is_split = any(map(sharded.is_split, self.parameters))
        is_whole = not (is_split or self._has_sharded_state)
        self.tabulates = is_whole and path is not None and not (path.on_cuda or path.pallas)
        self._prepare(passes := selector.passes(path, is_split))
        return passes

    def _prepare(self, passes: Passes) -> None:
        updates = [update for bucket in self.buckets for update in bucket]
        tables = (each for update in updates for each in update.table_passes if self.tabulates)
        passes.prepare([*self._with_other_passes(updates), *tables])


def _master_use(parameters: Sequence[Parameter]) -> MasterUse:
    has_masters = any(parameter.master is not None for parameter in parameters)
    return MasterUse.CHECKED if has_masters else MasterUse.NONE


@dataclasses.dataclass
class Plan:
    variables: Sequence[Variable]  # in the order of the gradients
    partitions: Sequence[Partition]
    scaler: ScalerPlan | None
    errors: Sequence[DeferredError]
    norm: Variable | None  # where the gradient's norm goes when a step measures it
    # The skip counters of the rules that skip a call whose gradients are not finite.
    skips: Sequence[Variable] = ()
    probe: Probe | None = None

    def __post_init__(self) -> None:
        self.positions = {id(variable): i for i, variable in enumerate(self.variables)}
        # A custom loop may also name a variable by the framework's own object.
        for i, variable in enumerate(self.variables):
            self.positions.update((id(alias), i) for alias in tensors.aliases(variable))
        # For each partition, the positions of its variables and then of its overwritten ones.
        self.shares = [
            [self.positions[id(variable)] for variable in (*each.variables, *each.overwritten)]
            for each in self.partitions
        ]
        self.shapes = [tuple(variable.shape) for variable in self.variables]
        self.releases = any(each.rule and each.rule.releases for each in self.partitions)
        is_double = any(variable.dtype == "float64" for variable in self.variables)
        self.dtype = "float64" if is_double else "float32"  # of the step's scalars
        if self.probe:
            with tensors.creating_state(None):
                self.probe.cover([partition.variables for partition in self.partitions])

    def choose_paths(self) -> None:
        """Chooses every partition's path now, so that no step has to build or check a kernel."""
        for partition in self.partitions:
            partition.passes()
