"""Copies of the weights, and how they follow weights that are written from outside.

A write is only noted at first. The next use of the optimizer looks at the net change, so weights
that are swapped and swapped back, or restored together with their copies, restart nothing.
"""

import dataclasses
import enum
import functools
import operator
from collections.abc import Callable, Sequence
from typing import NamedTuple

from keras_opt._backend import ops, tensors
from keras_opt._kernels.parameter import Parameter
from keras_opt._kernels.sharded.state import held
from keras_opt._state import chunks, watch
from keras_opt._types import Scalar, Tensor, Variable


@dataclasses.dataclass(frozen=True)
class Copy:
    """Declares that a role is a copy of the weights.

    Restarting, loading, resizing and counting it all follow from that.
    """

    category: str = "averages"  # in the memory report
    # Whether training pulls the weights toward it. If so, it must follow `assign_average`.
    pulls_weights: bool = False
    samples: Callable[[], int] = lambda: 1  # it holds the sum of this many values of the weights
    follows_writes: bool = True


class _Watched(NamedTuple):
    parameter: Parameter
    copies: Sequence[tuple[Variable, Copy]]


class _Since(enum.Enum):
    """What has been assigned, of a variable and its copies, since the last step."""

    WEIGHTS = enum.auto()
    COPIES = enum.auto()
    BOTH = enum.auto()  # a restore by hand
    BOTH_THEN_WEIGHTS = enum.auto()  # a write after a restore, or a restore after a write


class Writes:
    """One optimizer's notes of writes. All keys are ids of the model's variables."""

    def __init__(self, calls: Variable, on_write: Callable[[], None]) -> None:
        self._calls, self._on_write = calls, on_write
        self._watched: dict[int, _Watched] = {}
        self._owner_of_copy: dict[int, int] = {}
        self._since: dict[int, _Since] = {}
        self.old: dict[int, Tensor | None] = {}  # the values before the writes, if they are known
        self._last_followed: dict[int, int] = {}  # the count of calls at that time
        self._at_rest: tuple[int, dict[int, str]] | None = None
        self.are_from_a_load = False  # which may yet bring the copies, or be refused

    def watch(self, parameter: Parameter, copies: Sequence[tuple[Variable, Copy]]) -> None:
        key, first = id(parameter.variable), held(copies[0][0])
        self._watched[key], self._owner_of_copy[id(first)] = _Watched(parameter, copies), key
        watch.add_listener(parameter.variable, self)
        watch.add_listener(first, self)

    def _is_live(self, variable: Variable) -> bool:
        """False before the first step, and while a stateless loop has taken the values away."""
        has_values = tensors.has_value(variable) and tensors.has_value(self._calls)
        return has_values and bool(tensors.fetch(self._calls))

    def needs_old_value(self, variable: Variable) -> bool:
        key = id(variable)
        is_first = key in self._watched and key not in self.old
        return is_first and self._since.get(key) is not _Since.COPIES and self._is_live(variable)

    def note_assigned(self, variable: Variable, old: Tensor | None) -> None:
        if (key := id(variable)) in self._owner_of_copy:
            return self.note_copies_assigned(self._owner_of_copy[key])
        if (since := self._since.get(key)) is _Since.COPIES:
            self._since[key] = _Since.BOTH
            return None
        is_after_both = since in (_Since.BOTH, _Since.BOTH_THEN_WEIGHTS)
        self._since[key] = _Since.BOTH_THEN_WEIGHTS if is_after_both else _Since.WEIGHTS
        if key not in self.old and self._is_live(variable):
            self.old[key] = old
        return self._on_write()

    def note_copies_assigned(self, key: int) -> None:
        has_weights = self._since.get(key) in (_Since.WEIGHTS, _Since.BOTH_THEN_WEIGHTS)
        self._since[key] = _Since.BOTH if has_weights else _Since.COPIES
        self.old.pop(key, None)

    def is_restored(self, variable: Variable) -> bool:
        return self._since.get(id(variable)) is _Since.BOTH

    def forget(self, variable: Variable) -> None:
        self._since.pop(id(variable), None)
        self.old.pop(id(variable), None)

    def clear(self) -> None:
        """The copies fit the weights as they are."""
        self._since, self.old, self._at_rest, self.are_from_a_load = {}, {}, None, False

    # A framework's own way to write, such as torch's `load_state_dict`, passes `assign` by.

    def rest(self) -> None:
        """Records the weights as a run leaves them."""
        self.clear()
        self._at_rest = self._checksums() if self._watched else None

    def _checksums(self) -> tuple[int, dict[int, str]]:
        own = self._watched.items()
        checksums = {key: chunks.fingerprint(x.parameter.variable, most=1) for key, x in own}
        return tensors.fetch(self._calls), checksums

    def look_for_unseen(self) -> None:
        if self._at_rest:
            (calls, then), self._at_rest = self._at_rest, self._checksums()
            changed = (key for key, now in self._at_rest[1].items() if now != then[key])
            if calls == self._at_rest[0]:
                self.old |= {key: None for key in changed if key not in self._since}

    @tensors.step_function
    def follow(self) -> None:
        """Restarts the copies of the elements that were given new values."""
        noted, self.old = self.old, {}
        for key, old in noted.items():
            parameter, copies = self._watched[key]
            samples = [copy.samples() for _, copy in copies]
            if not (sum(samples) and tensors.has_value(copies[0][0])):
                continue
            new, values = parameter.current(), [tensors.read(variable) for variable, _ in copies]
            is_new: Tensor | None = None
            if old is not None:
                old = ops.cast(old, parameter.wide_dtype)
                write = ops.cast(tensors.read(parameter.variable), parameter.wide_dtype) - old
                lag = functools.reduce(operator.add, values) / sum(samples) - old
                is_unsure = self._since.get(key) is _Since.BOTH_THEN_WEIGHTS
                if is_unsure and _norm(lag - write) <= 2 * _norm(lag):
                    continue  # they fit the copies about as well as the old weights did
                calls = tensors.fetch(self._calls)
                is_habit, self._last_followed[key] = (
                    self._last_followed.get(key) == calls - 1,
                    calls,
                )
                is_new = _are_replaced(write, lag, copies[0][1].pulls_weights, is_habit)
            with watch.own_writes:
                for (variable, _), value, n in zip(copies, values, samples, strict=True):
                    start = new * n if is_new is None else ops.where(is_new, new * n, value)
                    tensors.assign(variable, start)


def _norm(x: Tensor) -> float:
    return float(ops.sum_of_squares(x)) ** 0.5


def _count(flags: Tensor) -> float:
    return float(ops.sum(ops.cast(flags, "float32")))


def _are_replaced(write: Tensor, lag: Tensor, pulls_weights: bool, is_habit: bool) -> Tensor:
    """Which elements `write` has replaced, and not just adjusted as clipping after a batch does.

    `lag` is how far the copy was from the weights. `is_habit` says that the step before was
    followed by a write too. Each comparison counts a NaN as replaced.
    """
    limit: Scalar = 0.0
    usual = _norm(lag)
    # A pinned weight is written away from a copy that would go on pulling it past its limit.
    is_pinned = pulls_weights and not bool(ops.any(write * lag > 0))
    if _norm(write) <= usual / 2 and not is_pinned:
        limit = 3 * usual / max(_count(lag != 0), 1) ** 0.5
    elif is_habit and not is_pinned and _count(write != 0) < 0.9 * _count(lag != 0):
        limit = abs(lag) / 2  # heavy clipping also grazes elements whose average is sound
    return ~(abs(write) <= limit)
