"""Converts a trace's programs to C++ statements."""

from keras_opt._trace.trace import Program


def statements(program: Program) -> list[str]:
    """C++ statements that compute `results` from the inputs in `x`.

    They contain only op names and indices, so no name or constant of a rule reaches the source.
    """
    lines = [
        f"x[{i}] = compute<Op::k{camel_case(op.name)}>("
        + ", ".join(f"x[{operand}]" for operand in operands)
        + ");"
        for i, (op, operands) in enumerate(program.instructions, start=program.input_count)
    ]
    return lines + [f"results[{k}] = x[{i}];" for k, i in enumerate(program.outputs)]


def camel_case(name: str) -> str:
    return name.title().replace("_", "")
