"""Builds, loads and finalizes an optimizer that is not ours, inside one of our wrappers."""

import itertools
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any, TypeAlias

import keras

from keras_opt import _keras
from keras_opt._backend import checkpoints, ops, tensors
from keras_opt._kernels.parameter import Parameter
from keras_opt._step.plan import Enclosure, Partition
from keras_opt._types import KerasOptimizer, Variable

# Each stock optimizer's part of a file, by its id. Its entries are its variables, numbered.
Files: TypeAlias = Mapping[int, dict[str, Any]]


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
                # Some copy what they train when they are built, as ScheduleFreeAdamW does.
                for parameter in (p for p in self.parameters if p.master is not None):
                    master = tensors.read(parameter.master)  # a checkpoint may have set it
                    tensors.assign(
                        parameter.master, ops.where(master == 0, parameter.current(), master)
                    )
                optimizer.build([stand_ins.get(id(v), v) for v in variables])
            optimizer.built = True

    def track_in(self, wrapper: KerasOptimizer, name: str) -> None:
        with tensors.creating_state(None):
            for i, variable in enumerate(self.optimizer.variables):
                checkpoints.track(wrapper, f"{name}_{i}", variable)

    def has_order(self, places: Mapping[int, int | None]) -> bool:
        """Whether its variables are consecutive in a file. `places` has their indices, by id."""
        own = [places[id(parameter.variable)] for parameter in self.parameters]
        return None not in own and all(b == a + 1 for a, b in itertools.pairwise(own))  # type: ignore[operator]

    def misfit(self, files: Files) -> str | None:
        """The reason why the optimizer's own loading would fail halfway, or None."""
        for optimizer in with_inner(self.optimizer):
            entries, variables = files.get(id(optimizer), {}), optimizer.variables
            for i, variable in enumerate(variables if len(entries) == len(variables) else ()):
                if str(i) in entries and entries[str(i)].shape != tuple(variable.shape):
                    return f"'{variable.path}' has shape {entries[str(i)].shape} in the file"
        return None

    def load(self, files: Files) -> None:
        for optimizer in with_inner(self.optimizer):
            if entries := files.get(id(optimizer)):
                optimizer.load_own_variables(entries)

    def partition(self, enclosure: Enclosure) -> Partition:
        return Partition(self.optimizer, self.parameters, self.overwritten, enclosure)

    def finalize(self) -> None:
        optimizer = self.optimizer
        uses_ema = any(part.use_ema for part in getattr(optimizer, "optimizers", [optimizer]))
        # With `use_ema` it overwrites the masters, and the change must reach the variables too.
        mastered = [p for p in self.parameters if p.master is not None and uses_ema]
        before = [tensors.copy(tensors.read(parameter.master)) for parameter in mastered]
        optimizer.finalize_variable_values(_keras.built_variables(optimizer))
        for parameter, old in zip(mastered, before, strict=True):
            new, weights = tensors.read(parameter.master), tensors.read(parameter.variable)
            weights = ops.where(new == old, weights, ops.cast(new, parameter.dtype))
            tensors.assign(parameter.variable, weights)


def is_ours(optimizer: KerasOptimizer) -> bool:
    return hasattr(optimizer, "_kind")


def with_inner(optimizer: KerasOptimizer) -> Iterator[KerasOptimizer]:
    """`optimizer`, and all that it holds if it is one of Keras's wrappers."""
    yield optimizer
    for inner in _held_by_keras_wrapper(optimizer):
        for each in inner._nesting() if is_ours(inner) else [inner]:
            yield from with_inner(each)


def unwrapped(optimizer: KerasOptimizer) -> list[KerasOptimizer]:
    """`optimizer`, or those inside if it is one of Keras's wrappers."""
    held = _held_by_keras_wrapper(optimizer)
    return [each for inner in held for each in unwrapped(inner)] or [optimizer]


def _held_by_keras_wrapper(optimizer: KerasOptimizer) -> list[KerasOptimizer]:
    if is_ours(optimizer):
        return []
    held = [optimizer.inner_optimizer] if hasattr(optimizer, "inner_optimizer") else []
    return held or list(getattr(optimizer, "optimizers", []))


def load_count_and_rate(outermost: KerasOptimizer, files: Files) -> None:
    """Loads `iterations` and the learning rate: the first two entries, present before the build."""
    for optimizer in with_inner(outermost):
        entries = files.get(id(optimizer), {})
        for i, variable in enumerate(_keras.tracked_variables(optimizer)[:2]):
            if str(i) in entries and entries[str(i)].shape == tuple(variable.shape) == ():
                variable.assign(entries[str(i)])
                # The rest may be loaded only at the build, and must not undo a rate that the user
                # has set by then. So the entry now refers to the live variable.
                entries[str(i)] = variable
