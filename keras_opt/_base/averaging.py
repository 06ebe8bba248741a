"""Puts an average into the variables, and the training weights back."""

from collections.abc import Callable, Mapping, Sequence
from typing import TypeAlias

import numpy as np

from keras_opt._backend import ops, tensors
from keras_opt._kernels.parameter import Parameter
from keras_opt._step.deferred_error import DeferredError
from keras_opt._types import Tensor, Variable

PARKED = "parked_"  # in a saved file, followed by the variable's number

# Each parameter with its average, which is None before the first sample.
Averages: TypeAlias = Sequence[tuple[Parameter, Tensor | None]]


class Average:
    """One optimizer's average. While it is shown, the training weights are parked here.

    It may stay shown after `fit`, or in a loaded model. Whatever the user then does to the
    variables, by training or by assigning, makes those the training weights.
    """

    def __init__(self, calls: Variable, values: Callable[[], Averages]) -> None:
        """`calls` is a counter that moves with every update."""
        self._calls, self._values = calls, values
        self._parked: list[Tensor | np.ndarray] | None = None
        self._parked_at = 0
        self.error = DeferredError(
            "averaged",
            RuntimeError,
            "A training step was taken inside `averaged()`, and was skipped: it would have trained "
            "the average. Leave the `with` block first, or call `assign_average()`.",
        )

    def is_shown(self) -> bool:
        if self._parked is not None and not self.error.forbids_steps:
            # Before the first sample, the training weights themselves are shown.
            is_untouched = tensors.fetch(self._calls) == self._parked_at and all(
                _holds(parameter, tensors.as_tensor(self._parked[i]) if value is None else value)
                for i, (parameter, value) in enumerate(self._values())
            )
            if not is_untouched:
                self._parked = None
        return self._parked is not None

    def show(self) -> bool:
        """Returns whether it had to."""
        if self.is_shown():
            return False
        values = self._values()
        self._parked = [tensors.copy(tensors.read(parameter.variable)) for parameter, _ in values]
        self._parked_at = tensors.fetch(self._calls)
        for parameter, value in values:
            if value is not None:
                tensors.assign(parameter.variable, ops.cast(value, parameter.dtype))
        return True

    def hide(self) -> None:
        if self.is_shown() and self._parked is not None:
            for (parameter, _), value in zip(self._values(), self._parked, strict=True):
                tensors.assign(parameter.variable, value)
        self._parked = None

    def keep(self) -> dict[int, Tensor]:
        """Makes the average the training weights. Returns them by the id of their variable."""
        self._parked = None
        kept = [(p, p.current() if value is None else value) for p, value in self._values()]
        for parameter, value in kept:
            parameter.assign(value)
        return {id(parameter.variable): value for parameter, value in kept}

    def parked_entries(self) -> dict[str, Tensor | np.ndarray]:
        parked = self._parked if self.is_shown() else None
        return {f"{PARKED}{i}": value for i, value in enumerate(parked or ())}

    def load_parked(self, entries: Mapping[str, Tensor | np.ndarray]) -> None:
        self._parked = [entries[f"{PARKED}{i}"] for i in range(len(entries))] or None
        if self._parked:
            self._parked_at = tensors.fetch(self._calls)


def _holds(parameter: Parameter, value: Tensor) -> bool:
    """A NaN in `value` counts as held, or a spoiled average would lose the training weights."""
    weights, rounded = tensors.read(parameter.variable), ops.cast(value, parameter.dtype)
    return not bool(ops.any((weights != rounded) & (rounded == rounded)))
