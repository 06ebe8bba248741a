"""The order of a dataset's examples in each pass, and the room for ids that its batches need."""

import math
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import NamedTuple

import numpy as np

_CAPACITY_STEP = 64  # capacities are multiples of this, so that they divide evenly among devices
# A shuffled batch has room for the mean number of ids plus this many standard deviations.
_DEVIATIONS = 6
_SHUFFLES = 8  # attempts to draw an order in which every batch fits
ROWS_IN_A_WINDOW = 1 << 20


class Window(NamedTuple):
    """Parts that are in memory together, and are shuffled together."""

    parts: tuple[int, ...]
    start: int  # the position of its first example in the pass
    size: int


def windows_of(sizes: Sequence[int], seed: int | None, number: int) -> list[Window]:
    """Those of the pass with this `number`. With no seed, nothing is shuffled."""
    order = range(len(sizes)) if seed is None else _random(seed, number).permutation(len(sizes))
    windows: list[Window] = []
    for part in map(int, order):
        last = windows[-1] if windows else Window((), 0, 0)
        if seed is not None and windows and last.size + sizes[part] <= ROWS_IN_A_WINDOW:
            windows[-1] = Window((*last.parts, part), last.start, last.size + sizes[part])
        else:
            windows.append(Window((part,), last.start + last.size, sizes[part]))
    return windows


def _random(*entropy: int) -> np.random.Generator:
    return np.random.default_rng([len(entropy), *entropy])


def _draws(seed: int, number: int, window: Window) -> Iterator[np.ndarray]:
    return (
        _random(seed, number, window.start, k).permutation(window.size) for k in range(_SHUFFLES)
    )


def shuffled(
    seed: int, number: int, window: Window, fits: Callable[[np.ndarray], bool]
) -> np.ndarray:
    """Failing all attempts it is the first order of the first pass, which the room was made for."""
    found = next(filter(fits, _draws(seed, number, window)), None)
    return next(_draws(seed, 0, window)) if found is None else found


def first_order(seed: int | None, count: int) -> np.ndarray:
    return np.arange(count) if seed is None else next(_draws(seed, 0, Window((0,), 0, count)))


def batch_order(number: int, count: int) -> np.ndarray:
    return _random(number).permutation(count)


def edges(count: int, batch_size: int, batches: int) -> np.ndarray:
    """Where each batch starts, and the last ends. If there are too few, late ones are halved."""
    found = np.append(np.arange(0, count, batch_size), count)[: batches + 1]
    while len(found) <= batches:
        sizes = np.diff(found)
        k = len(sizes) - 1 - int(sizes[::-1].argmax())
        found = np.insert(found, k + 1, found[k] + sizes[k] // 2)
    return found


def ids_by_batch(lengths: np.ndarray, order: np.ndarray, batch_size: int) -> np.ndarray:
    return np.add.reduceat(lengths[order], np.arange(0, len(order), batch_size), dtype="int64")


def likely_most(lengths: np.ndarray, batch_size: int) -> float:
    spread = _DEVIATIONS * math.sqrt(batch_size) * lengths.std()
    return float(batch_size * lengths.mean() + spread + lengths.max())


def rounded_up(needed: Mapping[str, float]) -> dict[str, int]:
    return {
        name: max(math.ceil(x / _CAPACITY_STEP), 1) * _CAPACITY_STEP for name, x in needed.items()
    }
