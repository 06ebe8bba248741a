"""Puts an average into the variables, and the training weights back."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any

from keras_opt import _keras
from keras_opt._backend import ops, tensors
from keras_opt._core import formats
from keras_opt._core.latch import Latch
from keras_opt._core.passes import Member
from keras_opt._core.state import PARKED
from keras_opt._keras import Tensor


class Average:
    """One level's average. While it is shown, the training weights are parked here.

    It may stay shown after `fit`, or in a loaded model. Whatever the user then does to the
    variables, by training or by assigning, makes those the training weights.
    """

    def __init__(
        self, level: _keras.Optimizer, values: Callable[[], Sequence[tuple[Member, Tensor | None]]]
    ) -> None:
        """`values` pairs each member with its average, which is None before the first sample."""
        self._level, self._values = level, values
        self._parked: list[Tensor] | None = None
        self._parked_at = 0
        self.latch = Latch(
            "averaged",
            RuntimeError,
            "A training step was taken inside `averaged()`, and was skipped: it would have trained "
            "the average. Leave the `with` block first, or call `assign_average()`.",
        )

    def _clock(self) -> int:
        return tensors.fetch(_keras.call_counter(self._level))

    def is_shown(self) -> bool:
        if self._parked is not None and not self.latch.is_armed:
            # Before the first sample, the training weights themselves are shown.
            is_untouched = self._clock() == self._parked_at and all(
                _shows(member, tensors.as_tensor(self._parked[i]) if value is None else value)
                for i, (member, value) in enumerate(self._values())
            )
            if not is_untouched:
                self._parked = None
        return self._parked is not None

    def show(self) -> bool:
        """Returns whether it had to."""
        if self.is_shown():
            return False
        values = self._values()
        self._parked = [tensors.copy(tensors.read(member.variable)) for member, _ in values]
        self._parked_at = self._clock()
        for member, value in values:
            if value is not None:
                tensors.assign(member.variable, ops.cast(value, member.dtype))
        return True

    def hide(self) -> None:
        if self.is_shown() and self._parked is not None:
            for (member, _), value in zip(self._values(), self._parked, strict=True):
                tensors.assign(member.variable, value)
        self._parked = None

    def keep(self) -> list[tuple[Member, Tensor]]:
        """Makes the average the training weights, and returns them."""
        self._parked = None
        kept = [(m, current(m) if value is None else value) for m, value in self._values()]
        for member, value in kept:
            for variable in member.weights:
                tensors.assign(variable, ops.cast(value, variable.dtype))
        return kept

    def parked_entries(self) -> dict[str, Tensor]:
        parked = self._parked if self.is_shown() else None
        return {f"{PARKED}{i}": value for i, value in enumerate(parked or ())}

    def load_parked(self, entries: Mapping[str, Any]) -> None:
        self._parked = [entries[f"{PARKED}{i}"] for i in range(len(entries))] or None
        if self._parked:
            self._parked_at = self._clock()


def current(member: Member) -> Tensor:
    """The weights that the next update would start from, widened."""
    weights = tensors.read(member.variable)
    if member.master is None:
        return ops.cast(weights, member.wide)
    return formats.checked_master(tensors.read(member.master), weights)


def _shows(member: Member, value: Tensor) -> bool:
    weights, rounded = tensors.read(member.variable), ops.cast(value, member.dtype)
    return not bool(ops.any((weights != rounded) & (rounded == rounded)))
