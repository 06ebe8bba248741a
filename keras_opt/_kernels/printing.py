"""Converts a trace's programs to C++ statements, and to the numeric encoding for the core."""

from keras_opt._kernels.trace import Layout, Program


def statements(program: Program) -> list[str]:
    """C++ statements that compute `results` from the inputs in `x`.

    They contain only op names and indices, so no name or constant of a rule reaches the source.
    """
    lines = [
        f"x[{place}] = compute<Op::k{camel_case(op.name)}>("
        + ", ".join(f"x[{operand}]" for operand in operands)
        + ");"
        for place, (op, operands) in enumerate(program.instructions, start=program.input_count)
    ]
    return lines + [f"results[{k}] = x[{place}];" for k, place in enumerate(program.outputs)]


def camel_case(name: str) -> str:
    return name.title().replace("_", "")


def encoded(program: Program) -> list[float]:
    """Encodes a program as numbers. Each instruction is padded to three operands."""
    numbers: list[float] = [program.input_count, len(program.instructions)]
    for op, operands in program.instructions:
        numbers += (int(op), *operands, *operands[:1] * (3 - len(operands)))
    return [*numbers, len(program.outputs), *program.outputs]


def encoded_elements(layout: Layout, program: Program) -> list[float]:
    """Encodes an element program. The core uses this as the key of its compiled loop."""
    return [*map(float, layout), *encoded(program)]
