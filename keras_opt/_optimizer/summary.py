"""The table that `optimizer.summary()` prints."""

import collections
import math
from collections.abc import Sequence

from keras_opt import _keras
from keras_opt._arguments.matching import FROM_LAYERS
from keras_opt._backend import backward
from keras_opt._kernels.parameter import Parameter
from keras_opt._optimizer.nesting import Nesting, size_of
from keras_opt._optimizer.settings import Settings, settings_of
from keras_opt._step.plan import Partition
from keras_opt._step.release import values_at_once
from keras_opt._types import KerasOptimizer

_HEADINGS = "rule", "rate", "decay", "state", "bytes", "path", "variables"
_MOST_NAMES = 12
_SHOWN_ELSEWHERE = {"learning_rate_scale", "weight_decay", "state_dtype", FROM_LAYERS}


def _number(value: float, is_scheduled: bool = False) -> str:
    return f"{value:.3g}" + " (scheduled)" * is_scheduled


def _cells_of_rule(kind: str, settings: Settings, parameter: Parameter) -> tuple[str, ...]:
    rate, scale, decay = settings.rate, settings.rate_scale, settings.values["weight_decay"]
    shown_rate = _number(rate * scale)
    if "learning_rate" in settings.scheduled:  # a warm-up starts at 0, which would hide the scale
        shown_rate = f"{_number(scale)} x " * (scale != 1) + _number(rate, True)
    names = sorted(settings.grouped - _SHOWN_ELSEWHERE)
    options = ", ".join(
        f"{name}={_number(value, True) if name in settings.scheduled else value}"
        for name, value in ((name, settings.values[name]) for name in names)
    )
    small = [slot.values.dtype for slot in parameter.slots if slot.is_small]
    state = next(iter(small), parameter.wide_dtype if parameter.all_slots else "none")
    return (
        kind
        + f"({options})" * bool(options)
        + f": {settings.treatment}" * bool(settings.treatment),
        shown_rate,
        _number(decay, "weight_decay" in settings.scheduled),
        state + (", sharded" if parameter.sharding else ""),
    )


def _cells_of_stock(optimizer: KerasOptimizer, parameter: Parameter) -> tuple[str, ...]:
    rate = getattr(optimizer, "learning_rate", math.nan)
    decay = optimizer.weight_decay if _keras.decays(optimizer, parameter.variable) else None
    return type(optimizer).__name__, _number(float(rate)), _number(decay or 0), "its own"


def text(nesting: Nesting) -> str:
    """A row's bytes include the wrappers' copies. The line below the table is `memory_report`."""
    plan = nesting.plan()
    plan.choose_paths()
    by_owner: collections.Counter[int] = collections.Counter()
    by_category: collections.Counter[str] = collections.Counter()
    for (category, owner), size in nesting.sizes().items():
        by_owner[owner] += size
        by_category[category] += size
    of_rules = {
        id(parameter): _cells_of_rule(state.kind, settings, parameter)
        for state in nesting.levels
        if state.matcher
        for parameter, settings in zip(state.parameters, settings_of(state), strict=True)
    }
    alike: dict[tuple[str, ...], list[Parameter]] = collections.defaultdict(list)
    for partition in plan.partitions:
        path = f"fused: {partition.path.name}" if partition.path else "keras.ops"
        for p in partition.parameters:
            own = of_rules[id(p)] if partition.rule else _cells_of_stock(partition.stock, p)
            alike[(*own, path if partition.rule else "stock Keras")].append(p)

    rows: list[tuple[str, ...]] = [_HEADINGS]
    for (*cells, path), parameters in alike.items():
        size = sum(by_owner[id(parameter.variable)] for parameter in parameters)
        count = f"{len(parameters)}, of size {sum(p.size for p in parameters):,}:"
        rows.append((*cells, f"{size:,}", path, count))
        rows += (("",) * 6 + (f"  {name}",) for name in _names(parameters))
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    lines = ["  ".join(map(str.ljust, row, widths)).rstrip() for row in rows]
    title = "Optimizer: " + ", ".join(state.kind for state in nesting.levels)
    parts = ", ".join(f"{category} {size:,}" for category, size in by_category.most_common())
    rule, total = "-" * max(map(len, lines)), f"State: {by_category.total():,} bytes ({parts})"
    peak = _peak(nesting, by_category.total())
    return "\n".join([title, lines[0], rule, *lines[1:], rule, total, peak])


def _peak(nesting: Nesting, state: int) -> str:
    plan, model = nesting.plan(), nesting.levels[0].model()
    weights = sum(
        map(
            size_of,
            {id(v): v for v in (*plan.variables, *(model.weights if model else ()))}.values(),
        )
    )
    gradients = sum(map(_gradients_at_once, plan.partitions))
    return (
        f"Expected peak: {weights + gradients + state:,} bytes (weights {weights:,}, gradients "
        f"{gradients:,}, state {state:,}), and the activations and temporaries"
    )


def _gradients_at_once(partition: Partition) -> int:
    """A compiler may free some early, but need not. A table's rows count among the activations."""
    sizes, rule = [size_of(variable) for variable in partition.variables], partition.rule
    if rule and rule.is_row_wise:
        return 0
    if not (rule and rule.releases and backward and sizes):
        return sum(sizes)
    widest = max(
        size // max(p.size, 1) for size, p in zip(sizes, partition.parameters, strict=True)
    )
    return min(sum(sizes), max(sizes) + widest * values_at_once(partition))


def _names(parameters: Sequence[Parameter]) -> list[str]:
    names = [parameter.variable.path for parameter in parameters]
    if len(names) <= _MOST_NAMES:
        return names
    return [*names[: _MOST_NAMES - 4], f"... {len(names) - _MOST_NAMES + 1} more", *names[-3:]]
