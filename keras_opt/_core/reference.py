"""The two passes on keras.ops."""

import dataclasses
import functools
from collections.abc import Sequence
from typing import Any

from keras_opt._backend import ops, tensors
from keras_opt._backend.common import Rows
from keras_opt._core import formats, reference_rows
from keras_opt._core.gradients import merged
from keras_opt._core.memory import Batch, Memory, in_batches
from keras_opt._core.passes import (
    KEEP,
    SHRINK,
    Action,
    Controls,
    Corrections,
    Hyper,
    MasterUse,
    Member,
    Pass,
    State,
)
from keras_opt._core.scalars import Flag, both, dtype_of, either, entries, is_known, real, select
from keras_opt._keras import Tensor, Variable


def measure(members: Sequence[Member], gradients: Sequence[Any], dtype: str) -> Tensor:
    given = next(gradient for gradient in gradients if gradient is not None)
    zero = tensors.constant(0.0, dtype, given.values if isinstance(given, Rows) else given)
    squares, shrunk = [zero] * len(members), [zero] * len(members)
    for member, gradient in zip(members, gradients, strict=True):
        if gradient is not None:
            g = merged(gradient, member).values if isinstance(gradient, Rows) else gradient
            g = ops.cast(g, dtype)
            squares[member.index] = ops.sum_of_squares(g)
            shrunk[member.index] = ops.sum_of_squares(g * SHRINK)
    return ops.stack([ops.stack(squares), ops.stack(shrunk)])


def update(work: Pass) -> None:
    if work.formula is KEEP and work.masters == MasterUse.NONE:
        # These may be tables, and a `where` would sweep them in every step.
        acts = [c if _is_flag(c) else c != 0 for _, controls in work.stages for c in controls]
        is_busy = functools.reduce(either, acts, False)
        tensors.when(is_busy, _written_by_stages(work), lambda: _update(work))
    elif tensors.BRANCHES_ON_DEVICE and work.goes is not None and not work.formula.is_row_wise:
        # With a `where` on each result instead, XLA copies the moments before it updates them.
        written = [v for m in work.members for v in (*m.weights, *m.slots, *work.copies_of(m))]
        certain = dataclasses.replace(work, is_certain=True)
        tensors.when(work.goes, written, lambda: _update(certain))
    else:
        _update(work)


def _update(work: Pass) -> None:
    turns, corrections = entries(work.turns), Corrections(work.turns)
    rate = tensors.known(work.rate)
    is_shared = is_known(work.factors) or len(work.factors.shape) == 0
    factors = [tensors.known(work.factors)] * len(turns) if is_shared else entries(work.factors)
    rates = {
        dtype: [real(rate, dtype) * setting.rate_scale for setting in work.settings]
        for dtype in {member.wide for member in work.members}
    }
    for members in in_batches(work, turns, factors):
        member = members[0]
        i, setting = member.index, work.settings[member.setting]
        r = rates[member.wide][member.setting]
        correction = functools.partial(corrections.of, i, member.wide)
        h = Hyper(
            turns[i], r, setting.decay, setting.is_split, member.wide, i, member.width, correction
        )
        condition = functools.partial(conditioned, work, factors[i], member.wide)
        has_turn = True if work.is_certain else h.t > 0
        if len(members) > 1:
            batch = Batch(work, members)
            update_dense(work, member, batch, batch.gradient(), condition, has_turn, h)
        elif not work.formula.is_row_wise:
            update_dense(work, member, Memory(member), work.gradients[i], condition, has_turn, h)
        elif work.gradients[i] is not None and has_turn is not False:
            reference_rows.update(work.formula, member, work.gradients[i], condition, has_turn, h)


def _is_flag(control: Any) -> bool:
    return isinstance(control, bool) or (not is_known(control) and dtype_of(control) == "bool")


def _written_by_stages(work: Pass) -> list[Variable]:
    writes_back = any(s.action == Action.BLEND and c[2] is not False for s, c in work.stages)
    copies = [copy for member in work.members for copy in work.copies_of(member)]
    return copies + [member.variable for member in work.members if writes_back]


def conditioned(work: Pass, factor: Any, dtype: str, g: Tensor) -> Tensor:
    g = ops.cast(g, dtype)
    if not (is_known(factor) and factor == 1):
        g = g * real(factor, dtype)
    if not work.clip_value:
        return g
    # Two constants, since Pallas cannot lower the negation of one.
    return ops.clip(g, *(tensors.constant(sign * work.clip_value, dtype, g) for sign in (-1, 1)))


def update_dense(
    work: Pass, member: Member, memory: Memory, g: Tensor, condition: Any, has_turn: Flag, h: Hyper
) -> None:
    """The rule and all stages, element by element."""
    runs_rule = both(g is not None, has_turn)
    # Without a rule, a turn means: bring the master and the variable into step.
    stores = both(work.formula is KEEP and member.master is not None, has_turn)
    stores = either(stores, runs_rule)
    if stores is False and not work.stages:
        return

    stored = memory.read(member.variable)
    if member.master is None:
        w = ops.cast(stored, member.wide)
    else:
        w = master = memory.read(member.master)
        if work.masters == MasterUse.CHECKED:
            w = formats.checked_master(master, stored)
    before = w

    if runs_rule is not False:
        moved, state = work.formula.update(w, condition(g), _load_slots(work, member, memory), h)
        _store_slots(work, member, memory, state, runs_rule, h)
        w = select(runs_rule, moved, w)

    for stage, controls in work.stages:
        variables = stage.copies[member.index]
        copies = tuple(memory.read(variable) for variable in variables)
        if stage.action == Action.SUM:
            results = _sum(w, copies, controls)
        else:
            w, results = _blend(w, before, copies, controls, member.wide)
            stores = either(stores, controls[2])
        for variable, old, new in zip(variables, copies, results, strict=True):
            if new is not old:
                memory.write(variable, new)

    if stores is False:
        return
    rounded = ops.cast(w, member.dtype)
    if member.master is not None:
        memory.write(member.master, select(stores, w, master))
        rounded = select(stores, rounded, stored)
    elif work.formula.dithers and member.dtype in formats.NARROW and runs_rule is not False:
        noise = formats.noise(h.index, h.t, formats.WEIGHTS_STREAM, memory.positions(w))
        rounded = select(runs_rule, formats.narrowed(w, member.dtype, noise), rounded)
    memory.write(member.variable, rounded)


def _blend(
    w: Tensor, before: Tensor, copies: State, controls: Controls, dtype: str
) -> tuple[Tensor, State]:
    seeds, c, writes_back = controls
    copy, c = select(seeds, before, copies[0]), real(c, dtype)
    if not (is_known(c) and c == 0):
        copy = select(c == 0, copy, select(c == 1, w, copy + c * (w - copy)))
    return select(writes_back, copy, w), (copy,)


def _sum(w: Tensor, copies: State, controls: Controls) -> State:
    (recent, banked, closed), (adds, banks, closes) = copies, controls
    if adds is not False:
        recent = select(adds, recent + w, recent)
    if banks is not False:
        banked, recent = select(banks, banked + recent, banked), select(banks, 0.0, recent)
    if closes is not False:
        closed = select(closes, recent + banked, closed)
        banked, recent = select(closes, 0.0, banked), select(closes, 0.0, recent)
    return tuple(ops.zeros_like(w) if is_known(x) else x for x in (recent, banked, closed))


def _load_slots(work: Pass, member: Member, memory: Memory) -> State:
    stored = iter([memory.read(variable) for variable in member.slots])
    return tuple(
        ops.cast(formats.load_slot(slot.dtype, slot.is_signed, stored), member.wide)
        for slot in work.formula.slots
    )


def _store_slots(
    work: Pass, member: Member, memory: Memory, state: State, runs_rule: Flag, h: Hyper
) -> None:
    values: list[Tensor] = []
    for k, (slot, value) in enumerate(zip(work.formula.slots, state, strict=True)):
        if slot.dtype == "wide":
            values.append(value)
        else:
            noise = formats.moment_noise(h.index, h.t, k, memory.positions(value))
            values += formats.store_slot(slot.dtype, slot.is_signed, value, noise)
    for variable, value in zip(member.slots, values, strict=True):
        kept = value if runs_rule is True else select(runs_rule, value, memory.read(variable))
        memory.write(variable, kept)
