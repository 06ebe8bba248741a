"""The errors and warnings for an id outside its table, and for lengths that do not fit."""

import contextlib
import warnings
from collections.abc import Iterator, Sequence
from typing import NamedTuple

_held: list[list[str]] = []  # for each call of `fit` or the like that is under way


class Check(NamedTuple):
    """One check of a lookup: ids against a table's `rows`, or bag lengths if `rows` is None."""

    name: str
    rows: int | None = None

    def message(self, received: int | None = None) -> str:
        is_known = received is not None and abs(received) != 2**31 - 1  # kernels clamp it to that
        if self.rows is None:
            return (
                f"{f'The length {received}' if is_known else 'A length'} does not fit the Bags of "
                f"'{self.name}'. No length may be negative, and together they may not exceed the "
                "number of values."
            )
        return (
            f"{f'Id {received}' if is_known else 'An id'} is out of range for '{self.name}', which "
            f"has {self.rows} rows. Ids must lie in [0, {self.rows}): map the others into it, or "
            "make the table larger."
        )

    def warn(self, received: int | None = None) -> None:
        """For a step that could not raise. Inside `held_back`, it is kept for an error instead."""
        outcome = "looked up zeros and changed no row for it"
        if self.rows is None:
            outcome = "took a negative length as 0, and cut the bags off where the values end"
        message = f"{self.message(received)} The step could not raise, so it {outcome}."
        if _held:
            _held[-1].append(message)
        else:
            warnings.warn(message, RuntimeWarning, stacklevel=2)


@contextlib.contextmanager
def held_back() -> Iterator[None]:
    _held.append([])
    try:
        yield
    finally:
        _held.pop()


def raise_held() -> None:
    if messages := [message for own in _held for message in own]:
        for own in _held:
            own.clear()
        raise ValueError(messages[0])


def raise_problem(problem: Sequence[int], checks: Sequence[Check]) -> None:
    """Raises if a check failed. `problem` is its 1-based number (0 for none) and the bad value."""
    number, value = problem
    if number:
        raise ValueError(checks[number - 1].message(value))


def check_id_range(lowest: int, highest: int, table: str, rows: int) -> None:
    if lowest < 0 or highest >= rows:
        raise ValueError(Check(table, rows).message(int(lowest if lowest < 0 else highest)))
