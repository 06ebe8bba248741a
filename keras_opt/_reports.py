"""Which path the rules take, and what their state costs."""

import collections
import math
import re
from typing import Any

import keras
import numpy as np

from keras_opt import _backend, _keras
from keras_opt._backend import kernels, native
from keras_opt._backend.common import SPREAD
from keras_opt._core.optimizer import Level, parts_of
from keras_opt._core.rule import Rule
from keras_opt._core.scalars import dtype_of


def kernel_report() -> str:
    """Says which path each rule takes on this backend and device, and why.

    `python -m keras_opt` prints it.

    >>> "FusedAdam: " in ko.kernel_report()
    True
    """
    choice = kernels.choose([keras.Variable(0.0)])
    if choice.route:
        details = "" if choice.route.needs_check else f", {kernels.instruction_set}"
        path = f"fused ({choice.route.name}{details})"
    else:
        path = f"keras.ops ({'; '.join(choice.reasons)})"
    lines = [f"Backend {_backend.NAME} on {native.device()}, KERAS_OPT_KERNELS={kernels.mode}"]
    lines += [f"{name}: {path}" for name in sorted(_rule_names(Rule))]
    if choice.route:
        lines += [f"Passed over: {reason}" for reason in choice.reasons]
        for case in dict.fromkeys([SPREAD.reason, *kernels.obstacles_met]):
            has_happened = " (met in this process)" if case in kernels.obstacles_met else ""
            lines.append(f"Left to keras.ops: {case}{has_happened}")
    return "\n".join(lines)


def _rule_names(base: Any) -> set[str]:
    own = {base._kind} if hasattr(base, "_kind") else set()
    return own.union(*map(_rule_names, base.__subclasses__()))


def memory_report(optimizer: _keras.Optimizer) -> dict[str, int]:
    """The bytes that a built optimizer holds, by kind of state. They add up to all of it.

    >>> optimizer = ko.ExponentialAverage(ko.FusedAdam())
    >>> optimizer.build([keras.Variable(np.zeros(100, "float32"))])
    >>> report = ko.memory_report(optimizer)
    >>> report["moments"], report["averages"]
    (800, 400)

    Args:
        optimizer: Any Keras optimizer, once it is built.
    """
    if not isinstance(optimizer, keras.optimizers.Optimizer) or not optimizer.built:
        raise ValueError(
            "`optimizer` must be a built optimizer: it holds no state before that. "
            "Call `optimizer.build(model.trainable_variables)` first."
        )
    levels: list[Level] = [level for part in parts_of(optimizer) for level in part._levels()]
    kinds = {
        id(variable): _KINDS.get(re.sub(r"_\d+$", "", name), "counters")
        for level in levels
        for name, variable in level._parts.store.variables.items()
    }
    report: dict[str, int] = collections.Counter()
    for variable in optimizer.variables:
        kind = kinds.get(id(variable), "stock optimizer" if variable.ndim else "counters")
        report[kind] += _size(variable)
    for average in (level._parts.average for level in levels if level._parts.average):
        for weights in average.parked_entries().values():
            report["parked weights"] += _size(weights)
    return dict(report)


def _size(values: Any) -> int:
    return math.prod(values.shape) * np.dtype(dtype_of(values)).itemsize


_KINDS = {
    name: kind
    for kind, names in {
        "moments": "m v vmax a m_tops v_tops vmax_tops",
        "masters": "master",
        "averages": "average ema recent banked closed",
        "slow weights": "slow",
        "row clocks": "n e p",
        "accumulated gradients": "sum touches peak",
    }.items()
    for name in names.split()
}
