"""A trace's programs as C++ statements, and as the numbers that the core reads."""

from keras_opt._kernels.trace import Layout, Program


def statements(program: Program) -> list[str]:
    """They go from the inputs in `x` to `results`, and hold no text and no number of a rule."""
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
    """Each instruction is padded to three operands."""
    numbers: list[float] = [program.input_count, len(program.instructions)]
    for op, operands in program.instructions:
        numbers += (int(op), *operands, *operands[:1] * (3 - len(operands)))
    return [*numbers, len(program.outputs), *program.outputs]


def encoded_elements(layout: Layout, program: Program) -> list[float]:
    """The core finds a compiled loop by these."""
    return [*map(float, layout), *encoded(program)]
