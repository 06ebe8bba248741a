"""Swaps averaged weights into the model's variables, and the training weights back.

An average is "shown" while the variables hold it. The training weights are then "parked": set aside
in a copy until they are restored.
"""

import contextlib
import weakref
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import TypeAlias

import keras
import numpy as np

from keras_opt import _keras
from keras_opt._backend import ops, tensors
from keras_opt._kernels.parameter import Parameter
from keras_opt._step.deferred_error import DeferredError
from keras_opt._step.interrupts import uninterrupted
from keras_opt._types import Tensor, Variable

PARKED = "parked_"  # prefix of an entry in a saved file; the variable's index follows

# Each parameter's average, which is None before the first sample.
Averages: TypeAlias = Sequence[Tensor | None]
Values: TypeAlias = Tensor | np.ndarray

_all: "weakref.WeakSet[Average]" = weakref.WeakSet()


class Average:
    """One optimizer's average. While it is shown, the training weights are parked here.

    The average may stay shown after `fit`, or in a loaded model. If the user then changes the
    variables, by training or by assigning to them, their new values become the training weights.
    """

    def __init__(
        self,
        name: str,
        calls: Variable,
        parameters: Sequence[Parameter],
        values: Callable[[], Averages],
        warn_if_unsound: Callable[[], None],
        when_replaced: Callable[[list[Parameter]], None] | None,
    ) -> None:
        """`calls` advances with every update. `parameters` is filled when the optimizer is built.

        `when_replaced` is called with the parameters that the user overwrote while the average was
        shown, as `EarlyStopping` does. An average that is computed from the weights must then
        restart from the new values.
        """
        self.parameters, self._when_replaced = parameters, when_replaced
        self._calls, self._values, self._warn_if_unsound = calls, values, warn_if_unsound
        self._parked: list[Values | None] = []  # None for a variable whose average is itself
        self._parked_at: int | None = None
        # The model's normalization statistics as training left them, by the id of each.
        self._statistics: dict[int, tuple[Variable, Tensor]] = {}
        self.error = DeferredError(
            name,
            "averaged",
            RuntimeError,
            "A training step was taken inside `averaged()`, and was skipped: it would have trained "
            "the average. Leave the `with` block first, or call `assign_average()`.",
        )
        _all.add(self)

    def calls(self) -> int:
        """The optimizer's call count. The average changes only when this does."""
        return tensors.fetch(self._calls)

    def is_shown(self) -> bool:
        if self._parked and not self.error.forbids_steps and not self._is_untouched():
            if self._when_replaced and self._parked_at == tensors.fetch(self._calls):
                self._when_replaced(self._replaced())
            self._forget()
        return bool(self._parked)

    def _is_untouched(self) -> bool:
        if self._parked_at not in (None, tensors.fetch(self._calls)):
            return False
        # Before the first sample, the training weights themselves are shown.
        return all(
            _holds(parameter, tensors.as_tensor(parked) if value is None else value)
            for parameter, parked, value in zip(
                self.parameters, self._parked, self._values(), strict=True
            )
            if parked is not None
        )

    def _replaced(self) -> list[Parameter]:
        return [
            parameter
            for parameter, parked in zip(self.parameters, self._parked, strict=True)
            if parked is not None and not _holds(parameter, tensors.as_tensor(parked))
        ]

    def _forget(self) -> None:
        self._parked, self._parked_at, self._statistics = [], None, {}

    def show(self) -> bool:
        """Swaps the average in. Returns False if it was already shown."""
        if self.is_shown():
            return False
        self._warn_if_unsound()
        values = self._values()
        with uninterrupted():
            self._parked = [tensors.copy(tensors.read(p.variable)) for p in self.parameters]
            self._parked_at = tensors.fetch(self._calls)
            self._assign(values)
        return True

    def show_anew(self, except_for: Iterable[Parameter] = ()) -> None:
        """Writes the average to the variables again. The training weights must be parked."""
        left_out = {id(parameter.variable) for parameter in except_for}
        pairs = zip(self.parameters, self._values(), strict=True)
        self._assign([None if id(p.variable) in left_out else value for p, value in pairs])

    def _assign(self, values: Averages) -> None:
        for parameter, value in zip(self.parameters, values, strict=True):
            if value is not None:
                tensors.assign(parameter.variable, ops.cast(value, parameter.dtype))

    def park_statistics(self, variables: Iterable[Variable]) -> None:
        """Saves the values of `variables`, to restore them along with the training weights."""
        for variable in variables:
            if id(variable) not in self._statistics:
                self._statistics[id(variable)] = variable, tensors.copy(tensors.read(variable))

    def hide(self) -> None:
        with uninterrupted():
            if self.is_shown():
                weights = zip((p.variable for p in self.parameters), self._parked, strict=True)
                for variable, value in (*weights, *self._statistics.values()):
                    if value is not None:
                        tensors.assign(variable, value)
            self._forget()

    def keep(self) -> dict[int, Tensor]:
        """Makes the average the training weights. Returns them by the id of their variable."""
        self._warn_if_unsound()
        self.is_shown()  # called for its side effect: it drops stale parked weights
        values, kept = self._values(), {}
        self._forget()
        for parameter, value in zip(self.parameters, values, strict=True):
            kept[id(parameter.variable)] = parameter.current() if value is None else value
            parameter.assign(kept[id(parameter.variable)])
        return kept

    def training_weights(self, parameter: Parameter) -> Tensor:
        """The training weights of `parameter`, whether or not the average is shown."""
        parked = self._parked[parameter.index] if self._parked else None
        return parameter.current(None if parked is None else tensors.as_tensor(parked))

    def parked_weights(self) -> list[Values]:
        """The parked training weights, or an empty list if the average is not shown."""
        pairs = zip(self.parameters, self._parked, strict=True) if self.is_shown() else ()
        return [tensors.read(parameter.variable) if x is None else x for parameter, x in pairs]

    def parked_entries(self) -> dict[str, Values]:
        return {f"{PARKED}{i}": value for i, value in enumerate(self.parked_weights())}

    def load_parked(self, weights: Sequence[Values | None]) -> None:
        """Sets the parked weights from a file. `weights` is empty if no average was shown."""
        self._forget()
        self._parked = list(weights)

    def park(self, i: int, weights: Values) -> None:
        """Like `load_parked`, but for the parameter at index `i` only."""
        self._parked = self._parked or [None] * len(self.parameters)
        self._parked[i] = tensors.copy(tensors.as_tensor(weights))


@contextlib.contextmanager
def showing(averages: Sequence[Average], model: keras.Model | None) -> Iterator[None]:
    """Shows `averages` for the length of a block, in which no step may be taken."""
    before = [(average, average.is_shown(), average.error.forbids_steps) for average in averages]

    def leave() -> None:
        for average, was_shown, was_forbidden in before:
            if not was_shown:
                average.hide()
            average.error.forbid_steps(was_forbidden)

    try:
        try:
            for average in averages:
                if average.show():
                    average.park_statistics(_keras.statistics_of(model) if model else ())
                average.error.forbid_steps(True)
            yield
        finally:
            leave()
    except KeyboardInterrupt:  # Ctrl-C may have interrupted `leave` itself
        leave()
        raise


def shown_in(variables: Iterable[Variable]) -> list[Average]:
    """The averages that are currently shown in any of `variables`."""
    ids = set(map(id, variables))
    sharing = (a for a in list(_all) if any(id(p.variable) in ids for p in a.parameters))
    return [average for average in sharing if average.is_shown()]


def _holds(parameter: Parameter, value: Tensor) -> bool:
    """Whether the variable equals `value`, rounded to the variable's dtype.

    A NaN in `value` counts as equal. Otherwise an average with a NaN would look overwritten, and
    the parked training weights would be dropped.
    """
    weights, rounded = tensors.read(parameter.variable), ops.cast(value, parameter.dtype)
    return not bool(ops.any((weights != rounded) & (rounded == rounded)))
