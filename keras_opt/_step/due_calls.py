"""Learns which uses of `ops.whole` a step must run, by reading one number from the device."""

from collections.abc import Callable, Sequence

from keras_opt._backend import ops
from keras_opt._kernels.update import Update
from keras_opt._trace.trace import Graph
from keras_opt._trace.values import Op, Source
from keras_opt._types import Tensor

_BITS = 31
_OF_THE_STEP = (
    Source.CONSTANT,
    Source.COUNT,
    Source.RATE,
    Source.DECAY,
    Source.SCHEDULE,
    Source.SIZE,
)


class DueCalls:
    """For one step. Calls are told apart by their place in their graph, whatever the update."""

    def __init__(self, updates: Sequence[Update]) -> None:
        self._updates = updates
        self._bits: int | None = None

    def includes(
        self, graph: Graph, call: int, due_for: Callable[[Update, int], Tensor]
    ) -> bool | None:
        """Whether the call may be due for a variable, or None if only its own flag can tell.

        `due_for` gives a call's flag for each of an update's variables.
        """
        if (place := graph.calls.index(call)) >= _BITS or not _is_known_early(graph, call):
            return None
        if self._bits is None:
            flags: dict[int, Tensor] = {}
            for update in self._updates:
                for k, each in enumerate(update.graph.calls[:_BITS] if update.graph else ()):
                    if update.graph and _is_known_early(update.graph, each):
                        flag = ops.any(due_for(update, each))
                        flags[k] = flags[k] | flag if k in flags else flag
            self._bits = int(sum(ops.cast(flag, "int32") * 2**k for k, flag in flags.items()))
        return bool(self._bits >> place & 1)


def conditions_of(graph: Graph, call: int) -> tuple[int, ...]:
    """The term of a call's `when`, if it has one."""
    term = graph.terms[call]
    return term.operands[term.detail.tensor_count + term.detail.result_count :]


def _is_known_early(graph: Graph, call: int) -> bool:
    """Whether the call's condition needs no tensor and no slot."""
    waiting = list(conditions_of(graph, call))
    seen: set[int] = set()
    while waiting:
        term = graph.terms[waiting.pop()]
        if not (isinstance(term.op, Op) or term.op in _OF_THE_STEP):
            return False
        waiting += set(term.operands) - seen
        seen.update(term.operands)
    return True
