"""Runs the passes on the C++ core.

Each call is encoded as a list of numbers, its *program*, which custom_ops/core/program.h decodes.
"""

import dataclasses
import enum
import functools
import math
import operator
import sys
from collections.abc import Mapping, Sequence
from typing import NamedTuple

import numpy as np

from keras_opt._backend import native, ops, sparse, tensors
from keras_opt._backend.sparse_rows import Rows
from keras_opt._kernels.native import cuda, loops
from keras_opt._kernels.native.encoding import encoded_formula
from keras_opt._kernels.parameter import Parameter
from keras_opt._kernels.scalars import as_tensor, dtype_of, real, select
from keras_opt._kernels.update import (
    NO_RULE,
    Gradient,
    NativeCall,
    StepInputs,
    Update,
    tabulated_size,
)
from keras_opt._trace.trace import Trace
from keras_opt._types import Tensor

_PROGRAM_IS_LAST_INPUT = [-1.0]
_SUMS, _TABLE = -2.0, -3.0
_FEWEST_VALUES = 2**16  # for a call of their own
_MORE_ON_CUDA = 5  # a CUDA call takes this many times more variables, to save launches


class _GradientForm(enum.IntEnum):
    NONE = 0
    DENSE = 1
    ROWS = 2
    MARKED_ROWS = 3
    POOLED_ROWS = 4
    SCALED_ROWS = 5


class _Precomputed(NamedTuple):
    """A tensor for the core's `Given`, which can broadcast along one run of adjacent axes."""

    values: Tensor
    repeats: int = 1
    inner: int = 1

    @classmethod
    def of(cls, values: Tensor, shape: tuple[int, ...]) -> "_Precomputed":
        own = (1,) * (len(shape) - len(values.shape)) + tuple(values.shape)
        axes = [i for i, length in enumerate(shape) if own[i] != length]
        if not axes:
            return cls(values)
        if math.prod(own[axes[0] : axes[-1]]) != 1 or 0 in shape:
            return cls(ops.broadcast_to(values, shape))
        return cls(values, math.prod(shape[i] for i in axes), math.prod(shape[axes[-1] + 1 :]))


@dataclasses.dataclass(frozen=True)
class NativePasses:
    on_cuda: bool = False
    # JAX and TensorFlow compile each distinct eager call and never free the code. With this flag,
    # calls keep the same signature when gradients are missing or the rule's arguments change.
    makes_calls_alike: bool = False

    def prepare(self, updates: Sequence[Update]) -> None:
        self.load_code(updates)
        # Encode the calls once: with many small variables, encoding would dominate an eager step.
        for update in updates:
            update.native_calls = self._calls(update, None, {}, has_offsets=False)

    def load_code(self, updates: Sequence[Update]) -> None:
        if self.on_cuda:
            cuda.load(cuda.needed_by(updates))
        else:
            loops.load(loops.needed_by(updates))

    def measure(
        self, parameters: Sequence[Parameter], gradients: Sequence[Gradient], dtype: str
    ) -> Tensor:
        first = next(gradient for gradient in gradients if gradient is not None)
        if not self._is_kept(first.values if isinstance(first, Rows) else first):
            return self._measure(parameters, gradients, dtype)
        has_gradient = [gradient is not None for gradient in gradients]
        # A table is too large to use as a dummy gradient.
        if all(has_gradient) or Rows in map(type, gradients):
            return self._measure(parameters, [sparse.padded(g) for g in gradients], dtype)
        squares = self._measure(parameters, _filled(parameters, gradients), dtype)
        return select(tensors.constant(has_gradient, "bool", squares), squares, 0.0)

    def _is_kept(self, operand: Tensor) -> bool:
        """Whether this is an eager call whose compiled code the framework will keep."""
        return self.makes_calls_alike and not tensors.is_traced(operand)

    def _measure(
        self, parameters: Sequence[Parameter], gradients: Sequence[Gradient], dtype: str
    ) -> Tensor:
        program: list[float] = []
        for parameter, gradient in zip(parameters, gradients, strict=True):
            if gradient is not None:
                program += (parameter.index, int(_form_of(gradient)), parameter.rows)
        inputs = _tensors_of(gradients)
        return native.measure(program, inputs, len(parameters), dtype, parameters[0].variable)

    def sums(self, update: Update, inputs: StepInputs) -> Tensor:
        assert isinstance(update.formula, Trace)
        rows, count = len(update.formula.elements.outputs), len(inputs.gradients)
        results = []
        for call, operands in self._with_operands(update, inputs):
            program, operands = self._sent([_SUMS, len(call.state), *call.program], operands)
            operands = [*map(tensors.read, call.state), *operands]
            # The bindings' `measure` returns two rows, so ask for half of the values in each.
            half = -(-rows // 2) * count
            results.append(native.measure(program, operands, half, inputs.dtype, call.state[0]))
        return ops.reshape(functools.reduce(operator.add, results), (-1, count))[:rows]

    def tabulate(self, update: Update, inputs: StepInputs, matrix: tuple[int, ...]) -> Tensor:
        sizes, results = {p.index: tabulated_size(p, matrix) for p in update.parameters}, []
        for call, operands in self._with_operands(update, inputs):
            head = [_TABLE, *map(float, matrix or (0, 0)), len(call.state)]
            program, operands = self._sent([*head, *call.program], operands)
            operands = [*map(tensors.read, call.state), *operands]
            size = sum(sizes[i] for i in call.gradient_indices)
            halves = native.measure(program, operands, -(-size // 2), inputs.dtype, call.state[0])
            results.append(ops.reshape(halves, (-1,))[: size if size % 2 else None])
        return ops.concatenate(results) if len(results) > 1 else results[0]

    def update(self, update: Update, inputs: StepInputs) -> None:
        for call, operands in self._with_operands(update, inputs):
            program, operands = self._sent(call.program, operands)
            native.update(call.kernel, program, call.state, operands)

    def _sent(self, program: list[float], inputs: list[Tensor]) -> tuple[list[float], list[Tensor]]:
        if self.on_cuda or not self._is_kept(inputs[0]):
            return program, inputs
        as_input = tensors.as_tensor(np.array(program, "float64").view("int32"))
        return _PROGRAM_IS_LAST_INPUT, [*inputs, as_input]

    def _with_operands(
        self, update: Update, inputs: StepInputs
    ) -> list[tuple[NativeCall, list[Tensor]]]:
        scalars = [inputs.rate, inputs.factors]
        scalars += (
            x for x in (inputs.offsets, _precomputed_numbers(update, inputs)) if x is not None
        )
        scalars += (control for action in inputs.actions for control in action.controls)
        shared = [inputs.steps, *(as_tensor(x, inputs.dtype, inputs.steps) for x in scalars)]
        gradients, all_dense, is_kept = inputs.gradients, inputs.all_dense, self._is_kept(shared[0])
        precomputed = {}
        if inputs.precomputed_tensors:
            for p in update.parameters:
                values = inputs.precomputed_for(p)
                precomputed[p.index] = [_Precomputed.of(x, p.shape) for x in values]
        if is_kept and update.formula.is_row_wise:
            gradients = list(gradients)
            for i in update.indices:
                gradients[i] = sparse.padded(gradients[i])
        elif is_kept and not all_dense and update.formula is not NO_RULE and not precomputed:
            gradients, all_dense = _filled(update.parameters, gradients), True
        if self.on_cuda:
            cuda.load_for_other_types(update, gradients)
        calls = []
        has_offsets = inputs.offsets is not None
        usual = update.native_calls if all_dense and not (precomputed or has_offsets) else None
        if not (usual or precomputed or has_offsets or tensors.is_compiling()):
            forms = [_form_of(gradients[i]) for i in update.indices]
            if update.last_calls[0] != forms:
                update.last_calls = forms, self._calls(update, gradients, {}, has_offsets=False)
            usual = update.last_calls[1]
        for call in usual or self._calls(update, gradients, precomputed, has_offsets):
            own = [gradients[i] for i in call.gradient_indices]
            if precomputed:
                pairs = zip(own, call.gradient_indices, strict=True)
                own = [x for g, i in pairs for x in (g, *(each.values for each in precomputed[i]))]
            calls.append((call, [*shared, *(own if all_dense else _tensors_of(own))]))
        return calls

    def _calls(
        self,
        update: Update,
        gradients: Sequence[Gradient] | None,
        precomputed: Mapping[int, Sequence[_Precomputed]],
        has_offsets: bool,
    ) -> list[NativeCall]:
        """Encodes the update as native calls. If `gradients` is None, all are taken as dense."""
        formula = update.formula
        if not formula.encoded:
            formula.encoded.extend(map(float, encoded_formula(formula)))
        kernel = "rows" if formula.is_row_wise else "trace"
        shared = [update.clip_value or math.inf, int(update.masters)]
        shared += (float(update.rounds_stochastically), float(has_offsets))
        shared += (len(update.wrappers), *(wrapper.action.NUMBER for wrapper in update.wrappers))
        groups = {group: k for k, group in enumerate({p.group for p in update.parameters})}
        shared += (len(groups), *(x for group in groups for x in update.groups[group]))

        calls: list[NativeCall] = []
        for some in self._cut(update):
            program, state, indices = list(shared), [], []
            for parameter in some:
                i = parameter.index
                form = _GradientForm.DENSE if gradients is None else _form_of(gradients[i])
                program += (i, groups[parameter.group], int(form))
                program += (
                    x for each in precomputed.get(i, ()) for x in (each.repeats, each.inner)
                )
                state += update.state_of(parameter)
                indices.append(i)
            calls.append(
                NativeCall(kernel, [*formula.encoded, *map(float, program)], state, indices)
            )
        return calls

    def _cut(self, update: Update) -> list[list[Parameter]]:
        most = (native.VARIABLES_PER_CALL or sys.maxsize) * (_MORE_ON_CUDA if self.on_cuda else 1)
        is_freeing = isinstance(update.formula, Trace) and not update.formula.is_sum
        is_freeing &= not update.may_shrink  # a norm has needed all gradients at once
        parts = _as_gradients_come(update.parameters) if is_freeing else [update.parameters]
        return [[*part[i : i + most]] for part in parts for i in range(0, len(part), most)]


def _as_gradients_come(parameters: Sequence[Parameter]) -> list[Sequence[Parameter]]:
    """Cuts an update into calls, after each of which a compiler can free some gradients.

    A call ends with a small variable of the layer before, if one comes soon. Its gradient shows
    that the backward pass is done with the call's weights, which XLA would otherwise copy.
    """
    total = sum(parameter.size for parameter in parameters)
    if (enough := max(total / native.CALLS_PER_UPDATE, _FEWEST_VALUES)) >= total:
        return [parameters]
    parts: list[list[Parameter]] = [[]]
    size = 0
    for parameter in reversed(parameters):
        parts[-1].append(parameter)
        size += parameter.size
        if size >= (enough if 64 * parameter.size < enough else 3 * enough):
            parts.append([])
            size = 0
    return [*parts]


def _precomputed_numbers(update: Update, inputs: StepInputs) -> Tensor | None:
    if isinstance(update.formula, Trace) or not update.formula.schedules:
        return inputs.precomputed_numbers
    values = (real(inputs.schedules[i], inputs.dtype) for i in update.formula.schedules)
    return ops.stack([as_tensor(value, inputs.dtype, inputs.steps) for value in values])


def _filled(parameters: Sequence[Parameter], gradients: Sequence[Gradient]) -> list[Gradient]:
    """Replaces each missing gradient with the weights, as a dummy that is never applied."""
    filled = list(gradients)
    # Dtypes are part of a call's signature, so a dummy takes the dtype of the real gradients.
    pairs = ((parameter.dtype, filled[parameter.index]) for parameter in parameters)
    dtypes = {dtype: dtype_of(g) for dtype, g in pairs if not (g is None or isinstance(g, Rows))}
    for parameter in parameters:
        if filled[parameter.index] is None:
            weights, dtype = tensors.read(parameter.variable), dtypes.get(parameter.dtype)
            is_alike = dtype in (None, parameter.dtype)
            filled[parameter.index] = weights if is_alike else ops.cast(weights, dtype)
    return filled


def _form_of(gradient: Gradient) -> _GradientForm:
    if gradient is None:
        return _GradientForm.NONE
    if not isinstance(gradient, Rows):
        return _GradientForm.DENSE
    if gradient.sources is None:
        return _GradientForm.MARKED_ROWS if gradient.is_aligned else _GradientForm.ROWS
    return _GradientForm.POOLED_ROWS if gradient.scales is None else _GradientForm.SCALED_ROWS


def _tensors_of(gradients: Sequence[Gradient]) -> list[Tensor]:
    found: list[Tensor] = []
    for gradient in gradients:
        if gradient is not None:
            found += gradient.tensors if isinstance(gradient, Rows) else (gradient,)
    return found
