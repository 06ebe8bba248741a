"""The step of a partition with a stock optimizer, which gets the gradients through its `apply`."""

from collections.abc import Sequence

from keras_opt import _keras
from keras_opt._backend import ops, sparse, stock, tensors
from keras_opt._backend.sparse_rows import Rows
from keras_opt._kernels.actions import Action, Blend
from keras_opt._kernels.parameter import Parameter
from keras_opt._kernels.reference import scaled
from keras_opt._kernels.rows import densified
from keras_opt._kernels.scalars import both, is_known, never, real, select, value_of
from keras_opt._kernels.update import Gradient, MasterUse
from keras_opt._step.counters import Counters
from keras_opt._step.partition_step import Measurement, PartitionStep, without_seeding
from keras_opt._step.plan import Partition
from keras_opt._types import KerasOptimizer, Scalar, Tensor, Variable


class KerasStep(PartitionStep):
    def __init__(
        self,
        partition: Partition,
        gradients: list[Gradient],
        counters: Counters,
        dtype: str,
        static_scale: float,
    ) -> None:
        super().__init__(partition, gradients, counters, dtype)
        self.stock, self.static_scale = partition.stock, static_scale
        (self.update,) = partition.updates

    def measurement(self) -> Measurement:
        """With accumulation, measures the mean of the optimizer's own sums and this gradient."""
        parts = _parts(self.stock)
        periods = {part.gradient_accumulation_steps for part in parts}
        if len(periods) > 1 or not (period := periods.pop()):
            return super().measurement()
        is_due = (value_of(_keras.call_counter(parts[0])) + 1) % period == 0
        if never(is_update := both(self.is_admitted, is_due)):
            return Measurement(None, 1.0, False)
        sums = {key: x for part in parts for key, x in _sums_of(part).items()}
        totals: list[Gradient] = []
        for gradient, parameter in zip(self.gradients, self.partition.parameters, strict=True):
            if gradient is not None:
                dense = densified(gradient, parameter) if isinstance(gradient, Rows) else gradient
                earlier = tensors.read(sums[id(parameter.weights[-1])])
                gradient = ops.cast(dense, self.dtype) * real(self.unscale, self.dtype)
                gradient += ops.cast(earlier, self.dtype)
            totals.append(gradient)
        if all(total is None for total in totals):
            return Measurement(None, 1.0, is_update)
        squares = self.passes.measure(self.partition.parameters, totals, self.dtype)
        return Measurement(squares, 1 / period, is_update)

    def begin(self) -> None:
        if never(self.is_admitted):
            return
        if self.partition.parameters:
            self._seed_copies_and_masters()
        before = self._updates_so_far()
        self._apply()
        # It may only have accumulated, or have skipped the step itself.
        self.is_update = self._updates_so_far() != before

    def update_early(self, actions: Sequence[Action]) -> None:
        """Does nothing: `begin` has already run the stock optimizer."""

    def finish(self, actions: Sequence[Action]) -> None:
        if not never(self.is_admitted) and self.partition.parameters:
            masters = MasterUse.TRUSTED if self.update.masters else MasterUse.NONE
            self._run_wrappers(self.update, without_seeding(actions), self.steps, masters)

    def _seed_copies_and_masters(self) -> None:
        variables = self.partition.variables
        ones = tensors.constant([1] * len(variables), "int32", tensors.read(variables[0]))
        self.steps = select(self.is_admitted, ones, 0)
        seeding = [
            Blend(seed=both(self.is_admitted, wrapper.needs_seed(self.counters)))
            if wrapper.action is Blend
            else wrapper.action()
            for wrapper in self.partition.wrappers
        ]
        self._run_wrappers(self.update, seeding, self.steps, self.update.masters)

    def _apply(self) -> None:
        pairs = [
            (self._true_gradient(gradient, parameter), parameter.weights[-1])
            for gradient, parameter in zip(self.gradients, self.partition.parameters, strict=True)
        ]
        pairs += zip(self.overwrites, self.partition.overwritten, strict=True)
        given = [(gradient, variable) for gradient, variable in pairs if gradient is not None]
        if not given:  # `apply` would raise, but one partition may well have no gradients
            calls = _keras.call_counter(_innermost(self.stock))
            tensors.write(calls, select(self.is_admitted, value_of(calls) + 1, value_of(calls)))
            return
        # MultiOptimizer insists on all its variables; the others warn about each None.
        passed = pairs if hasattr(self.stock, "optimizers") else given
        gradients, variables = [g for g, _ in passed], [v for _, v in passed]
        stock.apply(self.is_admitted, self.stock, gradients, variables)

    def _updates_so_far(self) -> Scalar:
        return sum(
            value_of(_keras.call_counter(part)) // (part.gradient_accumulation_steps or 1)
            for part in _parts(self.stock)
        )

    def _true_gradient(self, gradient: Gradient, parameter: Parameter) -> Gradient:
        if not isinstance(gradient, Rows):
            return None if gradient is None else self._true_values(gradient, parameter)
        rows = gradient._replace(values=self._true_values(gradient.values, parameter))
        if (kept_sparse := sparse.sparse_for_stock(rows, parameter.shape)) is not None:
            return kept_sparse
        return ops.cast(densified(rows, parameter), parameter.weights[-1].dtype)

    def _true_values(self, values: Tensor, parameter: Parameter) -> Tensor:
        factor = self.factors * self.static_scale  # `apply` divides by `static_scale` again
        if not (is_known(factor) and factor == 1):
            dtype = parameter.wide_dtype
            values = scaled(ops.cast(values, dtype), factor, dtype, self.update.may_shrink)
        return ops.cast(values, parameter.weights[-1].dtype)


def _sums_of(optimizer: KerasOptimizer) -> dict[int, Variable]:
    return _keras.stock_slots(optimizer, _keras.SUMS) if optimizer.built else {}


def _parts(stock: KerasOptimizer) -> list[KerasOptimizer]:
    """The optimizers in `stock` that count and accumulate: several, in a MultiOptimizer."""
    stock = _innermost(stock)
    return [_innermost(part) for part in getattr(stock, "optimizers", None) or [stock]]


def _innermost(stock: KerasOptimizer) -> KerasOptimizer:
    """The optimizer whose call counter advances. SparseDense's own counter does not."""
    inner = getattr(stock, "inner_optimizer", None) or getattr(stock, "dense", None)
    return stock if inner is None else _innermost(inner)
