"""Swaps averaged weights into the model's variables, and keeps a backup of the training weights."""

import contextlib
import weakref
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from typing import TypeAlias

import numpy as np

from keras_opt._backend import ops, tensors
from keras_opt._kernels.parameter import Parameter
from keras_opt._state import watch
from keras_opt._state.chunks import fingerprint
from keras_opt._step.deferred_error import DeferredError
from keras_opt._step.interrupts import uninterrupted
from keras_opt._types import Tensor, Variable

Averages: TypeAlias = Mapping[int, Tensor]  # by the id of each variable that has had a sample
Values: TypeAlias = Tensor | np.ndarray

_all: "weakref.WeakSet[Average]" = weakref.WeakSet()


class Average:
    """One optimizer's average.

    It may stay swapped in after `fit`, or in a loaded model. A variable that is written to in that
    time keeps what was written, and its backup is dropped.
    """

    def __init__(
        self,
        name: str,
        calls: Variable,
        parameters: Sequence[Parameter],
        values: Callable[[], Averages],
        on_swap: Callable[[], None],
    ) -> None:
        """`calls` advances with every update. The optimizer's build fills `parameters`."""
        self.parameters, self._calls, self.values = parameters, calls, values
        self._on_swap = on_swap
        self.backups: dict[int, Values] = {}  # the training weights, by the parameter's position
        # The normalization statistics as training left them, by the id of each.
        self._statistics: dict[int, tuple[Variable, Tensor]] = {}
        # What the counter and the variables held when it was left swapped in.
        self._left_at: tuple[int, dict[int, str]] | None = None
        self.is_brief = False
        self.error = DeferredError(
            name,
            "averaged",
            RuntimeError,
            "A training step was taken inside `averaged()`, and was skipped: it would have trained "
            "the average. Leave the `with` block first, or call `assign_average()`.",
        )
        _all.add(self)

    def set_backups(self, backups: Mapping[int, Values]) -> None:
        """Records that the variables hold the average, or with no `backups` that they do not."""
        self.backups, self._statistics = dict(backups), {}
        self._left_at, self.is_brief = None, False
        self._on_swap()

    def overwritten(self) -> list[Parameter]:
        """Drops the backups of the variables that were written to, and returns their parameters.

        The first call after a swap only records what the variables hold.
        """
        if not self.backups or self.is_brief:
            return []
        calls = tensors.fetch(self._calls)
        now = {i: fingerprint(self.parameters[i].variable) for i in self.backups}
        (calls_then, then), self._left_at = self._left_at or (calls, now), (calls, now)
        if calls != calls_then:  # a step that was compiled earlier has gone on from the average
            self.set_backups({})
        written = [i for i in self.backups if now[i] != then[i]]
        for i in written:
            del self.backups[i]
            self._statistics = {}
        return [self.parameters[i] for i in written]

    def _allowed_values(self) -> Averages:
        """A mean of weights that obey a constraint, such as a unit norm, need not obey it."""
        values = dict(self.values())
        for variable in (parameter.variable for parameter in self.parameters):
            if variable.constraint is not None and id(variable) in values:
                values[id(variable)] = variable.constraint(values[id(variable)])
        return values

    def swap_in(self, is_brief: bool = False) -> bool:
        """Returns False if it was swapped in already. A brief swap does not watch for writes."""
        if self.backups:
            return False
        values = self._allowed_values()
        with uninterrupted(), watch.own_writes:
            weights = (tensors.copy(tensors.read(p.variable)) for p in self.parameters)
            self.set_backups(dict(enumerate(weights)))
            self.is_brief = is_brief
            for parameter in (each for each in self.parameters if id(each.variable) in values):
                value = values[id(parameter.variable)]
                tensors.assign(parameter.variable, ops.cast(value, parameter.dtype))
        self.overwritten()
        return True

    def back_up_statistics(self, variables: Iterable[Variable]) -> None:
        for variable in (each for each in variables if id(each) not in self._statistics):
            self._statistics[id(variable)] = variable, tensors.copy(tensors.read(variable))

    def swap_out(self) -> None:
        weights = [(self.parameters[i].variable, value) for i, value in self.backups.items()]
        with uninterrupted(), watch.own_writes:
            for variable, value in (*weights, *self._statistics.values()):
                tensors.assign(variable, value)
                watch.note_undone(variable)
            self.set_backups({})

    def keep(self) -> None:
        """Makes the average the training weights."""
        values = self._allowed_values()
        self.set_backups({})
        with watch.own_writes:
            for parameter in self.parameters:
                parameter.assign(values.get(id(parameter.variable), parameter.current()))

    def training_weights(self, parameter: Parameter) -> Tensor:
        """The training weights of a rule's `parameter`, even while the average is swapped in."""
        backup = self.backups.get(parameter.index)
        return parameter.current(None if backup is None else tensors.as_tensor(backup))


@contextlib.contextmanager
def swapped_in(averages: Sequence[Average], statistics: Sequence[Variable]) -> Iterator[None]:
    """Swaps `averages` in for the length of a block, in which no step may be taken."""
    before = [(each, bool(each.backups), each.error.forbids_steps) for each in averages]

    def leave() -> None:
        for average, was_swapped_in, was_forbidden in before:
            if not was_swapped_in:
                average.swap_out()
            average.error.forbid_steps(was_forbidden)

    try:
        try:
            for average in averages:
                if average.swap_in(is_brief=True):
                    average.back_up_statistics(statistics)
                average.error.forbid_steps(True)
            yield
        finally:
            leave()
    except KeyboardInterrupt:  # Ctrl-C may have interrupted `leave` itself
        leave()
        raise


def swapped_into(variables: Iterable[Variable]) -> list[Average]:
    ids = set(map(id, variables))
    swapped = (each for each in list(_all) if each.backups)
    return [each for each in swapped if any(id(p.variable) in ids for p in each.parameters)]
