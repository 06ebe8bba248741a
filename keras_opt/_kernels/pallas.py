"""The update pass as two Pallas kernels, one for dense rules and one for row-wise rules.

The kernels have no arithmetic of their own. They load a block, call the keras.ops path's functions
on it, and store what changed. Triton needs power-of-two sizes, so blocks are padded and masked.
"""

import dataclasses
import functools
import math
from collections.abc import Callable, Hashable, Sequence
from typing import TYPE_CHECKING, TypeAlias

from keras_opt._backend import ops, sparse, tensors
from keras_opt._backend.sparse_rows import Rows
from keras_opt._kernels import formats
from keras_opt._kernels.actions import Access, Action, is_busy
from keras_opt._kernels.parameter import Parameter
from keras_opt._kernels.reference import (
    measure,
    row_update,
    scaled_and_clipped,
    stores_weights,
    sums,
    update_dense,
)
from keras_opt._kernels.reference.memory import Memory
from keras_opt._kernels.reference.step_values import StepValues, bias_correction
from keras_opt._kernels.rows import merged
from keras_opt._kernels.scalars import as_tensor, both, dtype_of, either
from keras_opt._kernels.update import Gradient, StepInputs, Update
from keras_opt._trace.row_trace import Phase, RowTrace
from keras_opt._types import Flag, Scalar, Tensor, Variable

if TYPE_CHECKING:
    from keras_opt._backend.jax.pallas import Pallas

Ref: TypeAlias = Tensor  # an array in the device's memory, inside a kernel
_Part: TypeAlias = tuple[Ref, tuple[Tensor, ...], Tensor]  # an array, an index and a mask

_BLOCK = 1024  # elements per block; a multiple of formats.INT8_BLOCK
_WIDEST_ROW = 4096  # a row must fit one program's registers
_MOST_INDICES = 2**31 - 2**23  # indices are int32, and padded ones must not overflow


def beyond_reach(update: Update) -> str | None:
    """The reason why these kernels cannot run `update`, or None if they can."""
    is_row_wise = update.formula.is_row_wise
    for parameter in update.parameters:
        path = parameter.variable.path
        if is_row_wise and parameter.width > _WIDEST_ROW:
            return f"the rows of '{path}' exceed Pallas's limit of {_WIDEST_ROW} values"
        if (parameter.rows if is_row_wise else parameter.size) > _MOST_INDICES:
            return f"'{path}' is too large for Pallas's 32-bit indices"
    return None


@dataclasses.dataclass(frozen=True)
class PallasPasses:
    pallas: "Pallas"

    def prepare(self, updates: Sequence[Update]) -> None:
        """Pallas compiles its kernels along with the step."""

    def measure(
        self, parameters: Sequence[Parameter], gradients: Sequence[Gradient], dtype: str
    ) -> Tensor:
        # No kernel: XLA fuses these sums into one read of each gradient.
        return measure(parameters, [sparse.padded(g) for g in gradients], dtype)

    def sums(self, update: Update, inputs: StepInputs) -> Tensor:
        return sums(update, inputs)  # XLA fuses these too

    def update(self, update: Update, inputs: StepInputs) -> None:
        def operand(x: Scalar) -> Tensor:
            return ops.cast(as_tensor(x, inputs.dtype, inputs.steps), inputs.dtype)

        # Python numbers are passed as tensors too, so that a new value compiles no new kernel.
        scalars = [inputs.rate, *(x for action in inputs.actions for x in action.controls)]
        scalars += inputs.schedules if update.formula.is_row_wise else ()
        factors = ops.reshape(operand(inputs.factors), (-1,))
        # The backward pass must be done with a weight before it is overwritten, or XLA copies it.
        gradients = [g.values if isinstance(g, Rows) else g for g in inputs.gradients]
        steps = self.pallas.after([g for g in gradients if g is not None], inputs.steps)
        shared = [steps, factors, ops.stack([operand(x) for x in scalars])]
        kernel = _RowKernel if update.formula.is_row_wise else _DenseKernel
        for parameter in update.parameters:
            if parameter.size:
                kernel(self.pallas, update, parameter, inputs, shared).run()


@dataclasses.dataclass
class _KernelScalars:
    """A step's scalars for one variable, inside a kernel."""

    h: StepValues
    scale_and_clip: Callable[[Tensor], Tensor]
    actions: list[Action]


_Body: TypeAlias = Callable[[_KernelScalars, Sequence[Ref], Sequence[Ref]], None]


class _Kernel:
    def __init__(
        self,
        pallas: "Pallas",
        update: Update,
        parameter: Parameter,
        inputs: StepInputs,
        shared: list[Tensor],
    ) -> None:
        self.pallas, self.update, self.parameter = pallas, update, parameter
        self.inputs, self.gradient, self.shared = inputs, inputs.gradients[parameter.index], shared
        self.group = update.groups[parameter.group]

    def launch(
        self,
        variant: Hashable,
        blocks: int,
        body: _Body,
        inputs: list[Tensor],
        state: Sequence[tuple[Variable, tuple[int, ...]]],
    ) -> None:
        """`state` pairs each variable with the shape in which the kernel sees it."""
        update, parameter = self.update, self.parameter
        key: tuple[object, ...] = (
            (variant, update.formula, *(wrapper.action for wrapper in update.wrappers)),
            (update.rounds_stochastically, update.masters, update.clip_value, self.group),
            (update.may_shrink, parameter.master is None, parameter.width),
        )
        scalars = [tensors.constant([parameter.index], "int32", self.shared[0]), *self.shared]

        def whole_body(refs: Sequence[Ref], state_refs: Sequence[Ref]) -> None:
            body(self._step(*refs[: len(scalars)]), refs[len(scalars) :], state_refs)

        values = [ops.reshape(tensors.read(variable), shape) for variable, shape in state]
        results = self.pallas.launch(key, blocks, whole_body, [*scalars, *inputs], values)
        for (variable, _), result in zip(state, results, strict=True):
            tensors.write(variable, ops.reshape(result, tuple(variable.shape)))

    def _step(self, index: Ref, steps: Ref, factors: Ref, scalars: Ref) -> _KernelScalars:
        dtype, group, i = self.parameter.wide_dtype, self.group, index[0]
        numbers = (scalars[k] for k in range(scalars.shape[0]))
        t, rate = steps[i], ops.cast(next(numbers), dtype) * group.rate_scale
        correction = functools.partial(bias_correction, t, dtype)
        width = self.parameter.width
        h = StepValues(t, rate, group.decay, dtype, i, width, correction)
        factor = factors[i if factors.shape[0] > 1 else 0]
        actions = [
            wrapper.action.from_controls(next(numbers), next(numbers), next(numbers))
            for wrapper in self.update.wrappers
        ]
        h.schedules = list(numbers)
        return _KernelScalars(
            h, functools.partial(scaled_and_clipped, self.update, factor, dtype), actions
        )


class _DenseKernel(_Kernel):
    def run(self) -> None:
        update, parameter = self.update, self.parameter
        self.has_gradient = self.gradient is not None
        if not (self.has_gradient or update.wrappers or parameter.master is not None):
            return
        slots = parameter.slot_variables if self.has_gradient else ()
        self.variables = [*parameter.weights, *slots, *update.copies_of(parameter)]
        self.blocks = -(-parameter.size // _BLOCK)
        precomputed = self.inputs.precomputed_for(parameter)
        streams = [self.gradient, *precomputed] if self.has_gradient else []
        inputs = [ops.reshape(ops.broadcast_to(x, parameter.shape), (-1,)) for x in streams]
        self.has_numbers = self.has_gradient and self.inputs.precomputed_numbers is not None
        inputs += [self.inputs.precomputed_numbers] if self.has_numbers else []
        state = [(variable, (math.prod(variable.shape),)) for variable in self.variables]
        self.launch("dense", self.blocks, self._body, inputs, state)

    def _body(self, step: _KernelScalars, inputs: Sequence[Ref], state: Sequence[Ref]) -> None:
        update, parameter, has_step = self.update, self.parameter, step.h.t > 0
        stores = stores_weights(parameter, self.has_gradient, has_step, step.actions)
        accesses = {id(weights): Access(True, stores) for weights in parameter.weights}
        accesses |= {id(slot): Access(has_step, has_step) for slot in parameter.slot_variables}
        of_copies = (access for action in step.actions for access in action.accesses)
        accesses.update(zip(map(id, update.copies_of(parameter)), of_copies, strict=True))
        refs = {id(variable): ref for variable, ref in zip(self.variables, state, strict=True)}
        numbers = []
        if self.has_numbers:
            *inputs, rows = inputs
            numbers = [ops.cast(rows[k, step.h.index], step.h.dtype) for k in range(rows.shape[0])]

        def visit(number: Tensor) -> None:
            block = _Block(self.pallas, number, refs, accesses)
            loaded = [block.load(ref, has_step) for ref in inputs]
            g, precomputed = loaded[0] if loaded else None, loaded[1:]
            h = dataclasses.replace(
                step.h, precomputed_numbers=numbers, precomputed_tensors=precomputed
            )
            update_dense(
                update, step.actions, parameter, block, g, step.scale_and_clip, has_step, h
            )
            self.pallas.store(block.stores)

        self.pallas.for_each_block(self.blocks, either(stores, is_busy(step.actions)), visit)


class _Block(Memory):
    """One block of each variable. What a step does not access is masked out."""

    def __init__(
        self, pallas: "Pallas", number: Tensor, refs: dict[int, Ref], accesses: dict[int, Access]
    ) -> None:
        self._pallas, self._number, self._refs, self._accesses = pallas, number, refs, accesses
        self._loaded: dict[int, Tensor] = {}
        self.stores: list[tuple[Ref, tuple[Tensor, ...], Tensor, Tensor]] = []

    def _part(self, ref: Ref, is_used: Flag) -> _Part:
        # An int16 array belongs to an 8-bit slot, and has one top level per INT8_BLOCK values.
        count = _BLOCK // formats.INT8_BLOCK if dtype_of(ref) == "int16" else _BLOCK
        index = self._number * count + tensors.arange(count, self._number)
        return ref, (index,), (index < ref.shape[0]) & is_used

    def load(self, ref: Ref, is_used: Flag) -> Tensor:
        return self._pallas.load(*self._part(ref, is_used))

    def read(self, variable: Variable) -> Tensor:
        key = id(variable)
        if key not in self._loaded:
            self._loaded[key] = self.load(self._refs[key], self._accesses[key].reads)
        return self._loaded[key]

    def write(self, variable: Variable, value: Tensor) -> None:
        key = id(variable)
        self.stores.append((*self._part(self._refs[key], self._accesses[key].writes), value))

    def positions(self, like: Tensor) -> Tensor:
        return self._number * _BLOCK + tensors.arange(_BLOCK, like)


class _RowKernel(_Kernel):
    """Updates a table in tiles of rows, padded to a power-of-two width.

    A tile holds either the rows that the gradient's ids select, or consecutive rows.
    """

    def run(self) -> None:
        parameter, gradient = self.parameter, sparse.padded(self.gradient)
        if gradient is None:
            return
        assert isinstance(self.update.formula, RowTrace)
        self.phases = self.update.formula.phases
        self.columns = 1 << (parameter.width - 1).bit_length()
        self.height = max(_BLOCK // self.columns, 1)
        self._sweep(Phase.BEFORE)
        if not isinstance(gradient, Rows) or gradient.is_aligned:
            values, *marks = gradient.tensors if isinstance(gradient, Rows) else [gradient]
            values = ops.reshape(values, (parameter.rows, parameter.width))
            self._launch("all rows", parameter.rows, self._update_rows, [values, *marks])
        elif count := gradient.ids.shape[0]:
            ids, values, *_ = merged(gradient, parameter)
            self._launch("some rows", count, self._update_rows, [values, ops.cast(ids, "int32")])
        self._sweep(Phase.AFTER)

    def _launch(self, variant: str, rows: int, body: _Body, inputs: list[Tensor]) -> None:
        parameter, self.blocks = self.parameter, -(-rows // self.height)
        shapes = [(parameter.rows, width) for width in row_update.widths(parameter)]
        state = list(zip([parameter.variable, *parameter.slot_variables], shapes, strict=True))
        self.launch(variant, self.blocks, body, inputs, state)

    def _rows_of(self, block: Tensor) -> Tensor:
        return block * self.height + tensors.arange(self.height, block)[:, None]

    def _part(
        self, ref: Ref, rows: Tensor, is_used: Flag, start: int = 0, width: int | None = None
    ) -> _Part:
        columns = tensors.arange(1 if ref.shape[1] == 1 else self.columns, rows)[None, :]
        is_inside = (rows < ref.shape[0]) & (columns < (width or ref.shape[1]))
        return ref, (rows, columns + start), is_inside & is_used

    def _update_rows(
        self, step: _KernelScalars, inputs: Sequence[Ref], state: Sequence[Ref]
    ) -> None:
        row_step = row_update.RowStep(self.update, self.parameter, step.h)

        def visit(block: Tensor) -> None:
            rows = self._rows_of(block)
            raw = self.pallas.load(*self._part(inputs[0], rows, True))
            if len(inputs) == 1:
                is_touched = ops.max(ops.cast(raw != 0, "int32"), axis=1, keepdims=True) > 0
            else:
                is_touched = rows < inputs[1].shape[0]
                ids = self.pallas.load(inputs[1], (rows,), is_touched)
                if dtype_of(ids) == "int32":
                    rows = ids
                else:  # an aligned gradient: `ids` is positive for each touched row
                    is_touched &= ids > 0
            parts = [self._part(ref, rows, is_touched) for ref in state]
            self._change(row_step, Phase.TOUCHED, parts, step.scale_and_clip(raw))

        self.pallas.for_each_block(self.blocks, step.h.t > 0, visit)

    def _sweep(self, phase: Phase) -> None:
        if (program := self.phases[phase]) is None:
            return
        half = self.parameter.width // 2 if program.is_on_halves else 0

        def body(step: _KernelScalars, inputs: Sequence[Ref], state: Sequence[Ref]) -> None:
            row_step = row_update.RowStep(self.update, self.parameter, step.h)

            def visit(block: Tensor) -> None:
                rows = self._rows_of(block)
                first, second = (self._part(state[0], rows, True, x, half) for x in (0, half))
                parts = [second, *(self._part(ref, rows, True) for ref in state[1:])]
                self._change(row_step, phase, parts, self.pallas.load(*first))

            is_due = both(step.h.t > 0, row_step.is_due(phase))
            self.pallas.for_each_block(self.blocks, is_due, visit)

        self._launch(phase.name, self.parameter.rows, body, [])

    def _change(
        self, step: row_update.RowStep, phase: Phase, parts: list[_Part], g: Tensor
    ) -> None:
        rows, columns = parts[0][1]
        old = [self.pallas.load(*part) for part in parts]
        new = step.changed(phase, old, g, lambda: rows * self.parameter.width + columns)
        changes = zip(parts, old, new, strict=True)
        self.pallas.store(
            [(*part, after) for part, before, after in changes if after is not before]
        )
