"""The rules that the package exports, for the report and for building ahead."""

from keras_opt._arguments.layouts import Layout
from keras_opt._kernels.native.cuda_source import COMMON, Formats, Module, module_for
from keras_opt._kernels.native.loops import Loop, of_formula
from keras_opt._kernels.update import NO_RULE, Formula, Update
from keras_opt._optimizer.base_rule import PROBE_SHAPE, BaseRule
from keras_opt._optimizer.configurable import BUILT_IN
from keras_opt._optimizer.matrix_rule import MatrixRule
from keras_opt._optimizer.settings import formula_of
from keras_opt._trace.values import Shape


def rules() -> list[BaseRule]:
    """One of each, with its default arguments, and named after its class."""
    return [cls(name=kind) for kind, cls in BUILT_IN.items() if issubclass(cls, BaseRule)]


def _variants(rule: BaseRule) -> list[tuple[int | Layout, Shape]]:
    """A bias, and a kernel or a table with a slow half."""
    shapes = (2,), PROBE_SHAPE
    is_by_layout = isinstance(rule, MatrixRule)
    return [(Layout.of_rank(len(x)) if is_by_layout else k, x) for k, x in enumerate(shapes)]


def _usual_formulas() -> list[Formula]:
    """Those of the default arguments, with and without decay and a momentum."""
    usual = rules()
    usual += [type(rule)(momentum=0.9) for rule in usual if hasattr(rule, "momentum")]
    formulas = [
        formula_of(rule, shape, has_decay, variant)
        for rule in usual
        for variant, shape in _variants(rule)
        for has_decay in (False, True)
    ]
    sums = [each.formula for formula in formulas for each in Update(formula, ()).sum_passes]
    return [*formulas, *sums]


def default_loops() -> set[Loop]:
    """For the usual formulas, with and without small state."""
    return {
        loop
        for formula in _usual_formulas()
        for trace in (formula, *(each.formula for each in Update(formula, ()).table_passes))
        for small_slots in (0, sum(bool(slot.small) << k for k, slot in enumerate(trace.slots)))
        for loop in of_formula(trace, small_slots=small_slots)
    }


def default_modules() -> set[Module]:
    """The CUDA kernels of the usual formulas in float32."""
    modules = {COMMON}
    for formula in (NO_RULE, *_usual_formulas()):
        slots = ("float32",) * len(formula.slots)
        modules.add(module_for(formula, Formats("float32", "float32", False, slots)))
    return modules
