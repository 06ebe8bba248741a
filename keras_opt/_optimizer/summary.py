"""The table that `optimizer.summary()` prints."""

import collections
import math
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from keras_opt import _keras
from keras_opt._arguments.schedules import is_schedule
from keras_opt._kernels.parameter import Parameter
from keras_opt._step.plan import Plan
from keras_opt._types import KerasOptimizer

_HEADINGS = "rule", "rate", "decay", "state", "bytes", "path", "variables"
_MOST_NAMES = 12


class Treatment(NamedTuple):
    rule: str
    rate: str
    decay: str
    state: str
    options: Mapping[str, Any] = {}  # any other options that groups have set

    def cells(self) -> tuple[str, ...]:
        shown = {
            name: type(x).__name__ if is_schedule(x) else x for name, x in self.options.items()
        }
        options = ", ".join(f"{name}={value}" for name, value in sorted(shown.items()))
        return f"{self.rule}({options})" if options else self.rule, *self[1:4]


def number(value: float, is_scheduled: bool = False) -> str:
    return f"{value:.3g}" + " (scheduled)" * is_scheduled


def _of_stock(optimizer: KerasOptimizer, parameter: Parameter) -> Treatment:
    rate = getattr(optimizer, "learning_rate", math.nan)
    decay = optimizer.weight_decay if _keras.decays(optimizer, parameter.variable) else None
    return Treatment(type(optimizer).__name__, number(float(rate)), number(decay or 0), "its own")


def text(plan: Plan, optimizers: Sequence[KerasOptimizer]) -> str:
    """`optimizers` are ours in the nesting. The bytes include the wrappers' copies."""
    sizes: collections.Counter[int] = collections.Counter()
    for entry in (entry for each in optimizers for entry in each._state.entries.values()):
        variable = entry.variable
        sizes[id(entry.owner)] += math.prod(variable.shape) * np.dtype(variable.dtype).itemsize
    rules = {
        id(p): each for each in optimizers if not each._inner() for p in each._state.parameters
    }
    alike: dict[tuple[str, ...], list[Parameter]] = collections.defaultdict(list)
    plan.choose_paths()
    for partition in plan.partitions:
        path = f"fused: {partition.path.name}" if partition.path else "keras.ops"
        for p in partition.parameters:
            own = rules[id(p)]._treatment_of(p) if partition.rule else _of_stock(partition.stock, p)
            alike[(*own.cells(), path if partition.rule else "stock Keras")].append(p)

    rows: list[tuple[str, ...]] = [_HEADINGS]
    for (*cells, path), parameters in alike.items():
        size = sum(sizes[id(parameter.variable)] for parameter in parameters)
        count = f"{len(parameters)}, of size {sum(p.size for p in parameters):,}:"
        rows.append((*cells, f"{size:,}", path, count))
        rows += (("",) * 6 + (f"  {name}",) for name in _names(parameters))
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    lines = ["  ".join(map(str.ljust, row, widths)).rstrip() for row in rows]
    title = "Optimizer: " + ", ".join(each._kind for each in optimizers)
    rule = "-" * max(map(len, lines))
    return "\n".join([title, lines[0], rule, *lines[1:], rule, f"State: {sizes.total():,} bytes"])


def _names(parameters: Sequence[Parameter]) -> list[str]:
    names = [parameter.variable.path for parameter in parameters]
    if len(names) <= _MOST_NAMES:
        return names
    return [*names[: _MOST_NAMES - 4], f"... {len(names) - _MOST_NAMES + 1} more", *names[-3:]]
