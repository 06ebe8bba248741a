"""Calls a rule's `update` once with placeholders, and records its arithmetic as a `Trace`."""

import collections
import contextlib
import dataclasses
import math
import traceback
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import NoReturn

from keras_opt._trace import ops
from keras_opt._trace.slots import Slot
from keras_opt._trace.trace import Graph, Instruction, Program, SumPass, TablePass, Term, Trace
from keras_opt._trace.values import (
    NO_DECAY,
    Decay,
    Node,
    Op,
    Operand,
    Shape,
    Source,
    Value,
    as_value,
    computed,
    fits,
    recording,
)

# The core's limits: see custom_ops/core/formats.h and trace.h.
MOST_SLOTS, MOST_PRECOMPUTED, MOST_SUMS, MOST_VALUES = 6, 8, 4, 256

_LOG_OF_ZERO = -1e4
_OF_A_VARIABLE = (Source.COUNT, Source.RATE, Source.DECAY, Source.SIZE, Source.SUM, Source.RESULT)


@dataclasses.dataclass(frozen=True)
class StepInfo:
    """The `h` argument of a rule's `update`: the step count, rate, decay and variable shape."""

    t: Value  # the variable's own step count, which is 1 in its first update
    rate: Value  # the learning rate times the group's scale
    decay: Decay
    shape: Shape

    def bias_correction(self, beta: Operand, t: Value | None = None) -> Value:
        """`1 - beta^t`. By default `t` is the variable's own step count."""
        if t is None and not isinstance(beta, Value):
            return computed(Op.BIAS_CORRECTION, float(beta), self.t)
        return -ops.expm1((self.t if t is None else t) * log_of(beta))

    def __getattr__(self, name: str) -> NoReturn:
        raise AttributeError(
            f"`h` has no `{name}`. It has `t`, `rate`, `decay`, `shape` and `bias_correction`, and "
            "the rule's arguments are on `self`."
        )


def log_of(beta: Operand) -> Operand:
    """The logarithm of a decay factor, which may be scheduled. It stays finite at 0."""
    if isinstance(beta, Value):
        return ops.maximum(ops.log(beta), _LOG_OF_ZERO)
    return math.log(beta) if beta else _LOG_OF_ZERO


def decay_for(has_decay: bool | Decay, as_number: Decay) -> Decay:
    """The value of `h.decay`. For a scheduled decay, `has_decay` is already its placeholder."""
    return has_decay if isinstance(has_decay, Decay) else as_number if has_decay else NO_DECAY


class SlotValues:
    """The `s` argument of a rule's `update`. Read and assign a slot as `s.m` or `s["m"]`."""

    def __init__(self, values: Mapping[str, Value], shapes: Mapping[str, Shape | None]) -> None:
        vars(self).update(values, _shapes=shapes, _assigned=set())

    def __getattr__(self, name: str) -> Value:
        raise AttributeError(
            f"The rule uses the slot '{name}', which `slots` does not declare. Add "
            f"`'{name}': keras_opt.Slot()` to the dict that `slots` returns."
        )

    def __setattr__(self, name: str, operand: Operand) -> None:
        old, value, shape = self[name], as_value(operand), vars(self)["_shapes"][name]
        if shape is None and value.tensor_shape == ():  # the one element of a scalar variable
            value = ops.sum(value)
        _check_fit(value, shape, f"The slot '{name}'")
        # Broadcast now, so that a later sum covers the slot's whole shape.
        if value.tensor_shape != shape:
            value = ops.where(as_value(0.0) == 0, value, old)
        vars(self)[name] = value
        vars(self)["_assigned"].add(name)

    def __getitem__(self, name: str) -> Value:
        return getattr(self, name)

    __setitem__ = __setattr__


def _check_fit(value: Value, shape: Shape | None, holder: str) -> None:
    if not fits(value.tensor_shape, shape):
        raise ValueError(
            f"{holder} {'is one number' if shape is None else f'has shape {shape}'}, but the rule "
            f"assigns it a value of shape {value.tensor_shape}. Reduce the value with `ops.sum` or "
            "`ops.mean`, or declare another shape."
        )


class _Inputs:
    """The placeholders of one variable."""

    def __init__(self, slots: Mapping[str, Slot], shape: Shape) -> None:
        self.slots = slots
        self.t, self.rate, self.decay = Value(Source.COUNT), Value(Source.RATE), Decay(Source.DECAY)
        self.w = Value(Source.WEIGHTS, shape=shape, is_elementwise=True)
        self.g = Value(Source.GRADIENT, shape=shape, is_elementwise=True)
        self.shapes = {n: shape if x.is_elementwise else x.shape or None for n, x in slots.items()}
        self.stored = {
            n: Value(Source.SLOT, detail=n, shape=self.shapes[n], is_elementwise=x.is_elementwise)
            for n, x in slots.items()
        }
        self.in_loop = [name for name, slot in slots.items() if slot.is_elementwise]
        if len(self.in_loop) > MOST_SLOTS:
            raise ValueError(
                f"A rule can have {MOST_SLOTS} slots of the variable's shape at most. Received: "
                f"{', '.join(self.in_loop)}. Declare the others with `Slot(shape=shape)`."
            )

    def started(self, name: str) -> Value:
        """The slot's value, which is `slot.start` in the variable's first update.

        The stored slot starts as zeros, because 8-bit storage cannot represent every start value.
        """
        slot = self.slots[name]
        if slot.shared or not slot.start:
            return self.stored[name]
        start = self.w if isinstance(slot.start, str) else slot.start
        return ops.where(self.t == 1, start, self.stored[name])


def trace(
    update: Callable[[Value, Value, SlotValues, StepInfo], Operand],
    slots: Mapping[str, Slot],
    shape: Shape = (),
    has_decay: bool | Decay = False,
) -> Trace:
    with _pointing_at_the_line_of(update), recording() as made:
        inputs = _Inputs(slots, shape)
        started = {name: inputs.started(name) for name in slots}
        s = SlotValues(started, inputs.shapes)
        h = StepInfo(inputs.t, inputs.rate, decay_for(has_decay, inputs.decay), shape)
        in_loop = [_as_weights(update(inputs.w, inputs.g, s, h), shape)]
        _check_assigned(in_loop[0], s, started, slots)
        in_loop += (s[name] for name in inputs.in_loop)
        apart = {name: s[name] for name in slots if name not in inputs.in_loop}

        # Keep totals whose result is unused here: other variables may need this one's share.
        totals = [node for node in made if node.op is Source.TOTAL]
        nodes = needed_for([*in_loop, *apart.values(), *totals])
        term_ids = {id(node): i for i, node in enumerate(nodes)}
        kernel = _kernel(inputs, in_loop, term_ids)
        if not (apart or totals or kernel.precomputed_numbers or kernel.precomputed_tensors):
            return kernel
        graph = Graph(
            _terms(nodes),
            tuple(_sum_passes(inputs, nodes, term_ids)),
            tuple(term_ids[id(node)] for node in totals),
            tuple((name, slots[name], term_ids[id(value)]) for name, value in apart.items()),
            _shared_formula({n: x for n, x in apart.items() if slots[n].shared}, totals),
            tuple(_table_passes(inputs, nodes, term_ids, shape)),
        )
        return dataclasses.replace(kernel, graph=graph)


def _check_assigned(
    weights: Value, s: SlotValues, started: Mapping[str, Value], slots: Mapping[str, Slot]
) -> None:
    """Catches `m = beta * s.m + g` in place of `s.m = ...`, which would train with no momentum."""
    # A copy of the first weights is useful without ever being assigned.
    unassigned = [n for n in slots if n not in vars(s)["_assigned"] and slots[n].start != "weights"]
    results = [weights, *(s[name] for name in slots if name not in unassigned)]
    used = set(map(id, needed_for(results))) if unassigned else set()
    for name in (name for name in unassigned if id(started[name]) in used):
        raise ValueError(
            f"The rule reads the slot '{name}' but never assigns it. To update it, write "
            f"`s.{name} = ...`. If it should keep its value, write `s.{name} = s.{name}`."
        )


def trace_average(
    average: Callable[[Value, SlotValues], Operand], slots: Mapping[str, Slot], shape: Shape
) -> Graph:
    """Traces a rule's `average`. The last term of the graph is the result."""
    with _pointing_at_the_line_of(average), recording():
        inputs = _Inputs(slots, shape)
        s = SlotValues(inputs.stored, inputs.shapes)
        nodes = needed_for([_as_weights(average(inputs.w, s), shape)])
        if any(node.op is Source.TOTAL for node in nodes):
            raise ValueError("`average` cannot use `ops.total`. Keep the total in a shared slot.")
        return Graph(_terms(nodes))


def _as_weights(result: Value | float | None, shape: Shape) -> Value:
    if result is None:
        raise TypeError("The rule returns None. End it with `return` and the new weights.")
    _check_fit(value := as_value(result), shape, "The variable")
    return value


@contextlib.contextmanager
def _pointing_at_the_line_of(method: Callable[..., object]) -> Iterator[None]:
    """Adds the failing line of `method` to an error message, as Keras's tracebacks bury it."""
    try:
        yield
    except Exception as error:
        if (code := getattr(method, "__code__", None)) is None:
            raise
        frames = traceback.extract_tb(error.__traceback__)
        own = [frame for frame in frames if frame.filename == code.co_filename]
        line = own[-1] if own else traceback.FrameSummary(code.co_filename, code.co_firstlineno, "")
        message = f'{error}\n  File "{line.filename}", line {line.lineno}\n    {line.line}'
        if "self.learning_rate" in (line.line or ""):
            message += "\nIn a rule, the learning rate is `h.rate`."
        elif not frames[-1].filename.startswith(str(Path(__file__).parents[1])):
            message += "\nA rule can call `keras_opt.ops`. Wrap other functions in `ops.whole`."
        error.args = (message,)
        raise


def needed_for(
    results: Sequence[Node], looks_into: Callable[[Node], bool] = lambda node: True
) -> list[Node]:
    """All nodes that `results` depend on, in the order in which the rule made them."""
    found: dict[int, Node] = {}
    waiting = list(results)
    while waiting:
        node = waiting.pop()
        if node.serial_number not in found:
            found[node.serial_number] = node
            waiting += node.operands if looks_into(node) else ()
    return [found[number] for number in sorted(found)]


def _terms(nodes: Sequence[Node]) -> tuple[Term, ...]:
    term_ids = {id(node): i for i, node in enumerate(nodes)}
    return tuple(
        Term(
            x.op,
            tuple(term_ids[id(y)] for y in x.operands),
            x.detail,
            x.is_number,
            x.is_elementwise,
            () if x.is_elementwise else x.tensor_shape or (),
        )
        for x in nodes
    )


def _is_for_a_kernel(node: Node) -> bool:
    return isinstance(node.op, Op) and (node.is_elementwise or node.is_number)


def _kernel(
    inputs: _Inputs, results: Sequence[Node], term_ids: Mapping[int, int], is_sum: bool = False
) -> Trace:
    nodes = needed_for(results, _is_for_a_kernel)
    step = [inputs.t, inputs.rate, inputs.decay]
    streams = [inputs.w, inputs.g, *(inputs.stored[name] for name in inputs.in_loop)]
    constants = [node for node in nodes if node.op is Source.CONSTANT]
    known = set(map(id, (*step, *streams, *constants)))
    precomputed = [node for node in nodes if id(node) not in known and not _is_for_a_kernel(node)]
    precomputed_numbers = [node for node in precomputed if node.is_number]
    precomputed_tensors = [node for node in precomputed if not node.is_number]
    if len(precomputed_tensors) > MOST_PRECOMPUTED:
        raise ValueError(
            f"A rule's element-wise formula can read at most {MOST_PRECOMPUTED} tensors that come "
            f"from `ops.whole` or have another shape. Received: {len(precomputed_tensors)}. "
            "Combine some of them in one `ops.whole`."
        )

    elementwise = [node for node in nodes if _is_for_a_kernel(node) and node.is_elementwise]
    read_by_elements = [*(x for node in elementwise for x in node.operands), *results]
    numbers = list({id(x): x for x in read_by_elements if x.is_number}.values())
    on_numbers = (node for node in nodes if _is_for_a_kernel(node) and node.is_number)
    return Trace(
        tuple(inputs.slots[name] for name in inputs.in_loop),
        tuple(node.detail for node in constants),  # type: ignore[misc]
        program_of([*step, *constants, *precomputed_numbers], on_numbers, numbers),
        program_of([*streams, *precomputed_tensors, *numbers], elementwise, results),
        tuple(term_ids[id(node)] for node in precomputed_numbers),
        tuple(term_ids[id(node)] for node in precomputed_tensors),
        is_sum,
    )


def program_of(inputs: Sequence[Node], nodes: Iterable[Node], outputs: Sequence[Node]) -> Program:
    indices = {id(node): i for i, node in enumerate(inputs)}
    instructions = []
    for node in nodes:
        op = Op.ROW_SUM if node.op is Source.SUM else node.op
        assert isinstance(op, Op)
        instructions.append(Instruction(op, tuple(indices[id(x)] for x in node.operands)))
        indices[id(node)] = len(indices)
    if len(indices) > MOST_VALUES:
        raise ValueError(
            f"A rule can compute {MOST_VALUES} values at most. Received: {len(indices)}. Move part "
            "of it into `ops.whole`."
        )
    return Program(len(inputs), tuple(instructions), tuple(indices[id(x)] for x in outputs))


def _sum_passes(
    inputs: _Inputs, nodes: Sequence[Node], term_ids: Mapping[int, int]
) -> Iterator[SumPass]:
    """Groups the sums into passes. Sums can share a pass if none depends on another."""
    depths: dict[int, int] = {}
    by_depth = collections.defaultdict(list)
    for node in nodes:
        depths[id(node)] = max((depths[id(x)] for x in node.operands), default=0)
        if node.op is Source.SUM and node.operands[0].is_elementwise:
            depths[id(node)] += 1
            by_depth[depths[id(node)]].append(node)
    for sums in by_depth.values():
        for start in range(0, len(sums), MOST_SUMS):
            some = sums[start : start + MOST_SUMS]
            kernel = _kernel(inputs, [node.operands[0] for node in some], term_ids, is_sum=True)
            yield SumPass(kernel, tuple(term_ids[id(node)] for node in some))


def _table_passes(
    inputs: _Inputs, nodes: Sequence[Node], term_ids: Mapping[int, int], shape: Shape
) -> Iterator[TablePass]:
    wanted: dict[tuple[int, Shape], Node] = {}
    for node in nodes:
        if node.op is Source.CALL:
            arguments = node.operands[: node.detail.tensor_count]  # type: ignore[attr-defined]
            wanted |= {(id(x), ()): x for x in arguments if _is_for_a_kernel(x)}
        elif node.op is Source.AXIS_SUM and is_along_a_matrix(node.detail, shape):
            wanted[id(node.operands[0]), shape[-2:]] = node.operands[0]
    for (key, matrix), node in wanted.items():
        if node.is_elementwise and 0 not in matrix:
            with contextlib.suppress(ValueError):  # past a kernel's limits, keras.ops computes it
                yield TablePass(_kernel(inputs, [node], term_ids, True), term_ids[key], matrix)


def is_along_a_matrix(axes: object, shape: Shape) -> bool:
    return len(shape) > 1 and axes in ((len(shape) - 1,), (len(shape) - 2,))


def _shared_formula(shared: Mapping[str, Node], totals: Sequence[Node]) -> object:
    if not (shared or totals):
        return None
    nodes = needed_for([*shared.values(), *totals], lambda node: node.op is not Source.TOTAL)
    own = [x for x in nodes if x.op in _OF_A_VARIABLE or x.op is Source.SLOT]
    if any(x.op is not Source.SLOT or x.detail not in shared for x in own):
        raise ValueError(
            "A shared slot has one value for all variables, so it cannot depend on one variable's "
            "count, rate, decay, sum or slot. Put that term inside `ops.total`."
        )
    term_ids = {id(node): i for i, node in enumerate(nodes)}
    terms = [(x.op, x.detail, *(term_ids.get(id(y)) for y in x.operands)) for x in nodes]
    terms = [term[:1] if term[0] is Source.TOTAL else term for term in terms]
    return tuple(terms), tuple((name, term_ids[id(x)]) for name, x in shared.items())
