"""The recorded form of a dense rule: a `Trace` for the kernel, a `Graph` for what precedes it."""

import collections
import dataclasses
import functools
from collections.abc import Callable
from typing import Any, ClassVar, NamedTuple

from keras_opt._trace.slots import Slot
from keras_opt._trace.values import Op, Shape, Source


class Instruction(NamedTuple):
    op: Op
    operands: tuple[int, ...]


class Program(NamedTuple):
    """Straight-line code. Values are numbered: first the inputs, then one for each instruction."""

    input_count: int
    instructions: tuple[Instruction, ...]
    outputs: tuple[int, ...]


class Layout(NamedTuple):
    """What the inputs and outputs of an element program are."""

    slots: int
    precomputed_tensors: int
    is_sum: bool


@dataclasses.dataclass(frozen=True)
class Trace:
    """One kernel's arithmetic, as two programs.

    `numbers` runs once for each variable. It takes `t`, the rate, the decay, the `constants` and
    the precomputed numbers, and returns the scalars that `elements` needs.

    `elements` runs for each element. It takes `w`, `g`, the slots, the precomputed tensors and
    those scalars, and returns the new `w` and slots. It contains no constants, so one compiled loop
    serves every rate and every beta.
    """

    is_row_wise: ClassVar[bool] = False

    slots: tuple[Slot, ...]  # only the element-wise slots
    constants: tuple[float, ...]
    numbers: Program
    elements: Program
    # The inputs that the kernel cannot compute itself. These index `Graph.terms`.
    precomputed_numbers: tuple[int, ...] = ()
    precomputed_tensors: tuple[int, ...] = ()
    is_sum: bool = False  # if set, the outputs of `elements` are summed and nothing is written
    graph: "Graph | None" = None  # None if this kernel is the whole rule
    # The native path caches its encoding here, since encoding would dominate an eager step.
    encoded: list[float] = dataclasses.field(default_factory=list, init=False, compare=False)

    @property
    def layout(self) -> Layout:
        return Layout(len(self.slots), len(self.precomputed_tensors), self.is_sum)

    @property
    def structure(self) -> object:
        """A key that is equal for formulas that differ only in their constants."""
        return self.slots, self.numbers, self.elements, len(self.precomputed_numbers), self.layout


def _key_of(argument: object) -> object:
    """Plain values are compared as values. Anything else may be unhashable, or may change."""
    if type(argument) is tuple:
        return tuple(map(_key_of, argument))
    return repr(argument) if type(argument) in (bool, int, float, str) else id(argument)


@dataclasses.dataclass(frozen=True)
class WholeCall:
    """A use of `ops.whole`. Its operands are the tensors, then `like`, then `when` if given.

    Equal uses compare equal, so that groups with the same formula share one update.
    """

    TENSOR: ClassVar[object] = object()  # marks the position of each tensor in `arguments`

    function: Callable[..., Any] = dataclasses.field(compare=False)
    arguments: tuple[object, ...] = dataclasses.field(compare=False)
    result_count: int
    returns_several: bool
    is_batched: bool
    line: str  # the file and line of the call, for error messages
    key: object = dataclasses.field(init=False)

    def __post_init__(self) -> None:
        vars(self).update(key=_key_of((self.function, *self.arguments)))

    @property
    def is_built_in(self) -> bool:
        return (getattr(self.function, "__module__", None) or "").startswith("keras_opt.")

    @property
    def tensor_count(self) -> int:
        return sum(x is self.TENSOR for x in self.arguments)


class Term(NamedTuple):
    op: Op | Source
    operands: tuple[int, ...]
    detail: Any
    is_number: bool
    is_elementwise: bool
    own_shape: Shape  # () for numbers and element-wise terms, so that any variable shape fits

    def shape(self, of_variable: Shape) -> Shape:
        return of_variable if self.is_elementwise else self.own_shape


class SumPass(NamedTuple):
    trace: Trace
    sums: tuple[int, ...]


class TablePass(NamedTuple):
    """An element-wise term that a kernel can compute for `keras.ops`, with no temporaries."""

    trace: Trace
    term: int
    # The last two axes, if only the term's sums along each are needed. Otherwise ().
    matrix: Shape


@dataclasses.dataclass(frozen=True)
class Graph:
    """All values that a rule computes. Each is identified by its index in `terms`."""

    terms: tuple[Term, ...]
    sum_passes: tuple[SumPass, ...] = ()
    totals: tuple[int, ...] = ()
    # Name, slot and new value of each slot with a shape of its own.
    new_slots: tuple[tuple[str, Slot, int], ...] = ()
    # The formulas of the shared slots and the number of totals. It must be equal for all variables.
    shared: object = None
    table_passes: tuple[TablePass, ...] = ()

    @functools.cached_property
    def used_once(self) -> frozenset[int]:
        """The operations whose result goes into one other operation, and nowhere else."""
        uses = collections.Counter(x for term in self.terms for x in term.operands)
        uses.update(term_id for _, _, term_id in self.new_slots)
        by_operations = (x for term in self.terms if isinstance(term.op, Op) for x in term.operands)
        return frozenset(
            x for x in by_operations if uses[x] == 1 and isinstance(self.terms[x].op, Op)
        )

    @functools.cached_property
    def calls(self) -> list[int]:
        return [i for i, term in enumerate(self.terms) if term.op is Source.CALL]

    @property
    def needs_all_variables(self) -> bool:
        return self.shared is not None

    @property
    def visits_tensors(self) -> bool:
        """Whether it reads or makes any tensor before the update pass."""
        is_early = (term.op in (Source.CALL, Source.AXIS_SUM, Source.SUM) for term in self.terms)
        return any(is_early) or any(slot.shape for _, slot, _ in self.new_slots)
