"""The rules that the package exports, for the report and for building ahead."""

from keras_opt._base.base_rule import BaseRule
from keras_opt._kernels.loops import Loop
from keras_opt._kernels.trace import Trace


def rules() -> list[BaseRule]:
    """One of each, with its default arguments, and named after its class."""
    classes, found = [BaseRule], []
    while classes:
        cls = classes.pop()
        classes += cls.__subclasses__()
        if cls.__module__ == "keras_opt":  # as all that is exported
            found.append(cls(name=cls.__name__))
    return found


def default_loops() -> set[Loop]:
    """Those of the default arguments, with and without decay, small state and a momentum."""
    usual = rules()
    usual += [type(rule)(momentum=0.9) for rule in usual if "momentum" in rule._arguments]
    formulas = [rule._formula((), has_decay) for rule in usual for has_decay in (False, True)]
    return {
        Loop(trace.elements, small_slots=small_slots)
        for trace in formulas
        if isinstance(trace, Trace)
        for small_slots in (0, sum(bool(slot.small) << k for k, slot in enumerate(trace.slots)))
    }
