"""Builds, loads and finalizes an optimizer that is not ours, inside one of our wrappers."""

from collections.abc import Callable, Mapping, Sequence

import keras
import numpy as np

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
        master_for: Callable[[Variable], Variable | None],
    ) -> None:
        self.optimizer = optimizer
        self.overwritten = [v for v in variables if v.overwrite_with_gradient]
        trained = [v for v in variables if not v.overwrite_with_gradient]
        self.parameters = [
            Parameter(i, variable, master_for(variable)) for i, variable in enumerate(trained)
        ]
        if not optimizer.built:
            stand_ins = {id(p.variable): p.weights[-1] for p in self.parameters}
            with tensors.creating_state(None), keras.name_scope(optimizer.name):
                # Some copy what they train when they are built, as ScheduleFreeAdamW does.
                for parameter in (p for p in self.parameters if p.master is not None):
                    master = tensors.read(parameter.weights[-1])  # a checkpoint may have set it
                    tensors.assign(
                        parameter.weights[-1], ops.where(master == 0, parameter.current(), master)
                    )
                optimizer.build([stand_ins.get(id(v), v) for v in variables])
            optimizer.built = True

    def partition(self, enclosure: Enclosure) -> Partition:
        return Partition(self.optimizer, self.parameters, self.overwritten, enclosure)

    def finalize(self) -> None:
        optimizer = self.optimizer
        uses_ema = any(part.use_ema for part in (optimizer, *_keras.held_by(optimizer)))
        # With `use_ema` it overwrites the masters, and the change must reach the variables too.
        mastered = [p for p in self.parameters if p.master is not None and uses_ema]
        before = [tensors.copy(tensors.read(parameter.weights[-1])) for parameter in mastered]
        optimizer.finalize_variable_values(_keras.built_variables(optimizer))
        for parameter, old in zip(mastered, before, strict=True):
            new, weights = tensors.read(parameter.weights[-1]), tensors.read(parameter.variable)
            weights = ops.where(new == old, weights, ops.cast(new, parameter.dtype))
            tensors.assign(parameter.variable, weights)


def load_own(optimizer: KerasOptimizer, entries: Mapping[str, np.ndarray], whole: bool) -> None:
    """Loads a stock optimizer's numbered entries: all, or only its count and its rate.

    One of Keras's wrappers has the entries of the optimizers inside it too. They are left out,
    because those optimizers have their own part of the file.
    """
    own, is_wrapper = _keras.tracked_variables(optimizer), _keras.held_by(optimizer)
    was_built = len(entries) == len(optimizer.variables) or any(x.ndim for x in entries.values())
    for i, variable in enumerate(own if is_wrapper and was_built else own[:2]):
        if str(i) in entries and entries[str(i)].shape == tuple(variable.shape) == ():
            tensors.assign(variable, entries[str(i)])
    if whole and entries and not is_wrapper:
        optimizer.load_own_variables(dict(entries))
