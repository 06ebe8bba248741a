"""Computes, before the update pass, the values that a rule's kernel cannot compute itself.

These are sums, the results of `ops.whole`, and slots whose shape is not the variable's. Each value
is computed on first use.

A *number* is a value with one scalar per variable. It is held as a vector with an entry for each of
the rule's variables, or as one scalar if all entries are equal. A *tensor* belongs to one variable.
A *term id* is an index into `Graph.terms`.
"""

import dataclasses
import functools
import operator
from collections.abc import Callable, Sequence
from typing import Any, TypeAlias, cast

from keras_opt._backend import ops, tensors
from keras_opt._kernels import formats, reference
from keras_opt._kernels.parameter import Parameter
from keras_opt._kernels.reference.evaluation import compute
from keras_opt._kernels.reference.step_values import bias_correction
from keras_opt._kernels.scalars import (
    any_of,
    as_tensor,
    both,
    entries_at,
    is_known,
    never,
    real,
    select,
    vector_of,
)
from keras_opt._kernels.update import (
    NO_RULE,
    GroupOptions,
    Passes,
    StepInputs,
    TabulatingPasses,
    Update,
)
from keras_opt._step.calls import batches, results_of, stacked
from keras_opt._step.due_calls import DueCalls, conditions_of
from keras_opt._step.tabulated import Tabulated
from keras_opt._trace.trace import Graph, Term, Trace
from keras_opt._trace.values import Op, Source
from keras_opt._types import Flag, Scalar, Tensor, Variable

Memo: TypeAlias = dict[int, Any]  # computed values, by index in `Graph.terms`


class Precomputation:
    """Evaluates the graph of one `Update` for one step, and caches the values."""

    def __init__(
        self,
        graph: Graph,
        update: Update,
        inputs: StepInputs,
        passes: Passes = reference,
        weights: Callable[[Parameter], Tensor] = Parameter.current,
        tabulates: bool = False,
        due: DueCalls | None = None,
    ) -> None:
        self.graph, self.update, self.inputs = graph, update, inputs
        self.peers: list[Precomputation] = []  # one for each of the rule's updates, for `ops.total`
        self._passes, self._weights, self._due = passes, weights, due
        self._tabulated = (
            Tabulated(update, cast(TabulatingPasses, passes), inputs.dtype) if tabulates else None
        )
        self._count, self._dtype = len(inputs.gradients), inputs.dtype
        self._parameters = [p for p in update.parameters if inputs.gradients[p.index] is not None]
        self._step: reference.InputsByVariable | None = None
        self._numbers: Memo = {}
        self._entries: Memo = {}
        self._kept: dict[int, Memo] = {parameter.index: {} for parameter in update.parameters}
        self._batches: dict[int, dict[Parameter, list[Parameter]]] = {}

    def inputs_of(self, trace: Trace) -> StepInputs:
        """The step's inputs, plus the precomputed numbers and tensors that `trace` reads."""
        rows = [self._vector(self.number(term_id)) for term_id in trace.precomputed_numbers]
        values: list[Sequence[Tensor]] = []
        if trace.precomputed_tensors:
            values = [()] * self._count
            for parameter in self._parameters:
                values[parameter.index] = self.values(trace.precomputed_tensors, parameter)
        matrix = ops.stack(rows) if rows else None
        return dataclasses.replace(
            self.inputs, precomputed_numbers=matrix, precomputed_tensors=values
        )

    def _inputs_without_wrappers(self, trace: Trace) -> StepInputs:
        return dataclasses.replace(self.inputs_of(trace), actions=())

    def add_new_slots(self, new: dict[int, tuple[Variable, Scalar]]) -> None:
        """Adds to `new` the next values of the slots that have a shape of their own.

        `new` is keyed by the id of a slot's variable, and may already hold values from the rule's
        other updates.
        """
        if not self._parameters:
            return
        for name, slot, term_id in self.graph.new_slots:
            for parameter in self._parameters if slot.shape else self._parameters[:1]:
                variable = parameter.all_slots[name].values
                if slot.shared and id(variable) in new:
                    continue
                old = new[id(variable)][1] if id(variable) in new else tensors.read(variable)
                value: Any
                if slot.shape:
                    (value,) = self.values([term_id], parameter)
                    if not self._is_fresh(term_id) or tuple(value.shape) != slot.shape:
                        value = ops.zeros_like(old) + value  # which broadcasts and copies it
                    moves = self._by_variable().has_step(parameter)
                elif slot.shared:
                    value, moves = (
                        self.number(term_id),
                        tensors.known(ops.any(self.inputs.steps > 0)),
                    )
                else:
                    value, moves = self.number(term_id), self._is_updated()
                new[id(variable)] = variable, select(moves, real(value, variable.dtype), old)

    def _is_fresh(self, term_id: int) -> bool:
        """Whether a term's tensor is sure not to be that of a slot or of the weights."""
        op = self.graph.terms[term_id].op
        return op in (Op.ADD, Op.SUBTRACT, Op.MULTIPLY, Op.DIVIDE)

    # Numbers.

    def number(self, term_id: int) -> Scalar:
        if term_id not in self._numbers:
            self._numbers[term_id] = self._compute_number(term_id, self.graph.terms[term_id])
        return self._numbers[term_id]

    def _compute_number(self, term_id: int, term: Term) -> Scalar:
        groups, steps = self.update.groups, self.inputs.steps
        if term.op is Source.CONSTANT:
            return term.detail
        if term.op is Op.BIAS_CORRECTION:
            return bias_correction(steps, self._dtype, self.graph.terms[term.operands[0]].detail)
        if isinstance(term.op, Op):
            return compute(term.op, [self.number(x) for x in term.operands], self._dtype)
        if term.op is Source.COUNT:
            return ops.cast(steps, self._dtype)
        if term.op is Source.RATE:
            rate = real(tensors.known(self.inputs.rate), self._dtype)
            return rate * self._known(lambda p: groups[p.group].rate_scale)
        if term.op is Source.DECAY:
            return self._known(lambda p: groups[p.group].decay)
        if term.op is Source.SCHEDULE:
            return real(self.inputs.schedules[term.detail], self._dtype)
        if term.op is Source.SIZE:
            return self._known(lambda p: p.size)
        if term.op is Source.SLOT:
            stored = self.update.parameters[0].all_slots[term.detail]
            value = ops.cast(tensors.read(stored.values), self._dtype)
            return tensors.known(value) if stored.slot.shared else value
        if term.op is Source.TOTAL:
            k = self.graph.totals.index(term_id)
            if (first := self.peers[0]) is not self:  # so that the shares are added up only once
                return first.number(first.graph.totals[k])
            shares = [peer.share_of_total(k) for peer in self.peers]
            return tensors.known(functools.reduce(operator.add, shares))
        for own, (trace, sums) in zip(self.update.sum_passes, self.graph.sum_passes, strict=False):
            if term_id in sums and self._parameters:
                found = self._passes.sums(own, self._inputs_without_wrappers(trace))
                self._numbers.update(zip(sums, ops.unstack(found), strict=True))
                return self._numbers[term_id]
        return self._gathered(term)

    def _gathered(self, term: Term) -> Tensor:
        """Computes a number from each variable's tensors, and stacks them into a vector."""
        values = {}
        for parameter in self._parameters:
            value = self._tensor(term.operands[0], parameter, {})
            value = ops.sum(value) if term.op is Source.SUM else value[term.detail]
            values[parameter.index] = ops.cast(value, self._dtype)
        return vector_of(values, self._count, tensors.constant(0.0, self._dtype, self.inputs.steps))

    def share_of_total(self, k: int) -> Tensor:
        (term_id,) = self.graph.terms[self.graph.totals[k]].operands
        return ops.sum(select(self._is_updated(), self._vector(self.number(term_id)), 0.0))

    def _known(self, of: Callable[[Parameter], float]) -> Scalar:
        values = {parameter.index: float(of(parameter)) for parameter in self.update.parameters}
        if len(set(values.values())) == 1:
            return next(iter(values.values()))
        listed = [0.0] * self._count
        for i, value in values.items():
            listed[i] = value
        return tensors.constant(listed, self._dtype, self.inputs.steps)

    def _vector(self, value: Scalar) -> Tensor:
        tensor = as_tensor(value, self._dtype, self.inputs.steps)
        return tensor if len(tensor.shape) else ops.broadcast_to(tensor, (self._count,))

    def _is_updated(self) -> Tensor:
        """For each of the rule's variables, whether this update moves it."""
        has_step = self.inputs.steps > 0
        if len(self.update.parameters) == self._count:
            return has_step
        own = [False] * self._count
        for i in self.update.indices:
            own[i] = True
        return has_step & tensors.constant(own, "bool", has_step)

    def _entry(self, term_id: int, parameter: Parameter) -> Any:
        if term_id not in self._entries:
            self._entries[term_id] = entries_at(self.number(term_id), self.update.indices)
        value = self._entries[term_id][parameter.index]
        is_condition = self.graph.terms[term_id].op in (Op.LESS, Op.LESS_EQUAL, Op.EQUAL)
        return value if is_condition or is_known(value) else real(value, parameter.wide_dtype)

    # Tensors.

    def values(self, term_ids: Sequence[int], parameter: Parameter) -> list[Tensor]:
        memo: Memo = {}
        values = [self._tensor(term_id, parameter, memo) for term_id in term_ids]
        like, dtype = self.inputs.steps, parameter.wide_dtype
        return [ops.cast(as_tensor(value, dtype, like), dtype) for value in values]

    def _tensor(self, term_id: int, parameter: Parameter, memo: Memo) -> Any:
        """Evaluates a term for one variable.

        A value as large as the variable is cached only in the caller's `memo`, so that it is freed
        soon. Other values are cached for the whole bucket, unless they are used only once.
        """
        term = self.graph.terms[term_id]
        if term.is_number:
            return self._entry(term_id, parameter)
        home = memo if term.is_elementwise else self._kept[parameter.index]
        if term_id not in home and term_id in self.graph.used_once:
            return self._compute_tensor(term_id, term, parameter, memo)
        if term_id not in home:
            home[term_id] = self._compute_tensor(term_id, term, parameter, memo)
        return home[term_id]

    def _compute_tensor(self, term_id: int, term: Term, parameter: Parameter, memo: Memo) -> Any:
        if term.op is Source.WEIGHTS:
            return self._weights(parameter)
        if term.op is Source.GRADIENT:
            return self._by_variable().gradient(parameter)
        if term.op is Source.SLOT:
            return formats.read_slot(parameter.all_slots[term.detail], parameter.wide_dtype)
        if term.op is Source.CALL:
            self._call(term_id, term, parameter)
            return self._kept[parameter.index][term_id]
        if term.op is Source.AXIS_SUM and self._tabulated:
            found = self._tabulated.sum_along(term, parameter, self._inputs_without_wrappers)
            if found is not None:
                return found
        operands = [self._tensor(x, parameter, memo) for x in term.operands]
        if isinstance(term.op, Op):
            value = compute(term.op, operands, parameter.wide_dtype)
            if term.op is not Op.WHERE:
                return value
            # With a Python condition, `where` returns one operand as is, without broadcasting it.
            value = as_tensor(value, parameter.wide_dtype, self.inputs.steps)
            shape = term.shape(parameter.shape)
            return value if tuple(value.shape) == shape else ops.broadcast_to(value, shape)
        if term.op is Source.RESULT:
            return operands[0][term.detail]
        summed = self.graph.terms[term.operands[0]]
        factors = summed.operands if summed.op is Op.MULTIPLY else ()
        return ops.sum_along(
            operands[0], term.detail, [self._tensor(x, parameter, memo) for x in factors]
        )

    def _call(self, term_id: int, term: Term, parameter: Parameter) -> None:
        """Runs an `ops.whole` on the batch that holds `parameter`, and caches all results."""
        if term_id not in self._batches:
            self._batches[term_id] = {
                p: x for x in batches(term.detail, self._parameters) for p in x
            }
        call, batch = term.detail, self._batches[term_id][parameter]
        of_likes = term.operands[call.tensor_count :][: call.result_count]
        is_due = [self._is_due(term_id, each) for each in batch]
        runs = self._runs(term_id, any_of(is_due)) if parameter.size else False

        def likes() -> list[Tensor]:
            return [like for each in batch for like in self.values(of_likes, each)]

        # All that a branch reads is computed before it, or it would be cached inside the branch.
        has_condition = bool(conditions_of(self.graph, term_id))
        others = [] if runs is True and not has_condition else likes()
        arguments = [] if never(runs) else self._arguments(term, batch)

        def run() -> list[Tensor]:
            shapes = [self.graph.terms[x].shape(parameter.shape) for x in of_likes]
            results = results_of(call, arguments, shapes, batch)
            if not has_condition or (len(batch) == 1 and runs is is_due[0]):
                return results  # those of a variable that is not updated are never used
            flags = (flag for flag in is_due for _ in of_likes)
            return list(map(select, flags, results, others))

        flat = tensors.either_way(runs, run, others)
        for k, each in enumerate(batch):
            self._kept[each.index][term_id] = flat[k * call.result_count :][: call.result_count]

    def _arguments(self, term: Term, batch: Sequence[Parameter]) -> list[Tensor]:
        call, arguments = term.detail, []
        for x in term.operands[: call.tensor_count]:
            whole = (
                self._tabulated.stacked(x, batch, self._inputs_without_wrappers)
                if self._tabulated
                else None
            )
            if whole is not None:
                arguments.append(whole if call.is_batched else whole[0])
            else:
                values = [self.values([x], each)[0] for each in batch]
                arguments.append(stacked(values) if call.is_batched else values[0])
        return arguments

    def _is_due(self, call: int, parameter: Parameter) -> Flag:
        is_due = self._by_variable().has_step(parameter)
        for when in conditions_of(self.graph, call):
            is_due = both(is_due, self._entry(when, parameter))
        return is_due

    def _runs(self, call: int, is_due: Flag) -> Flag:
        """Whether to run a call. It may run when it is not due, if that spares a branch."""
        if isinstance(is_due, bool):
            return is_due
        is_usual = self.inputs.is_update is not None and not conditions_of(self.graph, call)
        if is_usual and self.graph.terms[call].detail.is_built_in:
            return True
        if not (self._due and tensors.waits_to_branch(is_due)):
            return is_due

        def due_for(update: Update, call: int) -> Tensor:
            assert update.graph
            other = Precomputation(update.graph, update, self.inputs)
            conditions = map(other.number, conditions_of(update.graph, call))
            return functools.reduce(operator.and_, conditions, other._is_updated())

        return is_due if (found := self._due.includes(self.graph, call, due_for)) is None else found

    def _by_variable(self) -> reference.InputsByVariable:
        self._step = self._step or reference.InputsByVariable(self.update, self.inputs)
        return self._step


def precompute(
    updates: Sequence[Update], inputs: StepInputs, passes: Passes, tabulates: bool, due: DueCalls
) -> tuple[list[StepInputs], list[tuple[Variable, Scalar]]]:
    """Computes everything that a bucket's updates need before they run. Writes nothing.

    Returns the inputs of each update, and the new values of the slots that have a shape of their
    own. The caller must write those values after the updates.
    """
    by_update = {
        k: Precomputation(update.graph, update, inputs, passes, tabulates=tabulates, due=due)
        for k, update in enumerate(updates)
        if update.graph
    }
    completed = [inputs] * len(updates)
    new: dict[int, tuple[Variable, Scalar]] = {}
    peers = list(by_update.values())
    for precomputation in peers:
        precomputation.peers = peers
    for k, precomputation in by_update.items():
        assert isinstance(precomputation.update.formula, Trace)
        completed[k] = precomputation.inputs_of(precomputation.update.formula)
        precomputation.add_new_slots(new)
    peers.clear()  # a reference cycle would hold the tensors until garbage collection
    return completed, list(new.values())


def averages(
    graph: Graph,
    parameters: Sequence[Parameter],
    steps: Tensor,
    weights: Callable[[Parameter], Tensor],
) -> list[Tensor]:
    """Evaluates a rule's `average` for each of `parameters`. Each result is a fresh copy."""
    is_double = any(parameter.dtype == "float64" for parameter in parameters)
    # The graph reads no gradient, but variables without one are skipped, so `steps` is a dummy.
    inputs = StepInputs([steps] * steps.shape[0], steps, "float64" if is_double else "float32")
    groups = [GroupOptions()] * (parameters[0].group + 1)
    precomputation = Precomputation(
        graph, Update(NO_RULE, parameters, groups=groups), inputs, weights=weights
    )
    results = (
        precomputation.values([len(graph.terms) - 1], parameter)[0] for parameter in parameters
    )
    return [
        tensors.copy(ops.broadcast_to(result, parameter.shape))
        for parameter, result in zip(parameters, results, strict=True)
    ]
