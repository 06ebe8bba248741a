"""The terms of a bucket that the core computes for `keras.ops`: whole, or summed along an axis."""

import itertools
import math
from collections.abc import Callable, Sequence

from keras_opt._backend import ops
from keras_opt._kernels.parameter import Parameter
from keras_opt._kernels.update import StepInputs, TabulatingPasses, Update, tabulated_size
from keras_opt._trace.trace import Term, Trace
from keras_opt._trace.tracer import is_along_a_matrix
from keras_opt._types import Tensor

InputsOf = Callable[[Trace], StepInputs]


class Tabulated:
    """Each method returns None for a term that has no pass."""

    def __init__(self, update: Update, passes: TabulatingPasses, dtype: str) -> None:
        assert update.graph
        self._passes = passes
        pairs = zip(update.graph.table_passes, update.table_passes, strict=True)
        is_alike = all(parameter.wide_dtype == dtype for parameter in update.parameters)
        self._own = {(x.term, x.matrix): own for x, own in pairs if is_alike}
        self._margins: dict[int, dict[Parameter, Tensor]] = {}

    def stacked(
        self, term_id: int, batch: Sequence[Parameter], inputs_of: InputsOf
    ) -> Tensor | None:
        """The term of each variable of the batch, along a new first axis."""
        if (own := self._own.get((term_id, ()))) is None:
            return None
        if list(batch) != list(own.parameters):
            own = own.only(batch)
        assert isinstance(own.formula, Trace)
        flat = self._passes.tabulate(own, inputs_of(own.formula), ())
        return ops.reshape(flat, (len(batch), *batch[0].shape))

    def sum_along(self, term: Term, parameter: Parameter, inputs_of: InputsOf) -> Tensor | None:
        (summed,), shape = term.operands, parameter.shape
        own = self._own.get((summed, shape[-2:]))
        if own is None or not is_along_a_matrix(term.detail, shape):
            return None
        if summed not in self._margins:
            assert isinstance(own.formula, Trace)
            flat = self._passes.tabulate(own, inputs_of(own.formula), shape[-2:])
            ends = [*itertools.accumulate(tabulated_size(p, shape[-2:]) for p in own.parameters)]
            spans = zip(own.parameters, [0, *ends], ends, strict=False)
            self._margins[summed] = {p: flat[start:end] for p, start, end in spans}
        both, rows = self._margins[summed][parameter], math.prod(shape[:-1])
        is_of_rows = term.detail == (len(shape) - 1,)
        return ops.reshape(both[:rows] if is_of_rows else both[rows:], term.own_shape)
