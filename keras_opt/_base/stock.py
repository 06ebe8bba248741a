"""Builds and finalizes an optimizer that is not ours, inside one of our wrappers."""

from collections.abc import Callable, Sequence

import keras

from keras_opt import _keras
from keras_opt._backend import ops, tensors
from keras_opt._kernels.parameter import Parameter
from keras_opt._step.plan import Enclosure, Partition
from keras_opt._types import KerasOptimizer, Variable


class Stock:
    """A stock optimizer and its variables. It trains the master of a variable that has one."""

    def __init__(
        self,
        optimizer: KerasOptimizer,
        variables: Sequence[Variable],
        master_for: Callable[[Variable, KerasOptimizer], Variable | None] | None,
    ) -> None:
        self.optimizer = optimizer
        self.overwritten = [v for v in variables if v.overwrite_with_gradient]
        trained = [v for v in variables if not v.overwrite_with_gradient]
        self.parameters = [
            Parameter(i, variable, master_for(variable, optimizer) if master_for else None)
            for i, variable in enumerate(trained)
        ]
        if not optimizer.built:
            stand_ins = {id(p.variable): p.weights[-1] for p in self.parameters}
            with tensors.creating_state(None), keras.name_scope(optimizer.name):
                optimizer.build([stand_ins.get(id(v), v) for v in variables])
            optimizer.built = True

    def partition(self, enclosure: Enclosure) -> Partition:
        return Partition(self.optimizer, self.parameters, self.overwritten, enclosure)

    def finalize(self) -> None:
        optimizer = self.optimizer
        uses_ema = any(part.use_ema for part in getattr(optimizer, "optimizers", [optimizer]))
        # With `use_ema` it overwrites what it trains, and a master must pass that on.
        mastered = [p for p in self.parameters if p.master is not None and uses_ema]
        before = [tensors.copy(tensors.read(parameter.master)) for parameter in mastered]
        optimizer.finalize_variable_values(_keras.built_variables(optimizer))
        for parameter, old in zip(mastered, before, strict=True):
            new, weights = tensors.read(parameter.master), tensors.read(parameter.variable)
            weights = ops.where(new == old, weights, ops.cast(new, parameter.dtype))
            tensors.assign(parameter.variable, weights)
