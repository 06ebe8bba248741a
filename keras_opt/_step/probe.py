"""How `Monitor` gets each gradient's norm out of a compiled step, in the steps that it samples."""

from collections.abc import Callable, Sequence

from keras_opt import _backend
from keras_opt._backend import ops, tensors
from keras_opt._kernels.scalars import both, never, select, value_of
from keras_opt._step import norms
from keras_opt._types import Flag, Scalar, Tensor, Variable

UNMEASURED = -1.0

# A partition's sums of squares, the factor that unscales them, and whether the call is an update.
Measure = Callable[[], tuple[Tensor | None, Scalar, Flag]]


class Probe:
    """Its variables are in no file. `new_variable` takes a name, a shape and a dtype."""

    def __init__(self, new_variable: Callable[[str, tuple[int, ...], str], Variable]) -> None:
        self._new_variable = new_variable
        self._is_on = new_variable("is_sampling", (), "int32")
        # For each partition, the variables that it trains and the norms of their gradients.
        self._norms: list[tuple[Sequence[Variable], Variable]] = []
        self.is_in_fit = self.is_switched_on = False

    @property
    def stateless_variables(self) -> list[Variable]:
        """A stateless step can change only `optimizer.variables`, so those include these."""
        is_needed = self.is_in_fit and _backend.FIT_IS_STATELESS
        return [self._is_on, *(found for _, found in self._norms)] if is_needed else []

    def cover(self, trained: Sequence[Sequence[Variable]]) -> None:
        if not self._norms:
            self._norms = [
                (own, self._new_variable(f"gradient_norms_{k}", (len(own),), "float32"))
                for k, own in enumerate(trained)
            ]
            self._clear()

    def _clear(self) -> None:
        for own, found in self._norms:
            tensors.assign(found, tensors.as_tensor([UNMEASURED] * len(own)))

    def norms(self) -> dict[int, float]:
        """Those of the last update since it was switched on, by the variable's id."""
        return {
            id(variable): norm
            for own, found in self._norms
            for variable, norm in zip(own, tensors.fetch(found), strict=True)
            if norm != UNMEASURED
        }

    def switch(self, is_on: bool) -> None:
        tensors.assign(self._is_on, int(is_on))
        self.is_switched_on = is_on
        self._clear()

    def record(self, k: int, is_update: Flag, measure: Measure) -> None:
        """Called in each step, for the `k`th partition."""
        own, target = self._norms[k]
        is_reachable = self.is_in_fit or not _backend.FIT_IS_STATELESS
        if not (own and is_reachable) or never(is_update):
            return

        def write() -> None:
            squares, unscale, is_complete = measure()
            if squares is not None:
                found = norms.norm(norms.Squares(squares[0], squares[1])) * unscale
                found = ops.cast(found, "float32")
                tensors.write(target, select(is_complete, found, tensors.read(target)))

        # An eager step knows without asking the device, which would make it wait.
        is_on = (
            self.is_switched_on
            if not tensors.is_traced(tensors.read(target))
            else both(value_of(self._is_on) > 0, is_update)
        )
        tensors.when(is_on, [target], write)
