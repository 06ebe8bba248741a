"""Generates the CUDA source of a formula for given storage formats.

Only the arithmetic and the formats are generated. The loops around them are in custom_ops/cuda.
"""

from typing import NamedTuple

from keras_opt._kernels.native.encoding import encoded, encoded_elements, encoded_rows
from keras_opt._kernels.native.printing import camel_case, statements
from keras_opt._kernels.native.row_printing import row_statements
from keras_opt._kernels.parameter import Parameter
from keras_opt._kernels.update import Formula
from keras_opt._trace.row_trace import Kind, Phase, RowTrace
from keras_opt._trace.trace import Program, Trace

# The core's `DType`.
_DTYPES = {"int8": 2, "float16": 6, "bfloat16": 7, "float32": 8, "float64": 9}


class Formats(NamedTuple):
    """How a variable, its gradient and its dense slots are stored."""

    weights: str
    gradient: str
    has_master: bool = False
    slots: tuple[str, ...] = ()

    @classmethod
    def of(cls, parameter: Parameter, gradient: str | None = None) -> "Formats":
        slots = tuple(slot.values.dtype for slot in parameter.slots)
        return cls(
            parameter.dtype, gradient or parameter.dtype, parameter.master is not None, slots
        )


class Module(NamedTuple):
    """Kernels that are compiled together."""

    source: str
    kernels: tuple[str, ...]
    # The core looks the kernels up by these two fields, which form its `Variant`.
    rule: str = ""
    numbers: tuple[float, ...] = ()

    @property
    def kind(self) -> str:
        return self.rule or "common"


COMMON = Module(
    '#include "common.cuh"\n',
    (
        *("ko_unpack", "ko_sum_squares", "ko_add_parts", "ko_add_sums", "ko_write_entries"),
        *("ko_count_digits", "ko_sum_counts", "ko_move_entries", "ko_sum_groups"),
        *("ko_sum_lengths", "ko_find_bags", "ko_pool_bags", "ko_report_problem", "ko_tally"),
    ),
)

_SOURCE = """\
#include "{header}"

namespace ko::cuda {{

struct Formula {{
  static constexpr DType kWeights = DType::k{weights}, kGradient = DType::k{gradient};
  using T = Format<kWeights>::Wide;
{members}
}};

{kernels}

}}  // namespace ko::cuda
"""

_PROGRAM = """
  struct {name} {{
    static constexpr int kInputs = {inputs}, kValues = {values}, kOutputs = {outputs};

    static KO_DEVICE void run([[maybe_unused]] {type}* x, [[maybe_unused]] {type}* results) {{
{body}
    }}
  }};"""

_ROW_PROGRAM = """
  struct {name} {{
    static constexpr bool kIsOnHalves = {is_on_halves}, kMovesWeights = {moves_weights};
    static constexpr unsigned kElementSlots = {element_slots}, kNumberSlots = {number_slots};

    template <class Row>
    static KO_DEVICE void run(Row& row, [[maybe_unused]] const double* numbers) {{
{body}
    }}
  }};"""

_ROW_KERNELS = ("ko_sweep_before", "ko_update_rows", "ko_sweep_after")  # by `Phase`


def module_for(formula: Formula, formats: Formats) -> Module:
    return _dense(formula, formats) if isinstance(formula, Trace) else _rows(formula, formats)


def _dense(trace: Trace, formats: Formats) -> Module:
    slots = [
        (x, slot.small == "signed") for x, slot in zip(formats.slots, trace.slots, strict=True)
    ]
    # Eight 16-bit values make the widest access.
    is_small = {formats.weights, formats.gradient, *formats.slots} - {"float32", "float64"}
    per_lane = 8 if is_small and formats.weights != "float64" else 4
    members = [
        f"  static constexpr int kPerLane = {per_lane};",
        f"  static constexpr bool kHasMaster = {int(formats.has_master)};",
        f"  static constexpr int kGiven = {len(trace.precomputed_tensors)};",
        f"  static constexpr int kGivenNumbers = {len(trace.precomputed_numbers)};",
        f"  using State = Slots<{', '.join(_slot_class(*slot) for slot in slots)}>;",
        _program("Numbers", "double", trace.numbers),
        _program("Elements", "T", trace.elements),
    ]
    loop = "sum_tiles" if trace.is_sum else "update_tiles"
    kernels = {"ko_prepare_dense": "prepare_dense<Formula>", f"ko_{loop}": f"{loop}<Formula>"}
    numbers = (
        *(_DTYPES[formats.weights], _DTYPES[formats.gradient], formats.has_master),
        *(x for dtype, is_signed in slots for x in (_DTYPES[dtype], is_signed)),
        len(trace.precomputed_numbers),
        *encoded(trace.numbers),
        *encoded_elements(trace.layout, trace.elements),
    )
    source = _source("dense.cuh", formats, members, "DenseArguments", kernels)
    return Module(source, tuple(kernels), "trace", numbers)


def _slot_class(dtype: str, is_signed: bool) -> str:
    if dtype == "int8":
        return f"Int8Slot<T, kPerLane, {str(is_signed).lower()}>"
    return f"{'Bfloat16' if dtype == 'bfloat16' else 'Wide'}Slot<T, kPerLane>"


def _program(name: str, dtype: str, program: Program) -> str:
    return _PROGRAM.format(
        name=name,
        type=dtype,
        inputs=program.input_count,
        values=program.input_count + len(program.instructions),
        outputs=len(program.outputs),
        body="\n".join(f"      {line}" for line in statements(program)),
    )


def _rows(trace: RowTrace, formats: Formats) -> Module:
    members = [
        f"  static constexpr int kConstants = {len(trace.constants)};",
        _program("Numbers", "double", trace.numbers),
    ]
    kernels = {"ko_prepare_rows": "prepare_rows<Formula>"}
    numbers: list[float] = [
        _DTYPES[formats.weights],
        _DTYPES[formats.gradient],
        trace.precomputed_count,
    ]
    numbers += encoded(trace.numbers)
    for phase, rows in zip(Phase, trace.phases, strict=True):
        if rows is not None:
            name = camel_case(phase.name)
            members.append(
                _ROW_PROGRAM.format(
                    name=name,
                    is_on_halves=int(rows.is_on_halves),
                    moves_weights=int(rows.program.outputs[0] != 0),
                    element_slots=_slots_of(trace, Kind.ELEMENTS),
                    number_slots=_slots_of(trace, Kind.ROW_NUMBER),
                    body="\n".join(f"      {line}" for line in row_statements(rows)),
                )
            )
            kernels[_ROW_KERNELS[phase]] = f"visit_rows<Formula, Formula::{name}, k{name}>"
            numbers += encoded_rows(rows)
    source = _source("rows.cuh", formats, members, "RowArguments", kernels)
    return Module(source, tuple(kernels), "rows", tuple(numbers))


def _slots_of(trace: RowTrace, kind: Kind) -> int:
    """A bit for each slot of that kind."""
    return sum((Kind.of(slot) == kind) << k for k, slot in enumerate(trace.slots))


def _source(
    header: str, formats: Formats, members: list[str], arguments: str, kernels: dict[str, str]
) -> str:
    return _SOURCE.format(
        header=header,
        weights=camel_case(formats.weights),
        gradient=camel_case(formats.gradient),
        members="\n".join(members),
        kernels="\n".join(
            f"KO_KERNEL({name}, {arguments}) {{ {function}(arguments); }}"
            for name, function in kernels.items()
        ),
    )
