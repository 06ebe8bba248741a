"""Converts a row program to C++ statements on a `Row`.

custom_ops/core/cpu_row.h implements `Row` for a CPU core, and rows.cuh and held_rows.cuh in
custom_ops/cuda for a GPU.
"""

from collections.abc import Iterable, Sequence

from keras_opt._kernels.native.printing import camel_case
from keras_opt._trace.row_trace import Kind, RowProgram
from keras_opt._trace.trace import Instruction
from keras_opt._trace.values import Op

_FIRST_SLOT = 2
_TYPES = {Kind.TABLE_NUMBER: "double", Kind.ROW_COUNT: "int64_t"}  # the others are `T`


def row_statements(rows: RowProgram) -> list[str]:
    """The C++ statements that update one row.

    A condition that holds for a whole row is assumed to be rare. Rows for which all such conditions
    are false get a separate loop without those `where`s.
    """
    program, kinds = rows.program, rows.kinds
    choices = {
        value: operands
        for value, (op, operands) in enumerate(program.instructions, start=program.input_count)
        if op == Op.WHERE and kinds[value] == Kind.ELEMENTS != kinds[operands[0]]
    }
    flags = sorted({flag for flag, _, _ in choices.values()})
    changes = [(old, new) for old, new in _changes(rows) if kinds[old] != Kind.ELEMENTS]
    known = _needed(rows, [*flags, *(new for _, new in changes)])
    lines = _row_values(rows, known)
    if flags:
        usual = _replaced(rows, {value: no for value, (_, _, no) in choices.items()})
        lines.append(f"if ({' || '.join(f'x{flag} != 0' for flag in flags)}) {{")
        lines += [*_loop(rows, known), "} else {", *_loop(usual, known), "}"]
    else:
        lines += _loop(rows, known)
    for old, new in changes:
        k = old - _FIRST_SLOT
        is_clock = kinds[old] == Kind.ROW_COUNT
        lines.append(f"row.{'set_clock' if is_clock else 'set_number'}({k}, x{new});")
    return lines


def _changes(rows: RowProgram) -> list[tuple[int, int]]:
    """The inputs to overwrite, each with its new value."""
    outputs = rows.program.outputs
    stored = (0, *range(_FIRST_SLOT, len(outputs) + 1))
    return [(old, new) for old, new in zip(stored, outputs, strict=True) if old != new]


def _replaced(rows: RowProgram, replacements: dict[int, int]) -> RowProgram:
    def final(value: int) -> int:
        return final(replacements[value]) if value in replacements else value

    program = rows.program
    instructions = tuple(Instruction(op, tuple(map(final, x))) for op, x in program.instructions)
    outputs = tuple(map(final, program.outputs))
    return rows._replace(program=program._replace(instructions=instructions, outputs=outputs))


def _needed(rows: RowProgram, values: Iterable[int], only_elements: bool = False) -> list[int]:
    program, found = rows.program, set(values)
    for value in reversed(range(len(rows.kinds))):
        if only_elements and rows.kinds[value] != Kind.ELEMENTS:
            found.discard(value)
        elif value in found and value >= program.input_count:
            found.update(program.instructions[value - program.input_count].operands)
    return sorted(found)


def _row_values(rows: RowProgram, values: Iterable[int]) -> list[str]:
    return [_definition(rows, x) for x in values if rows.kinds[x] != Kind.ELEMENTS]


def _elements(rows: RowProgram, values: Iterable[int]) -> list[str]:
    return [_definition(rows, x) for x in _needed(rows, values, only_elements=True)]


def _loop(rows: RowProgram, known: Sequence[int]) -> list[str]:
    changes = [(old, new) for old, new in _changes(rows) if rows.kinds[old] == Kind.ELEMENTS]
    results = [new for _, new in changes]
    lines = _row_values(rows, (x for x in _needed(rows, results) if x not in known))
    stores = [f"{_input(rows, old)} = x{new};" for old, new in changes]
    loop = ["row.each([&](int64_t j) {", *_elements(rows, results), *stores, "});"]
    return [*lines, *loop] if changes else []


def _definition(rows: RowProgram, value: int) -> str:
    program, dtype = rows.program, _TYPES.get(rows.kinds[value], "T")
    if value < program.input_count:
        return f"const {dtype} x{value} = {_input(rows, value)};"
    op, operands = program.instructions[value - program.input_count]
    if op == Op.ROW_SUM:
        term = " ".join([*_elements(rows, operands), f"return x{operands[0]};"])
        return f"const T x{value} = row.sum([&](int64_t j) {{ {term} }});"
    is_count = rows.kinds[value] == Kind.ROW_COUNT
    arguments = ", ".join(
        f"to_count(x{x})" if is_count and rows.kinds[x] != Kind.ROW_COUNT else f"x{x}"
        for x in operands
    )
    return f"const {dtype} x{value} = compute<Op::k{camel_case(op.name)}, {dtype}>({arguments});"


def _input(rows: RowProgram, value: int) -> str:
    k, slot_count = value - _FIRST_SLOT, len(rows.program.outputs) - 1
    if k < 0:
        return ("row.w[j]", "row.g[j]")[value]
    return {
        Kind.ELEMENTS: f"row.elements({k})[j]",
        Kind.ROW_NUMBER: f"row.number({k})",
        Kind.ROW_COUNT: f"row.clock({k})",
        Kind.TABLE_NUMBER: f"numbers[{k - slot_count}]",
    }[rows.kinds[value]]
