"""A dense rule's arithmetic as it is recorded: what a kernel runs, and what runs ahead of it."""

import dataclasses
from collections.abc import Callable
from typing import Any, ClassVar, NamedTuple

from keras_opt._kernels.slots import Slot
from keras_opt._kernels.values import Op, Shape, Source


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
    given_tensors: int
    is_sum: bool


@dataclasses.dataclass(frozen=True)
class Trace:
    """One kernel's arithmetic, in two programs.

    `numbers` runs once for each variable: from `t`, the rate, the decay, the `constants` and the
    given numbers to the numbers that the elements need. `elements` runs for each element: from `w`,
    `g`, the slots, the given tensors and those numbers to the new `w` and slots. It holds no number
    itself, so one compiled loop serves every rate and every beta.
    """

    is_row_wise: ClassVar[bool] = False

    slots: tuple[Slot, ...]  # those with a value for each element
    constants: tuple[float, ...]
    numbers: Program
    elements: Program
    # What a kernel cannot compute is given to it. These are places in the terms of a graph.
    given_numbers: tuple[int, ...] = ()
    given_tensors: tuple[int, ...] = ()
    is_sum: bool = False  # whether `elements` gives the terms of sums, and nothing is written
    graph: "Graph | None" = None  # if the rule has more to it than this kernel
    # The native path keeps its encoding here, which would be much of each eager step.
    encoded: list[float] = dataclasses.field(default_factory=list, init=False, compare=False)

    @property
    def layout(self) -> Layout:
        return Layout(len(self.slots), len(self.given_tensors), self.is_sum)

    @property
    def structure(self) -> object:
        """What two formulas share if they differ only in their numbers."""
        return self.slots, self.numbers, self.elements, len(self.given_numbers), self.layout


@dataclasses.dataclass(frozen=True, eq=False)
class Call:
    """A use of `ops.whole`. Its operands are the tensors, then `like`, then `when` if given."""

    TENSOR: ClassVar[object] = object()  # stands for each of those among the `arguments`

    function: Callable[..., Any]
    arguments: tuple[object, ...]
    result_count: int
    returns_several: bool
    is_batched: bool
    line: str  # of the rule's source, for errors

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
    own_shape: Shape  # if it is neither, so that variables of all shapes can share the others

    def shape(self, of_variable: Shape) -> Shape:
        return of_variable if self.is_elementwise else self.own_shape


class SumPass(NamedTuple):
    trace: Trace
    sums: tuple[int, ...]


@dataclasses.dataclass(frozen=True)
class Graph:
    """All values of a rule. Each is named by its place in `terms`."""

    terms: tuple[Term, ...]
    sum_passes: tuple[SumPass, ...] = ()
    totals: tuple[int, ...] = ()
    new_slots: tuple[tuple[str, Slot, int], ...] = ()  # of those with a shape of their own
    # The formula of the shared slots and the count of totals, on which all variables must agree.
    shared: object = None
