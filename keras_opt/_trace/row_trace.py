"""Traces a row-wise rule. Its `w` and `g` are one row, and `ops.sum` sums over that row."""

import dataclasses
import enum
from collections.abc import Callable, Mapping, Sequence
from typing import ClassVar, NamedTuple, TypeAlias

from keras_opt._trace.slots import RowSlot, Slot
from keras_opt._trace.trace import Program
from keras_opt._trace.tracer import SlotValues, StepInfo, decay_for, needed_for, program_of
from keras_opt._trace.values import Condition, Decay, Node, Op, Source, Value, as_value

RowFormula: TypeAlias = Callable[[Value, Value, SlotValues, StepInfo], Value]

# These ops use integer arithmetic on a row's count, because float32 is exact only up to 2^24.
ON_COUNTS = (Op.ADD, Op.SUBTRACT, Op.MODULO, Op.LESS, Op.LESS_EQUAL, Op.EQUAL, Op.WHERE)


class Sweep(NamedTuple):
    """A formula that a rule applies to every row of a table, in steps where `is_due` holds."""

    is_due: Callable[[StepInfo], Condition]
    formula: RowFormula  # a sweep has no gradient to pass as `g`
    is_on_halves: bool = False  # if set, `w` is a row's second half, and `g` is its first


class Kind(enum.IntEnum):
    """The kind of a value in a row program. The numbers match the core's `SlotKind`."""

    TABLE_NUMBER = 0
    SMALL_SIGNED = 1  # these two are only for a dense rule's slots
    SMALL_POSITIVE = 2
    ELEMENTS = 3
    ROW_NUMBER = 4
    ROW_COUNT = 5

    @classmethod
    def of(cls, slot: Slot) -> "Kind":
        if isinstance(slot, RowSlot):
            return cls.ROW_COUNT if slot.is_count else cls.ROW_NUMBER
        kinds = {"signed": cls.SMALL_SIGNED, "positive": cls.SMALL_POSITIVE, None: cls.ELEMENTS}
        return kinds[slot.small]


class Phase(enum.IntEnum):
    BEFORE = 0
    TOUCHED = 1
    AFTER = 2


class RowProgram(NamedTuple):
    """Computes a row's new `w` and slots from its `w`, `g`, slots and the table's scalars."""

    program: Program
    kinds: tuple[Kind, ...]  # of each value
    is_on_halves: bool


@dataclasses.dataclass(frozen=True)
class RowTrace:
    """A row-wise rule's arithmetic: one program for the table, and one for each phase.

    `numbers` runs once for each table. Its inputs are `t`, the rate, the decay, `constants`, the
    row width and the schedules. Its first outputs say whether each phase is due, and the rest are
    the scalars that the row programs read.
    """

    is_row_wise: ClassVar[bool] = True

    slots: tuple[Slot, ...]
    constants: tuple[float, ...]
    numbers: Program
    widths: int  # how many inputs of `numbers` are the row width: one per `ops.mean`
    phases: tuple[RowProgram | None, ...]  # by `Phase`
    schedules: tuple[int, ...] = ()  # the last inputs of `numbers`, as indices of schedules
    # The native path caches its encoding here, since encoding would dominate an eager step.
    encoded: list[float] = dataclasses.field(default_factory=list, init=False, compare=False)

    @property
    def precomputed_count(self) -> int:
        return self.widths + len(self.schedules)

    @property
    def structure(self) -> object:
        """A key that is equal for formulas that differ only in their constants."""
        return self.numbers, self.widths, self.phases, len(self.schedules)


def trace_rows(
    update: RowFormula,
    slots: Mapping[str, Slot],
    has_decay: bool | Decay,
    before: Sweep | None,
    after: Sweep | None,
) -> RowTrace:
    step = [Value(Source.COUNT), Value(Source.RATE), decay := Decay(Source.DECAY)]
    h = StepInfo(step[0], step[1], decay_for(has_decay, decay), ())
    w, g = (_input(source, Kind.ELEMENTS) for source in (Source.WEIGHTS, Source.GRADIENT))
    stored = {name: _input(Source.SLOT, Kind.of(slot)) for name, slot in slots.items()}
    inputs = [w, g, *stored.values()]

    def results_of(formula: RowFormula) -> list[Value]:
        s = SlotValues(stored, {name: value.tensor_shape for name, value in stored.items()})
        return [formula(w, g, s, h), *(s[name] for name in slots)]

    sweeps = (before, Sweep(lambda h: h.t > 0, update), after)
    dues = [sweep.is_due(h) if sweep else as_value(0.0) for sweep in sweeps]
    results = [results_of(sweep.formula) if sweep else [] for sweep in sweeps]
    all_results = [x for some in results for x in some]
    nodes = needed_for([*inputs, *dues, *all_results])
    kinds: dict[int, Kind] = {}
    for node in nodes:
        kinds[id(node)] = _kind_of(node, [kinds[id(x)] for x in node.operands])

    def is_of_row(node: Node) -> bool:
        return kinds[id(node)] != Kind.TABLE_NUMBER

    read_by_rows = [*(x for node in filter(is_of_row, nodes) for x in node.operands), *all_results]
    numbers = list({id(x): x for x in read_by_rows if not is_of_row(x)}.values())

    def row_program(outputs: Sequence[Value], is_on_halves: bool) -> RowProgram:
        steps = [x for x in needed_for(outputs) if is_of_row(x) and x.operands]
        known = [*inputs, *numbers]
        of_values = tuple(kinds[id(x)] for x in (*known, *steps))
        return RowProgram(program_of(known, steps, outputs), of_values, is_on_halves)

    constants = [node for node in nodes if node.op is Source.CONSTANT]
    widths = [node for node in nodes if node.op is Source.SIZE]
    schedules = [node for node in nodes if node.op is Source.SCHEDULE]
    on_numbers = [node for node in nodes if node.operands and not is_of_row(node)]
    return RowTrace(
        tuple(slots.values()),
        tuple(node.detail for node in constants),  # type: ignore[misc]
        program_of([*step, *constants, *widths, *schedules], on_numbers, [*dues, *numbers]),
        len(widths),
        tuple(
            row_program(outputs, sweep.is_on_halves) if sweep else None
            for sweep, outputs in zip(sweeps, results, strict=True)
        ),
        tuple(node.detail for node in schedules),  # type: ignore[misc]
    )


def _input(source: Source, kind: Kind) -> Value:
    has_elements = kind == Kind.ELEMENTS
    shape = (1,) if has_elements else None
    return Value(source, detail=kind, shape=shape, is_elementwise=has_elements)


def _kind_of(node: Node, of_operands: list[Kind]) -> Kind:
    if isinstance(node.detail, Kind):
        return node.detail
    if node.is_elementwise:
        return Kind.ELEMENTS
    if all(kind == Kind.TABLE_NUMBER for kind in of_operands):
        return Kind.TABLE_NUMBER
    of_values = set(of_operands[1:] if node.op is Op.WHERE else of_operands)
    is_count = node.op in ON_COUNTS and of_values - {Kind.TABLE_NUMBER} == {Kind.ROW_COUNT}
    return Kind.ROW_COUNT if is_count else Kind.ROW_NUMBER
