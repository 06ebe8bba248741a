"""Calls a rule's `update` once with placeholders, and records its arithmetic as a `Trace`."""

import dataclasses
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import ClassVar, NamedTuple

from keras_opt._kernels import ops
from keras_opt._kernels.slots import Slot
from keras_opt._kernels.values import NO_DECAY, Decay, Node, Op, Operand, Value, as_value, computed

# The core's limits: see custom_ops/core/trace.h.
MOST_SLOTS = 6
MOST_VALUES = 256


@dataclasses.dataclass(frozen=True)
class StepInfo:
    """What a rule knows of one variable's update, as `h`."""

    t: Value  # the variable's own count of updates, 1 at the first
    rate: Value  # the learning rate times the group's scale
    decay: Decay
    shape: tuple[int, ...]

    def bias_correction(self, beta: float) -> Value:
        """`1 - beta^t`"""
        return computed(Op.BIAS_CORRECTION, float(beta), self.t)


class SlotValues:
    """A variable's slots, as `s`. A rule reads them and assigns to them as attributes."""

    def __init__(self, values: Mapping[str, Value]) -> None:
        vars(self).update(values)

    def __getattr__(self, name: str) -> Value:
        raise AttributeError(f"`update` uses the slot '{name}', which `slots` does not declare.")

    def __setattr__(self, name: str, value: Operand) -> None:
        getattr(self, name)
        vars(self)[name] = as_value(value)


class Instruction(NamedTuple):
    op: Op
    operands: tuple[int, ...]


class Program(NamedTuple):
    """Straight-line code. Values are numbered: first the inputs, then one for each instruction."""

    input_count: int
    instructions: tuple[Instruction, ...]
    outputs: tuple[int, ...]


@dataclasses.dataclass(frozen=True)
class Trace:
    """A dense rule's arithmetic, in two programs.

    `numbers` runs once for each variable: from `t`, the rate, the decay and the `constants` to the
    numbers that the elements need. `elements` runs for each element: from `w`, `g`, the slots and
    those numbers to the new `w` and slots. It holds no number itself, so one compiled loop serves
    every rate and every beta.
    """

    is_row_wise: ClassVar[bool] = False

    slots: tuple[Slot, ...]
    constants: tuple[float, ...]
    numbers: Program
    elements: Program

    @property
    def structure(self) -> object:
        """What two formulas share if they differ only in their numbers."""
        return self.slots, self.numbers, self.elements


def trace(
    update: Callable[[Value, Value, SlotValues, StepInfo], Operand],
    slots: Mapping[str, Slot],
    shape: tuple[int, ...] = (),
    has_decay: bool = False,
) -> Trace:
    if len(slots) > MOST_SLOTS:
        raise ValueError(f"A rule can have {MOST_SLOTS} slots. Received: {', '.join(slots)}.")
    t, rate, decay = Value(), Value(), Decay()
    w, g, *stored = (Value(is_elementwise=True) for _ in range(2 + len(slots)))
    # Slots are stored as zeros at first, since 8 bits could not hold every other start.
    starts = [
        ops.where(t == 1, slot.start, value) if slot.start else value
        for slot, value in zip(slots.values(), stored, strict=True)
    ]
    s = SlotValues(dict(zip(slots, starts, strict=True)))
    new_w = as_value(update(w, g, s, StepInfo(t, rate, decay if has_decay else NO_DECAY, shape)))
    results = [new_w, *(getattr(s, name) for name in slots)]

    nodes = _needed_for(results)
    elementwise = [node for node in nodes if node.is_elementwise]
    read_by_elements = [*(x for node in elementwise for x in node.operands), *results]
    numbers = list({id(x): x for x in read_by_elements if not x.is_elementwise}.values())
    constants = [node for node in nodes if node.constant is not None]
    return Trace(
        tuple(slots.values()),
        tuple(node.constant for node in nodes if node.constant is not None),
        _program([t, rate, decay, *constants], (x for x in nodes if not x.is_elementwise), numbers),
        _program([w, g, *stored, *numbers], elementwise, results),
    )


def _needed_for(results: Sequence[Node]) -> list[Node]:
    """All nodes that `results` depend on, in the order in which the rule made them."""
    found: dict[int, Node] = {}
    waiting = list(results)
    while waiting:
        node = waiting.pop()
        if node.serial_number not in found:
            found[node.serial_number] = node
            waiting += node.operands
    return [found[number] for number in sorted(found)]


def _program(inputs: Sequence[Node], nodes: Iterable[Node], outputs: Sequence[Node]) -> Program:
    places = {id(node): place for place, node in enumerate(inputs)}
    instructions = []
    for node in nodes:
        if node.op is not None:
            instructions.append(Instruction(node.op, tuple(places[id(x)] for x in node.operands)))
            places[id(node)] = len(places)
    if len(places) > MOST_VALUES:
        raise ValueError(f"A rule can compute {MOST_VALUES} values. Received: {len(places)}.")
    return Program(len(inputs), tuple(instructions), tuple(places[id(x)] for x in outputs))
