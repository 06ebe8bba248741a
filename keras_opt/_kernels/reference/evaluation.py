"""Evaluates a trace on keras.ops. A Pallas kernel calls this too, on one block of a variable."""

import math
import operator
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from keras_opt._backend import ops
from keras_opt._kernels.reference.step_values import StepValues
from keras_opt._kernels.scalars import as_tensor, dtype_of, is_known, real, select
from keras_opt._trace.row_trace import ON_COUNTS, RowProgram, RowTrace
from keras_opt._trace.trace import Program, Trace
from keras_opt._trace.values import Op
from keras_opt._types import Scalar, Tensor

_LARGEST_EXPONENT = 709.0  # `exp` of more than about this overflows float64


def evaluate(
    trace: Trace, w: Tensor, g: Tensor, slots: Sequence[Tensor], h: StepValues
) -> list[Tensor]:
    """Returns the new weights followed by the new slots, or for a sum pass the terms to sum."""
    known = [real(h.t, h.dtype), h.rate, h.decay, *trace.constants, *h.precomputed_numbers]
    numbers = _run(trace.numbers, known, h)
    inputs = [w, g, *slots, *h.precomputed_tensors]

    def in_memory_of_its_own(x: Scalar) -> Tensor:
        # Each result needs its own buffer of the variable's shape. On torch, an input that is
        # returned unchanged may be the very variable that is about to be overwritten.
        if is_known(x) or x.shape != w.shape or any(x is each for each in inputs):
            return ops.zeros_like(w) + x
        return x

    return [in_memory_of_its_own(x) for x in _run(trace.elements, [*inputs, *numbers], h)]


def table_numbers(trace: RowTrace, h: StepValues) -> list[Any]:
    """Returns whether each phase is due, followed by the scalars that the row programs read."""
    known = [h.t, h.rate, h.decay, *trace.constants, *[float(h.width)] * trace.widths]
    known += (real(h.schedules[i], h.dtype) for i in trace.schedules)
    return _run(trace.numbers, known, h, has_counts=True)


def evaluate_rows(rows: RowProgram, inputs: Sequence[Scalar], h: StepValues) -> list[Tensor]:
    """Evaluates a row program on a matrix of rows. Pallas's zero padding does not affect sums."""
    return _run(rows.program, inputs, h, has_counts=True)


def _run(
    program: Program, inputs: Sequence[Scalar], h: StepValues, has_counts: bool = False
) -> list[Any]:
    values: list[Any] = list(inputs)
    last_reader = {x: i for i, (_, operands) in enumerate(program.instructions) for x in operands}
    for i, (op, operands) in enumerate(program.instructions):
        arguments = [values[x] for x in operands]
        if op == Op.BIAS_CORRECTION:
            values.append(h.bias_correction(arguments[0]))
        elif op == Op.ROW_SUM:
            values.append(ops.sum(arguments[0], axis=1, keepdims=True))
        else:
            arguments = _in_one_type(op, arguments, h.dtype) if has_counts else arguments
            values.append(compute(op, arguments, h.dtype))
        # Free each value after its last use: in an eager step it can be as large as the variable.
        for x in operands:
            if last_reader[x] == i and x not in program.outputs:
                values[x] = None
    return [values[x] for x in program.outputs]


def _in_one_type(op: Op, operands: list[Scalar], dtype: str) -> list[Scalar]:
    """Casts operands to one dtype: integer if `op` works on counts, and otherwise `dtype`."""
    flag, values = (operands[:1], operands[1:]) if op == Op.WHERE else ([], operands)
    dtypes = {dtype_of(x) for x in values if not is_known(x)}
    if not (integers := dtypes & {"int32", "int64"}):
        return operands
    if op not in ON_COUNTS or dtypes != integers:
        return [*flag, *(real(x, dtype) for x in values)]
    widest = max(integers)
    most = int(np.iinfo(widest).max)
    counts = (max(-most, min(int(x), most)) if is_known(x) else ops.cast(x, widest) for x in values)
    return [*flag, *counts]


def compute(op: Op, operands: Sequence[Any], dtype: str) -> Any:
    """Applies any op but the bias correction. `dtype` is for a `where` of two Python numbers."""
    if op != Op.WHERE:
        return _FUNCTIONS[op](*operands)
    flag, yes, no = operands
    # A condition that was precomputed arrives as 1 or 0, not as a bool.
    return select(flag if is_known(flag) or dtype_of(flag) == "bool" else flag != 0, yes, no, dtype)


# Python floats raise where tensors give inf or NaN. The functions below follow the kernels.


def _divide(a: Scalar, b: Scalar) -> Scalar:
    if is_known(b) and b == 0:
        return a * math.copysign(math.inf, b)
    return a / b


def _sqrt(x: Scalar) -> Scalar:
    if is_known(x):
        return x**0.5 if x >= 0 else math.nan
    return ops.sqrt(x)


def _function(of_numbers: np.ufunc, of_tensors: Callable[..., Tensor]) -> Callable[..., Scalar]:
    def function(*operands: Scalar) -> Scalar:
        if like := [x for x in operands if not is_known(x)]:
            return of_tensors(*(as_tensor(x, dtype_of(like[0]), like[0]) for x in operands))
        with np.errstate(all="ignore"):
            return float(of_numbers(*map(float, operands)))

    return function


def _expm1(x: Scalar) -> Scalar:
    if is_known(x):
        return math.inf if x > _LARGEST_EXPONENT else math.expm1(x)
    return ops.expm1(x)


def _sign(x: Scalar) -> Scalar:
    """The sign, keeping NaN. The framework's function is not used, since torch's maps NaN to 0."""
    return select(x > 0, 1.0, select(x < 0, -1.0, x))


_FUNCTIONS: dict[Op, Callable[..., Scalar]] = {
    Op.ADD: operator.add,
    Op.SUBTRACT: operator.sub,
    Op.MULTIPLY: operator.mul,
    Op.DIVIDE: _divide,
    Op.SQRT: _sqrt,
    Op.ABS: operator.abs,
    Op.SIGN: _sign,
    Op.EXPM1: _expm1,
    Op.MAXIMUM: _function(np.maximum, ops.maximum),
    Op.MINIMUM: _function(np.minimum, ops.minimum),
    Op.LESS: operator.lt,
    Op.LESS_EQUAL: operator.le,
    Op.EQUAL: operator.eq,
    Op.EXP: _function(np.exp, ops.exp),
    Op.LOG: _function(np.log, ops.log),
    Op.POWER: _function(np.power, operator.pow),
    Op.MODULO: _function(np.mod, operator.mod),
}
