"""The step of a partition whose optimizer is one of our rules."""

import dataclasses
from collections.abc import Sequence

from keras_opt import _keras
from keras_opt._backend import ops, tensors
from keras_opt._backend.sparse_rows import Rows
from keras_opt._kernels.actions import Action, Blend
from keras_opt._kernels.parameter import Parameter
from keras_opt._kernels.rows import densified
from keras_opt._kernels.scalars import always, both, dtype_of, either, entries, never, select
from keras_opt._kernels.update import Gradient, MasterUse, StepInputs, Update
from keras_opt._step import norms, tables
from keras_opt._step.counters import Counters, with_room
from keras_opt._step.due_calls import DueCalls
from keras_opt._step.partition_step import PartitionStep, only_seeding, without_seeding
from keras_opt._step.plan import Partition
from keras_opt._step.precompute import precompute
from keras_opt._types import Flag, Scalar, Tensor, Variable


class RuleStep(PartitionStep):
    def __init__(
        self, partition: Partition, gradients: list[Gradient], counters: Counters, dtype: str
    ) -> None:
        super().__init__(partition, gradients, counters, dtype)
        assert partition.rule is not None
        self.rule = partition.rule
        self.rate = self.rule.learning_rate()
        # With accumulation: 1 for each variable that is updated in this call, and else 0.
        self.updated: Tensor | None = None
        self.counted: Tensor | None = None  # `StepInputs.steps`, if a tally has worked them out
        self.inputs: StepInputs | None = None  # if the call updates
        self._due = DueCalls(partition.updates)
        self._constrained: set[int] = set()
        # The rest is about the bucket under way. First the new values of its shaped slots.
        self.new_slots: list[tuple[Variable, Scalar]] = []
        # Updates whose wrappers need a separate pass, and updates that share one pass with them.
        self.apart: list[tuple[Update, StepInputs]] = []
        self.together: list[tuple[Update, StepInputs]] = []
        self.given = self.gradients  # which accumulation replaces with its sums
        types = set(map(type, self.gradients))
        self.has_all_gradients = self.all_dense = type(None) not in types
        if partition.members is not None:
            self.has_all_gradients = False
            self.all_dense = all(self.gradients[i] is not None for i in partition.members)
        if self.rule.is_row_wise:
            tables.warn_of_dense_gradients(partition.variables, self.gradients)
        elif Rows in types:
            pairs = zip(self.gradients, partition.parameters, strict=True)
            self.gradients = [densified(g, p) if isinstance(g, Rows) else g for g, p in pairs]

    def _measure(self) -> Tensor:
        if self.rule.accumulator is None or self.updated is None:
            return super()._measure()
        sums = self.rule.accumulator.gradients()
        squares = self.passes.measure(self.partition.parameters, sums, self.dtype)
        # A variable that has had no gradient since the last update still holds that update's sum.
        return select(self.updated > 0, squares, 0.0)

    def admit(self, is_admitted: Flag, unscale: Scalar) -> None:
        super().admit(is_admitted, unscale)
        calls = self.counters.advance(self.rule.calls, is_admitted, self.rule.period)
        if (accumulator := self.rule.accumulator) is None:
            return
        self.is_update = is_update = both(is_admitted, calls % accumulator.period == 0)
        self.updated = accumulator.add(
            self.passes,
            self.gradients,
            unscale,
            is_admitted,
            is_update,
            calls,
            self.counters,
            self.dtype,
        )
        # From here on the sums stand in for the gradients.
        self.gradients = [] if never(is_update) else accumulator.gradients()
        self.all_dense = True
        self.unscale = self.factors = 1 / accumulator.period
        self.is_measured, self._squares = False, None

    def begin(self) -> None:
        pairs = zip(self.partition.overwritten, self.overwrites, strict=True)
        for k, (variable, gradient) in enumerate(pairs):
            if gradient is None:
                continue
            value = ops.cast(gradient, variable.dtype)
            if accumulator := self.rule.accumulator:
                value = accumulator.largest(k, value, self.is_admitted, self.is_update)
            tensors.write(variable, select(self.is_update, value, tensors.read(variable)))

    def update_early(self, actions: Sequence[Action]) -> None:
        """Updates the variables for which the rule and the wrappers cannot share one pass."""
        if not self.partition.parameters:
            return
        if never(self.is_update):
            if self.rule.acts_on_every_call and not never(self.is_admitted):
                self._act_without_an_update(actions)
            return
        is_alike = self.updated is None and self.rule.variable_skips is None
        self.inputs = StepInputs(
            self.gradients,
            self._count_steps() if self.counted is None else self.counted,
            self.dtype,
            self.rate,
            self.factors,
            actions,
            is_update=self.is_update if is_alike else None,
            all_dense=self.all_dense and not self.rule.is_row_wise,
            schedules=self.rule.schedules(),
        )
        self._constrained = set(_keras.constrained(self.partition.variables))
        self._start(self.partition.buckets[0], self.inputs)

    def _start(self, updates: Sequence[Update], inputs: StepInputs) -> None:
        actions, constrained, each_inputs = (
            inputs.actions,
            self._constrained,
            [inputs] * len(updates),
        )
        if self.partition.has_graphs:
            each_inputs, self.new_slots = precompute(
                updates, inputs, self.passes, self.partition.tabulates, self._due
            )
        for update, own in zip(updates, each_inputs, strict=True):
            if self.rule.is_row_wise:  # the rule visits some rows, the wrappers all rows
                self.apart.append((update, own))
            elif not constrained:
                self.together.append((update, own))
            else:
                for target, wanted in ((self.apart, True), (self.together, False)):
                    parameters = [
                        p for p in update.parameters if (p.index in constrained) == wanted
                    ]
                    target.append((update.only(parameters), own))
        early = self.rule.wrappers_before_constraints
        for update, own in self.apart:
            self._run_wrappers(update, only_seeding(actions), own.steps, update.masters)
            first = update  # which keeps its encoded calls
            if len(update.wrappers) > early:
                first = dataclasses.replace(update, wrappers=update.wrappers[:early])
            self.passes.update(first, dataclasses.replace(own, actions=actions[:early]))
            self._constrain(update.parameters, own.steps, own.is_update)

    def _act_without_an_update(self, actions: Sequence[Action]) -> None:
        assert self.updated is not None
        for update in self.partition.updates:
            early = actions[: self.rule.wrappers_before_constraints]
            self._run_wrappers(
                update, early, self.updated, update.masters if early else MasterUse.NONE
            )
            self._constrain(update.parameters, self.updated, None)

    def finish(self, actions: Sequence[Action]) -> None:
        if self.inputs is not None:
            self._complete(actions)
            for bucket in self.partition.buckets[1:]:
                self._start(bucket, self.inputs)
                self._complete(actions)

    def _complete(self, actions: Sequence[Action]) -> None:
        early = self.rule.wrappers_before_constraints
        late = [*[Blend()] * early, *without_seeding(actions[early:])]
        for update, inputs in self.apart:
            self._run_wrappers(update, late, inputs.steps, update.masters)
        for update, inputs in self.together:
            self.passes.update(update, inputs)
        for slot, value in self.new_slots:
            tensors.write(slot, value)
        self.apart, self.together, self.new_slots = [], [], []

    def _count_steps(self) -> Tensor:
        """Advances each updated variable's step count. Returns the new counts, and 0 for others."""
        counts = with_room(tensors.read(self.rule.steps))
        updated = self.updated
        if updated is None and self.has_all_gradients and self.rule.variable_skips is None:
            stepped = counts + 1
            self.counters.set(self.rule.steps, select(self.is_update, stepped, counts))
            return select(self.is_update, stepped, 0)
        if updated is None:
            has_gradient = [int(g is not None) for g in self.gradients]
            updated = select(
                self.is_update, tensors.constant(has_gradient, dtype_of(counts), counts), 0
            )
        if self.rule.variable_skips is not None:
            updated = self._only_finite(updated, self.rule.variable_skips)
        stepped = counts + updated
        self.counters.set(self.rule.steps, stepped)
        return stepped * updated

    def _only_finite(self, updated: Tensor, skips: Variable) -> Tensor:
        """A gradient that is not finite skips only its variable, since others may be done."""
        if (squares := self.measurement().squares) is None:
            return updated
        is_finite = norms.is_finite(norms.Squares(squares[0], squares[1]))
        self.counters.advance(skips, both(self.is_update, tensors.known(ops.any(~is_finite))))
        return select(is_finite, updated, 0)

    def _constrain(
        self, parameters: Sequence[Parameter], steps: Tensor, is_update: Flag | None
    ) -> None:
        constrained = [p for p in parameters if p.variable.constraint is not None]
        is_certain = is_update is not None and always(is_update)
        counts = entries(steps) if constrained and not is_certain else None
        for parameter in constrained:
            is_given = self.given[parameter.index] is not None
            is_due = counts is None or counts[parameter.index] > 0
            if self.rule.acts_on_every_call and is_given:
                is_due = either(is_due, self.is_admitted)
            if (is_given or self.rule.accumulator) and not never(is_due):
                _apply_constraint(parameter, is_due)


def _apply_constraint(parameter: Parameter, has_step: Flag) -> None:
    assert parameter.variable.constraint is not None
    most_exact = ops.cast(tensors.read(parameter.weights[-1]), parameter.wide_dtype)
    for name, share in parameter.constrained_slots:
        slot = parameter.all_slots[name].values
        old = tensors.read(slot)
        new = select(has_step, parameter.variable.constraint(old), old)
        most_exact = most_exact + share * (new - old)
        tensors.write(slot, new)
    w = parameter.variable.constraint(most_exact)
    for variable in reversed(parameter.weights):
        # A select and not a branch, because to branch torch would have to wait for the device.
        kept = select(has_step, ops.cast(w, variable.dtype), tensors.read(variable))
        tensors.write(variable, kept)
