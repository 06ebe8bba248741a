"""The update pass as two Pallas kernels, for dense variables and for rows.

They hold no arithmetic. They load a block, trace the reference path's own functions on it, and
store what changed. Triton wants sizes that are powers of two, so blocks are padded and masked.
"""

import dataclasses
import functools
import math
from collections.abc import Callable, Hashable, Sequence
from typing import Any

from keras_opt._backend import ops, tensors
from keras_opt._backend.common import Rows
from keras_opt._core import formats, reference_rows
from keras_opt._core.gradients import merged
from keras_opt._core.memory import Memory
from keras_opt._core.passes import (
    KEEP,
    Action,
    Controls,
    Formula,
    Hyper,
    Member,
    Pass,
    State,
    Sweep,
    bias_correction,
)
from keras_opt._core.reference import conditioned, measure, update_dense
from keras_opt._core.scalars import Flag, both, dtype_of, either, is_known
from keras_opt._keras import Tensor, Variable

Ref = Any

_BLOCK = 1024  # values; a multiple of formats.INT8_BLOCK
_WIDEST_ROW = 4096  # a row must fit one program's registers
_MOST_INDICES = 2**31 - 2**23  # they are int32, and padding must not wrap around


def beyond_reach(formula: Formula, members: Sequence[Member]) -> str | None:
    """Why these kernels cannot update `members`, if they cannot."""
    for member in members:
        if formula.is_row_wise and member.width > _WIDEST_ROW:
            return f"Pallas takes rows of up to {_WIDEST_ROW} values, not '{member.variable.path}'"
        if member.rows * (1 if formula.is_row_wise else member.width) > _MOST_INDICES:
            return f"'{member.variable.path}' is too large for Pallas's 32-bit indices"
    return None


class Path:
    def __init__(self, pallas: Any) -> None:
        self._pallas = pallas

    def measure(self, members: Sequence[Member], gradients: Sequence[Any], dtype: str) -> Tensor:
        # No kernel: XLA fuses these sums into one read of each gradient.
        return measure(members, [self._pallas.padded(g) for g in gradients], dtype)

    def update(self, work: Pass) -> None:
        scalars = [work.rate, *(c for _, controls in work.stages for c in controls)]
        factors = ops.reshape(_as_tensor(work, work.factors), (-1,))
        # Operands even where they are known, so that no step compiles a kernel of its own.
        shared = [work.turns, factors, ops.stack([_as_tensor(work, x) for x in scalars])]
        for member in work.members:
            if member.rows * member.width:
                kernel = _RowKernel if work.formula.is_row_wise else _DenseKernel
                kernel(self._pallas, work, member, shared).run()


def _as_tensor(work: Pass, x: Any) -> Tensor:
    return tensors.constant(x, work.dtype, work.turns) if is_known(x) else ops.cast(x, work.dtype)


@dataclasses.dataclass
class _Step:
    """A pass's scalars for one variable, inside a kernel."""

    h: Hyper
    condition: Callable[[Tensor], Tensor]
    controls: list[Controls]


class _Kernel:
    def __init__(self, pallas: Any, work: Pass, member: Member, shared: list[Tensor]) -> None:
        self.pallas, self.work, self.member, self.shared = pallas, work, member, shared
        self.formula, self.gradient = work.formula, work.gradients[member.index]

    def launch(
        self,
        variant: Hashable,
        blocks: int,
        body: Callable[[_Step, Sequence[Ref], Sequence[Ref]], None],
        inputs: list[Tensor],
        state: Sequence[tuple[Variable, tuple[int, ...]]],
    ) -> None:
        """`state` pairs each variable with the shape in which the kernel sees it."""
        work, formula, member = self.work, self.formula, self.member
        key = (
            (variant, formula.kernel, tuple(formula.arguments), tuple(formula.slots)),
            (formula.dithers, work.masters, work.clip_value, work.settings[member.setting]),
            (member.master is None, member.width, *(stage.action for stage, _ in work.stages)),
        )
        scalars = [tensors.constant([member.index], "int32", work.turns), *self.shared]

        def whole_body(refs: Sequence[Ref], state_refs: Sequence[Ref]) -> None:
            body(self._step(*refs[: len(scalars)]), refs[len(scalars) :], state_refs)

        values = [ops.reshape(tensors.read(variable), shape) for variable, shape in state]
        results = self.pallas.launch(key, blocks, whole_body, [*scalars, *inputs], values)
        for (variable, _), result in zip(state, results, strict=True):
            tensors.write(variable, ops.reshape(result, tuple(variable.shape)))

    def _step(self, index: Ref, turns: Ref, factors: Ref, numbers: Ref) -> _Step:
        work, wide, setting = self.work, self.member.wide, self.work.settings[self.member.setting]
        i = index[0]
        t, rate = turns[i], ops.cast(numbers[0], wide) * setting.rate_scale
        correction = functools.partial(bias_correction, t, wide)
        h = Hyper(t, rate, setting.decay, setting.is_split, wide, i, self.member.width, correction)
        factor = factors[i if factors.shape[0] > 1 else 0]
        controls = []
        for k, (stage, _) in enumerate(work.stages):
            first, second, third = (numbers[1 + 3 * k + j] for j in range(3))
            second = second if stage.action == Action.BLEND else second != 0
            controls.append((first != 0, second, third != 0))
        return _Step(h, functools.partial(conditioned, work, factor, wide), controls)


class _DenseKernel(_Kernel):
    def run(self) -> None:
        work, member = self.work, self.member
        has_gradient = self.gradient is not None
        if not (has_gradient or work.stages or self._aligns_master()):
            return
        self.variables = [
            *member.weights,
            *(member.slots if has_gradient else ()),
            *work.copies_of(member),
        ]
        self.size = member.rows * member.width
        self.blocks = -(-self.size // _BLOCK)
        inputs = [ops.reshape(self.gradient, (-1,))] if has_gradient else []
        state = [(variable, (math.prod(variable.shape),)) for variable in self.variables]
        self.launch("dense", self.blocks, self._body, inputs, state)

    def _aligns_master(self) -> bool:
        return self.formula is KEEP and self.member.master is not None

    def _body(self, step: _Step, inputs: Sequence[Ref], state: Sequence[Ref]) -> None:
        stages = zip((stage for stage, _ in self.work.stages), step.controls, strict=True)
        work, has_turn = dataclasses.replace(self.work, stages=list(stages)), step.h.t > 0
        is_active, uses = self._uses(work, has_turn)
        refs = {id(variable): ref for variable, ref in zip(self.variables, state, strict=True)}

        def visit(number: Tensor) -> None:
            block = _Block(self.pallas, number, refs, uses)
            g = block.load(inputs[0], has_turn) if inputs else None
            update_dense(work, self.member, block, g, step.condition, has_turn, step.h)
            self.pallas.store(block.stores)

        self.pallas.for_each_block(self.blocks, is_active, visit)

    def _uses(self, work: Pass, has_turn: Flag) -> tuple[Flag, dict[int, tuple[Flag, Flag]]]:
        """Whether this step does anything; and by id, whether it reads and writes a variable."""
        member = self.member
        uses = {id(slot): (has_turn, has_turn) for slot in member.slots}
        is_active = moves = both(self.gradient is not None or self._aligns_master(), has_turn)
        for stage, controls in work.stages:
            if stage.action == Action.BLEND:
                seeds, c, writes_back = controls
                flags = [((c != 0) | writes_back, seeds | (c != 0))]
                moves, is_busy = either(moves, writes_back), seeds | flags[0][0]
            else:
                adds, banks, closes = controls
                is_busy = adds | banks | closes
                flags = [(is_busy, is_busy), (banks | closes, banks | closes), (False, closes)]
            uses.update(zip(map(id, stage.copies[member.index]), flags, strict=True))
            is_active = either(is_active, is_busy)
        uses.update((id(variable), (True, moves)) for variable in member.weights)
        return is_active, uses


class _Block(Memory):
    def __init__(
        self, pallas: Any, number: Tensor, refs: dict[int, Ref], uses: dict[int, tuple[Flag, Flag]]
    ) -> None:
        self._pallas, self._number, self._refs, self._uses = pallas, number, refs, uses
        self._loaded: dict[int, Tensor] = {}
        self.stores: list[tuple[Ref, tuple[Tensor], Tensor, Tensor]] = []

    def _part(self, ref: Ref, is_used: Flag) -> tuple[Ref, tuple[Tensor], Tensor]:
        # int16 holds the top levels of 8-bit moments, one for each of their own blocks.
        count = _BLOCK // formats.INT8_BLOCK if dtype_of(ref) == "int16" else _BLOCK
        index = self._number * count + tensors.arange(count, self._number)
        return ref, (index,), (index < ref.shape[0]) & is_used

    def load(self, ref: Ref, is_used: Flag) -> Tensor:
        return self._pallas.load(*self._part(ref, is_used))

    def read(self, variable: Variable) -> Tensor:
        key = id(variable)
        if key not in self._loaded:
            self._loaded[key] = self.load(self._refs[key], self._uses[key][0])
        return self._loaded[key]

    def write(self, variable: Variable, value: Tensor) -> None:
        key = id(variable)
        self.stores.append((*self._part(self._refs[key], self._uses[key][1]), value))

    def positions(self, like: Tensor) -> Tensor:
        return self._number * _BLOCK + tensors.arange(_BLOCK, like)


class _RowKernel(_Kernel):
    """A tile is some rows, padded in width. It holds the rows named by ids, or consecutive ones."""

    def run(self) -> None:
        member, gradient = self.member, self.pallas.padded(self.gradient)
        if gradient is None:
            return
        self.columns = 1 << (member.width - 1).bit_length()
        self.height = max(_BLOCK // self.columns, 1)
        self._sweep("before", self.formula.before)
        if not isinstance(gradient, Rows):
            values = ops.reshape(gradient, (member.rows, member.width))
            self._launch("all rows", member.rows, self._update, [values])
        elif count := gradient.ids.shape[0]:
            ids, values, *_ = merged(gradient, member)
            self._launch("some rows", count, self._update, [values, ops.cast(ids, "int32")])
        self._sweep("after", self.formula.after)

    def _launch(self, variant: str, rows: int, body: Any, inputs: list[Tensor]) -> None:
        member, self.blocks = self.member, -(-rows // self.height)
        shapes = [(member.rows, width) for width in reference_rows.widths(self.formula, member)]
        state = list(zip([member.variable, *member.slots], shapes, strict=True))
        self.launch(variant, self.blocks, body, inputs, state)

    def _rows_of(self, block: Tensor) -> Tensor:
        return block * self.height + tensors.arange(self.height, block)[:, None]

    def _part(
        self, ref: Ref, rows: Tensor, is_used: Flag, start: int = 0, width: int | None = None
    ) -> tuple[Ref, tuple[Tensor, Tensor], Tensor]:
        columns = tensors.arange(1 if ref.shape[1] == 1 else self.columns, rows)[None, :]
        is_inside = (rows < ref.shape[0]) & (columns < (width or ref.shape[1]))
        return ref, (rows, columns + start), is_inside & is_used

    def _update(self, step: _Step, inputs: Sequence[Ref], state: Sequence[Ref]) -> None:
        def visit(block: Tensor) -> None:
            rows = self._rows_of(block)
            raw = self.pallas.load(*self._part(inputs[0], rows, True))
            if len(inputs) == 1:
                is_touched = ops.max(ops.cast(raw != 0, "int32"), axis=1, keepdims=True) > 0
            else:
                is_touched = rows < inputs[1].shape[0]
                rows = self.pallas.load(inputs[1], (rows,), is_touched)
            g = step.condition(raw)
            parts = [self._part(ref, rows, is_touched) for ref in state]
            self._change(
                parts,
                formats.WEIGHTS_STREAM,
                step,
                lambda w, s: self.formula.update(w, g, s, step.h),
            )

        self.pallas.for_each_block(self.blocks, step.h.t > 0, visit)

    def _sweep(self, variant: str, sweep: Sweep | None) -> None:
        if sweep is None or (
            sweep.is_on_halves and not self.work.settings[self.member.setting].is_split
        ):
            return

        def body(step: _Step, inputs: Sequence[Ref], state: Sequence[Ref]) -> None:
            def change(w: Tensor, rest: State) -> tuple[Tensor, State]:
                if not sweep.is_on_halves:
                    return sweep.apply(w, rest, step.h)
                return sweep.apply(w, (ops.cast(rest[0], self.member.wide),), step.h)[0], rest

            def visit(block: Tensor) -> None:
                rows, half = self._rows_of(block), self.member.width // 2
                if sweep.is_on_halves:
                    parts = [self._part(state[0], rows, True, start, half) for start in (half, 0)]
                else:
                    parts = [self._part(ref, rows, True) for ref in state]
                self._change(parts, formats.SWEEP_STREAM, step, change)

            self.pallas.for_each_block(self.blocks, both(step.h.t > 0, sweep.is_due(step.h)), visit)

        self._launch(variant, self.member.rows, body, [])

    def _change(
        self, parts: list[Any], stream: int, step: _Step, change: reference_rows.Change
    ) -> None:
        member, (rows, columns) = self.member, parts[0][1]
        old = [self.pallas.load(*part) for part in parts]
        new = reference_rows.changed(
            self.formula, member, step.h, old, lambda: rows * member.width + columns, stream, change
        )
        changes = zip(parts, old, new, strict=True)
        self.pallas.store(
            [(*part, after) for part, before, after in changes if after is not before]
        )
