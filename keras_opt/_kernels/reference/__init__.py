"""The passes on keras.ops: the fallback, and the reference for checking the other paths."""

import dataclasses
import functools
from collections.abc import Callable, Sequence

from keras_opt._backend import joining, ops, tensors
from keras_opt._backend.sparse_rows import Rows
from keras_opt._kernels import formats
from keras_opt._kernels.actions import Action, is_busy
from keras_opt._kernels.parameter import Parameter
from keras_opt._kernels.reference import blocks, row_update
from keras_opt._kernels.reference.evaluation import evaluate
from keras_opt._kernels.reference.memory import JoinedMemory, Memory, in_batches
from keras_opt._kernels.reference.step_values import StepValues, bias_correction
from keras_opt._kernels.rows import merged
from keras_opt._kernels.scalars import (
    always,
    any_of,
    both,
    entries_at,
    is_known,
    never,
    real,
    select,
    vector_of,
)
from keras_opt._kernels.update import SHRINK, Gradient, MasterUse, StepInputs, Update
from keras_opt._trace.trace import Trace
from keras_opt._types import Flag, Scalar, Tensor


def prepare(updates: Sequence[Update]) -> None:
    """keras.ops needs nothing before a step."""


def measure(parameters: Sequence[Parameter], gradients: Sequence[Gradient], dtype: str) -> Tensor:
    first = next(gradient for gradient in gradients if gradient is not None)
    zero = tensors.constant(0.0, dtype, first.values if isinstance(first, Rows) else first)
    squares, shrunk = [zero] * len(parameters), [zero] * len(parameters)
    if blocks.is_worth_it(parameters, zero) and Rows not in map(type, gradients):
        pairs = zip(parameters, gradients, strict=True)
        given = {p: g for p, g in pairs if g is not None and not isinstance(g, Rows)}
        for batch in blocks.batches([*given], lambda p: given[p].dtype):
            for row, factor in ((squares, 1.0), (shrunk, SHRINK)):
                norms = joining.norms([given[p] for p in batch], dtype, factor)
                for parameter, norm in zip(batch, norms, strict=True):
                    row[parameter.index] = norm
        return ops.reshape(ops.stack(squares + shrunk) ** 2, (2, -1))
    for parameter, gradient in zip(parameters, gradients, strict=True):
        if gradient is not None:
            g = merged(gradient, parameter).values if isinstance(gradient, Rows) else gradient
            g = ops.cast(g, dtype)
            squares[parameter.index] = ops.sum_of_squares(g)
            shrunk[parameter.index] = ops.sum_of_squares(g * SHRINK)
    return ops.stack([ops.stack(squares), ops.stack(shrunk)])


def update(update: Update, inputs: StepInputs) -> None:
    if not (parameters := update.parameters):
        return
    if not update.masters and all(inputs.gradients[p.index] is None for p in parameters):
        # There are no gradients, so only wrappers can act. Branch instead of using `where`, which
        # would read and write whole copies of tables in every step.
        written = [copy for parameter in parameters for copy in update.copies_of(parameter)]
        if not all(never(action.write_back) for action in inputs.actions):
            written += [parameter.variable for parameter in parameters]
        tensors.when(is_busy(inputs.actions), written, lambda: _update(update, inputs))
    elif (
        inputs.is_update is not None
        and not update.formula.is_row_wise
        and tensors.may_branch_around_update(parameters[0].variable)
    ):
        written = [variable for parameter in parameters for variable in update.state_of(parameter)]
        certain = dataclasses.replace(inputs, is_update=True)
        tensors.update_when(inputs.is_update, written, lambda: _update(update, certain))
    else:
        _update(update, inputs)


def sums(update: Update, inputs: StepInputs) -> Tensor:
    assert isinstance(update.formula, Trace)
    step, zero = InputsByVariable(update, inputs), tensors.constant(0.0, inputs.dtype, inputs.steps)
    rows: list[dict[int, Tensor]] = [{} for _ in update.formula.elements.outputs]
    for parameter in update.parameters:
        i, h = parameter.index, step.values(parameter)
        if inputs.gradients[i] is None or never(has_step := step.has_step(parameter)):
            continue
        slots = [formats.read_slot(slot, h.dtype) for slot in parameter.slots]
        terms = evaluate(update.formula, parameter.current(), step.gradient(parameter), slots, h)
        for row, term in zip(rows, terms, strict=True):
            row[i] = select(has_step, ops.cast(ops.sum(term), inputs.dtype), zero)
    return ops.stack([vector_of(row, len(inputs.gradients), zero) for row in rows])


def tabulate(update: Update, inputs: StepInputs, matrix: tuple[int, ...]) -> Tensor:
    assert isinstance(update.formula, Trace)
    step = InputsByVariable(update, inputs)
    parts: list[Tensor] = []
    for parameter in update.parameters:
        h, w = step.values(parameter), parameter.current()
        term = ops.zeros_like(w)
        if inputs.gradients[parameter.index] is not None:
            slots = [formats.read_slot(slot, h.dtype) for slot in parameter.slots]
            (found,) = evaluate(update.formula, w, step.gradient(parameter), slots, h)
            term = select(step.has_step(parameter), term + found, term)
        parts += (ops.sum(term, axis=-1), ops.sum(term, axis=-2)) if matrix else (term,)
    return ops.concatenate([ops.reshape(part, (-1,)) for part in parts])


class InputsByVariable:
    """Splits the inputs of a pass into values for each variable."""

    def __init__(self, update: Update, inputs: StepInputs) -> None:
        self._update, self._inputs = update, inputs
        self.counts = entries_at(inputs.steps, update.indices)
        self.factors = entries_at(inputs.factors, update.indices)
        rate = tensors.known(inputs.rate)
        self._rates = {
            (dtype, group): real(rate, dtype) * update.groups[group].rate_scale
            for dtype, group in dict.fromkeys((p.wide_dtype, p.group) for p in update.parameters)
        }
        rows = [] if inputs.precomputed_numbers is None else ops.unstack(inputs.precomputed_numbers)
        self._numbers = [entries_at(row, update.indices) for row in rows]
        self._corrections: dict[tuple[float, str], dict[int, Scalar]] = {}

    def _correction(self, index: int, dtype: str, beta: float) -> Scalar:
        if (beta, dtype) not in self._corrections:  # computed for all variables at once
            of_all = bias_correction(self._inputs.steps, dtype, beta)
            self._corrections[beta, dtype] = entries_at(of_all, self._update.indices)
        return self._corrections[beta, dtype][index]

    def values(self, parameter: Parameter) -> StepValues:
        i, dtype = parameter.index, parameter.wide_dtype
        group = self._update.groups[parameter.group]
        return StepValues(
            self.counts[i],
            self._rates[dtype, parameter.group],
            group.decay,
            dtype,
            i,
            parameter.width,
            functools.partial(self._correction, i, dtype),
            [real(row[i], dtype) for row in self._numbers],
            self._inputs.precomputed_for(parameter),
            self._inputs.schedules,
            0 if self._inputs.offsets is None else self._inputs.offsets[i],
        )

    def has_step(self, parameter: Parameter) -> Flag:
        if self._inputs.is_update is not None and always(self._inputs.is_update):
            return self._inputs.gradients[parameter.index] is not None
        return self.counts[parameter.index] > 0

    def scaler_and_clipper(self, parameter: Parameter) -> Callable[[Tensor], Tensor]:
        factor = self.factors[parameter.index]
        return functools.partial(scaled_and_clipped, self._update, factor, parameter.wide_dtype)

    def gradient(self, parameter: Parameter) -> Tensor:
        gradient = self._inputs.gradients[parameter.index]
        assert gradient is not None
        assert not isinstance(gradient, Rows)
        return self.scaler_and_clipper(parameter)(gradient)


def _update(update: Update, inputs: StepInputs) -> None:
    is_elementwise = not (update.formula.is_row_wise or update.graph)
    if not (is_elementwise and blocks.is_worth_it(update.parameters, inputs.steps)):
        return _update_each(update, inputs)

    def kind(p: Parameter) -> object:
        storage = p.dtype, p.master is None, getattr(inputs.gradients[p.index], "dtype", None)
        return None if update.depends_on_position(p) else storage

    alone = []
    for batch in blocks.batches(update.parameters, kind):
        if len(batch) == 1:
            alone += batch
        else:
            _update_blocks(update, inputs, batch)
    if alone:
        _update_each(update.only(alone), inputs)


def _update_blocks(update: Update, inputs: StepInputs, batch: Sequence[Parameter]) -> None:
    own = blocks.Blocks(update, inputs, batch)
    scale_and_clip = functools.partial(scaled_and_clipped, update, own.factor, own.h.dtype)
    update_dense(
        update, inputs.actions, batch[0], own, own.gradient, scale_and_clip, own.has_step, own.h
    )


def _update_each(update: Update, inputs: StepInputs) -> None:
    step = InputsByVariable(update, inputs)
    for batch in in_batches(update, inputs.gradients, step.counts, step.factors):
        parameter = batch[0]
        gradient, h = inputs.gradients[parameter.index], step.values(parameter)
        has_step, scale_and_clip = step.has_step(parameter), step.scaler_and_clipper(parameter)
        if not isinstance(update.formula, Trace):
            row_update.update_table(update, parameter, gradient, scale_and_clip, has_step, h)
            continue
        assert not isinstance(gradient, Rows)
        memory = Memory(parameter)
        if len(batch) > 1:
            memory = JoinedMemory(update, batch)
            if gradient is not None:
                gradient = joining.joined([inputs.gradients[each.index] for each in batch])
        update_dense(
            update, inputs.actions, parameter, memory, gradient, scale_and_clip, has_step, h
        )


def scaled(g: Tensor, factor: Scalar, dtype: str, may_shrink: bool) -> Tensor:
    """Multiplies `g` by one of `StepInputs.factors`. See there for negative factors."""
    if may_shrink and not never(shrinks := factor < 0):
        g, factor = g * select(shrinks, SHRINK, 1.0, dtype), select(shrinks, -factor, factor)
    return g if is_known(factor) and factor == 1 else g * real(factor, dtype)


def scaled_and_clipped(update: Update, factor: Scalar, dtype: str, g: Tensor) -> Tensor:
    """The gradient as the rule sees it: widened, unscaled and clipped."""
    g = scaled(ops.cast(g, dtype), factor, dtype, update.may_shrink)
    if not (limit := update.clip_value):
        return g
    # Two constants, since Pallas cannot lower the negation of one.
    return ops.clip(g, tensors.constant(-limit, dtype, g), tensors.constant(limit, dtype, g))


def update_dense(
    update: Update,
    actions: Sequence[Action],
    parameter: Parameter,
    memory: Memory,
    gradient: Tensor | None,
    scale_and_clip: Callable[[Tensor], Tensor],
    has_step: Flag,
    h: StepValues,
) -> None:
    """Applies the rule and then the wrappers to the part of a variable that `memory` covers."""
    runs_rule = both(gradient is not None, has_step)
    stores = stores_weights(parameter, gradient is not None, has_step, actions)
    if never(stores) and not actions:
        return

    stored = memory.read(parameter.variable)
    master = None if parameter.master is None else memory.read(parameter.master)
    if master is None:
        old_w = ops.cast(stored, parameter.wide_dtype)
    elif update.masters == MasterUse.TRUSTED:
        old_w = master
    else:
        old_w = formats.checked_master(master, stored)

    w = old_w
    if gradient is not None and not never(runs_rule):
        moved = _run_rule(update, parameter, memory, w, scale_and_clip(gradient), runs_rule, h)
        w = select(runs_rule, moved, w)

    for wrapper, action in zip(update.wrappers, actions, strict=True):
        variables = wrapper.by_index[parameter.index]
        old_copies = [memory.read(variable) for variable in variables]
        w, new_copies = action.apply(w, old_w, old_copies, parameter.wide_dtype)
        for variable, old, new in zip(variables, old_copies, new_copies, strict=True):
            if new is not old:
                memory.write(variable, new)

    if never(stores):
        return
    rounded = ops.cast(w, parameter.dtype)
    if parameter.master is not None and master is not None:
        memory.write(parameter.master, select(stores, w, master))
        rounded = select(stores, rounded, stored)
    elif update.rounds_weights_stochastically(parameter) and not never(runs_rule):
        noise = formats.noise(h.index, h.t, formats.WEIGHTS_STREAM, memory.positions(w) + h.offset)
        rounded = select(runs_rule, formats.narrowed(w, parameter.dtype, noise), rounded)
    memory.write(parameter.variable, rounded)


def stores_weights(
    parameter: Parameter, has_gradient: bool, has_step: Flag, actions: Sequence[Action]
) -> Flag:
    """Whether a dense update writes the variable and its master."""
    by_step = both(has_gradient or parameter.master is not None, has_step)
    return any_of([by_step, *(action.write_back for action in actions)])


def _run_rule(
    update: Update,
    parameter: Parameter,
    memory: Memory,
    w: Tensor,
    g: Tensor,
    runs_rule: Flag,
    h: StepValues,
) -> Tensor:
    """Stores the new slots where `runs_rule` is set, and returns the new weights."""
    assert isinstance(update.formula, Trace)
    stored = [[memory.read(variable) for variable in slot.variables] for slot in parameter.slots]
    old_slots = [
        formats.decode_slot(slot, values, h.dtype)
        for slot, values in zip(parameter.slots, stored, strict=True)
    ]
    w, *new_slots = evaluate(update.formula, w, g, old_slots, h)
    for k, (slot, value) in enumerate(zip(parameter.slots, new_slots, strict=True)):
        encoded: Sequence[Tensor] = (value,)
        if slot.is_small:
            noise = formats.moment_noise(h.index, h.t, k, memory.positions(value) + h.offset)
            encoded = formats.encode_small_slot(slot, value, noise)
        for variable, old, new in zip(slot.variables, stored[k], encoded, strict=True):
            memory.write(variable, select(runs_rule, new, old))
    return w
