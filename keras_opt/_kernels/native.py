"""The two passes on the C++ core. custom_ops/core/program.h reads what is written here."""

import dataclasses
import enum
import math
from collections.abc import Sequence

from keras_opt._backend import native
from keras_opt._backend.common import Rows
from keras_opt._kernels import loops
from keras_opt._kernels.parameter import Parameter
from keras_opt._kernels.scalars import as_tensor
from keras_opt._kernels.trace import Trace
from keras_opt._kernels.update import Formula, Gradient, NativeCall, StepInputs, Update
from keras_opt._types import Tensor

_DENSE_ROWS = -1  # in a measurement, in place of the rows of a sparse gradient's table
_SLOT_KINDS = {"signed": 1, "positive": 2, None: 3}  # the core's `SlotKind`


class _GradientKind(enum.IntEnum):
    NONE = 0
    DENSE = 1
    ROWS = 2


@dataclasses.dataclass(frozen=True)
class NativePasses:
    on_cuda: bool = False

    def prepare(self, updates: Sequence[Update]) -> None:
        if not self.on_cuda:
            loops.load(loops.needed_by(updates))
        # With many small variables, encoding them would be much of each eager step.
        for update in updates:
            update.native_calls = self._calls(update, None)

    def measure(
        self, parameters: Sequence[Parameter], gradients: Sequence[Gradient], dtype: str
    ) -> Tensor:
        program: list[float] = []
        inputs: list[Tensor] = []
        for parameter, gradient in zip(parameters, gradients, strict=True):
            if isinstance(gradient, Rows):
                program += (parameter.index, parameter.rows)
                inputs += (gradient.values, gradient.ids)
            elif gradient is not None:
                program += (parameter.index, _DENSE_ROWS)
                inputs.append(gradient)
        return native.measure(program, inputs, len(parameters), dtype, parameters[0].variable)

    def update(self, update: Update, inputs: StepInputs) -> None:
        scalars = [inputs.rate, inputs.factors]
        scalars += (control for action in inputs.actions for control in action.controls)
        shared = [inputs.steps, *(as_tensor(x, inputs.dtype, inputs.steps) for x in scalars)]
        calls = update.native_calls if inputs.all_dense else None
        for call in calls or self._calls(update, inputs.gradients):
            gradients = [inputs.gradients[i] for i in call.gradient_indices]
            given = gradients if inputs.all_dense else _tensors_of(gradients)
            native.update(call.kernel, call.program, call.state, [*shared, *given])

    def _calls(self, update: Update, gradients: Sequence[Gradient] | None) -> list[NativeCall]:
        """With no `gradients`, the calls for a step in which all are dense."""
        kernel, shared = self._encoded_formula(update.formula)
        shared += (update.clip_value or math.inf, int(update.masters))
        shared.append(float(update.rounds_stochastically))
        shared += (len(update.wrappers), *(wrapper.action.NUMBER for wrapper in update.wrappers))
        shared.append(len(update.groups))
        for group in update.groups:
            shared += (group.rate_scale, group.decay, float(group.is_split))

        calls: list[NativeCall] = []
        most = native.VARIABLES_PER_CALL or max(len(update.parameters), 1)
        for start in range(0, len(update.parameters), most):
            program, state, indices = list(shared), [], []
            for parameter in update.parameters[start : start + most]:
                i = parameter.index
                kind = _GradientKind.DENSE if gradients is None else _kind_of(gradients[i])
                program += (i, parameter.group, int(kind))
                state += update.state_of(parameter)
                indices.append(i)
            calls.append(NativeCall(kernel, [float(x) for x in program], state, indices))
        return calls

    def _encoded_formula(self, formula: Formula) -> tuple[str, list[float]]:
        """The kernel's name, and the start of the program."""
        if isinstance(formula, Trace) and not self.on_cuda:
            return "trace", [
                len(formula.slots),
                *(_SLOT_KINDS[slot.small] for slot in formula.slots),
                len(formula.constants),
                *formula.constants,
                *loops.encoded(formula.numbers),
                *loops.encoded(formula.elements),
            ]
        kernel = formula.cuda_kernel if isinstance(formula, Trace) else formula.kernel
        assert kernel is not None  # or this path would not have been chosen
        return kernel.name, [len(kernel.arguments), *kernel.arguments]


def has_cuda_kernel(formula: Formula) -> bool:
    return not isinstance(formula, Trace) or formula.cuda_kernel is not None


def _kind_of(gradient: Gradient) -> _GradientKind:
    if gradient is None:
        return _GradientKind.NONE
    return _GradientKind.ROWS if isinstance(gradient, Rows) else _GradientKind.DENSE


def _tensors_of(gradients: Sequence[Gradient]) -> list[Tensor]:
    found: list[Tensor] = []
    for gradient in gradients:
        if gradient is not None:
            found += (gradient.values, gradient.ids) if isinstance(gradient, Rows) else (gradient,)
    return found
