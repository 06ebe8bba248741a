"""Reports on which kernels the rules use, and on the memory that their state takes."""

import collections

import keras

from keras_opt import _backend
from keras_opt._backend import native
from keras_opt._backend.paths import SPLIT_OVER_DEVICES
from keras_opt._build import loader
from keras_opt._kernels.native import loops
from keras_opt._kernels.selection import Choice, selector
from keras_opt._kernels.update import Update
from keras_opt._optimizer.base_rule import PROBE_SHAPE
from keras_opt._optimizer.nesting import Nesting
from keras_opt._optimizer.settings import formula_of
from keras_opt._tools import built_in
from keras_opt._types import KerasOptimizer


def kernel_report() -> str:
    """Returns a report of whether each rule runs a fused kernel or `keras.ops`, and why.

    The report is for the current backend and device. `python -m keras_opt` prints it.

    >>> "FusedAdam: " in ko.kernel_report()
    True
    """
    variable = keras.Variable(0.0)
    lines = [
        f"Backend {_backend.NAME} on {native.default_platform()}, KERAS_OPT_KERNELS={selector.mode}"
    ]
    choices = {}
    for rule in built_in.rules():
        update = Update(formula_of(rule, PROBE_SHAPE), ())
        # With no variables, the rule's own kernels are not checked. All would take a minute.
        choices[rule.name] = selector.choose([variable], [update])
    lines += [f"{name}: {_describe(choice)}" for name, choice in sorted(choices.items())]
    fused = [choice for choice in choices.values() if choice.path]
    passed_over = dict.fromkeys(reason for choice in fused for reason in choice.reasons)
    lines += [f"Passed over: {reason}" for reason in passed_over]
    if any(choice.path and not choice.path.needs_check for choice in fused):
        lines.append(f"Rules: {loops.status()}")
    for case in (
        dict.fromkeys([SPLIT_OVER_DEVICES.reason, *selector.obstacles_met]) if fused else ()
    ):
        has_happened = (
            " (met in this process)" if case in selector.obstacles_met else " (none so far)"
        )
        lines.append(f"Left to keras.ops: {case}{has_happened}")
    return "\n".join(lines)


def _describe(choice: Choice) -> str:
    if choice.path is None:
        return f"keras.ops ({'; '.join(choice.reasons)})"
    details = "" if choice.path.needs_check else f", {loader.instruction_set()}"
    return f"fused ({choice.path.name}{details})"


def memory_report(optimizer: KerasOptimizer) -> dict[str, int]:
    """Returns the bytes of state that an optimizer holds, by category, such as "moments".

    The categories add up to all of its state.

    >>> optimizer = ko.ExponentialAverage(ko.FusedAdam())
    >>> optimizer.build([keras.Variable(np.zeros(100, "float32"))])
    >>> report = ko.memory_report(optimizer)
    >>> report["moments"], report["averages"]
    (800, 400)

    Args:
        optimizer: Any Keras optimizer, once it is built.
    """
    if not isinstance(optimizer, keras.optimizers.Optimizer):
        raise ValueError(
            f"`optimizer` must be a built optimizer, such as `model.optimizer`. "
            f"Received: {optimizer!r}."
        )
    if not optimizer.built:
        raise ValueError(
            "`optimizer` must be a built optimizer: it holds no state before that. "
            "Call `optimizer.build(model.trainable_variables)` first."
        )
    (nesting := Nesting(optimizer)).settle()
    report: dict[str, int] = collections.Counter()
    for (category, _), size in nesting.sizes().items():
        report[category] += size
    return dict(report)
