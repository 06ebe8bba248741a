"""Encodes formulas as the lists of numbers that custom_ops/core/program.cc decodes."""

from keras_opt._kernels.update import Formula
from keras_opt._trace.row_trace import Kind, RowProgram
from keras_opt._trace.trace import Layout, Program, Trace

_HAS_PROGRAM = -1  # no dense program's encoding starts with this


def encoded(program: Program) -> list[float]:
    """Encodes a program as numbers. Each instruction is padded to three operands."""
    numbers: list[float] = [program.input_count, len(program.instructions)]
    for op, operands in program.instructions:
        numbers += (int(op), *operands, *operands[:1] * (3 - len(operands)))
    return [*numbers, len(program.outputs), *program.outputs]


def encoded_elements(layout: Layout, program: Program) -> list[float]:
    """Encodes an element program. The core uses this as the key of its compiled loop."""
    return [*map(float, layout), *encoded(program)]


def encoded_rows(rows: RowProgram) -> list[float]:
    """Encodes a row program. The core uses this as the key of its compiled loop."""
    return [_HAS_PROGRAM, float(rows.is_on_halves), *encoded(rows.program), *map(int, rows.kinds)]


def encoded_formula(formula: Formula) -> list[float]:
    """Encodes a formula as the first part of a call's program."""
    slots = len(formula.slots), *map(Kind.of, formula.slots)
    constants = len(formula.constants), *formula.constants
    if not isinstance(formula, Trace):
        phases = (x for rows in formula.phases for x in (encoded_rows(rows) if rows else [0]))
        numbers = formula.precomputed_count, *encoded(formula.numbers), len(formula.schedules)
        return [*slots, *constants, *numbers, *phases]
    return [
        *slots,
        *constants,
        len(formula.precomputed_numbers),
        *encoded(formula.numbers),
        *encoded_elements(formula.layout, formula.elements),
    ]
