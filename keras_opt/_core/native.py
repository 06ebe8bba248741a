"""The two passes on the kernels. custom_ops/core/program.h reads what is written here."""

import math
from collections.abc import Sequence
from typing import Any

from keras_opt._backend import native, tensors
from keras_opt._backend.common import Rows
from keras_opt._core.passes import Member, Pass
from keras_opt._core.scalars import is_known
from keras_opt._keras import Tensor, Variable

_NO_GRADIENT, _DENSE, _ROWS = 0.0, 1.0, 2.0


def measure(members: Sequence[Member], gradients: Sequence[Any], dtype: str) -> Tensor:
    program: list[float] = []
    inputs: list[Tensor] = []
    for member, gradient in zip(members, gradients, strict=True):
        if isinstance(gradient, Rows):
            program += (member.index, member.rows)
            inputs += (gradient.values, gradient.ids)
        elif gradient is not None:
            program += (member.index, -1)
            inputs.append(gradient)
    return native.measure(program, inputs, len(members), dtype)


def update(work: Pass) -> None:
    formula, gradients = work.formula, work.gradients
    program: list[float] = [len(formula.arguments), *map(float, formula.arguments)]
    program += (work.clip_value or math.inf, int(work.masters), float(formula.dithers))
    program += (len(work.stages), *(int(stage.action) for stage, _ in work.stages))
    program.append(len(work.settings))
    for setting in work.settings:
        program += (setting.rate_scale, setting.decay, float(setting.is_split))

    scalars = [work.rate, work.factors, *(c for _, controls in work.stages for c in controls)]
    inputs = [work.turns]
    inputs += (tensors.constant(x, work.dtype, work.turns) if is_known(x) else x for x in scalars)

    state: list[Variable] = []
    copies = [stage.copies for stage, _ in work.stages]
    has_slots = bool(formula.slots)
    for member in work.members:
        state += member.weights
        if has_slots:
            state += member.slots
        for per_member in copies:
            state += per_member[member.index]
        gradient = gradients[member.index]
        if gradient is None:
            program += (member.index, member.setting, _NO_GRADIENT)
        elif type(gradient) is Rows:
            program += (member.index, member.setting, _ROWS)
            inputs += (gradient.values, gradient.ids)
        else:
            program += (member.index, member.setting, _DENSE)
            inputs.append(gradient)
    native.update(formula.kernel, program, state, inputs)
