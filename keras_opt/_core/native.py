"""The two passes on the kernels. custom_ops/core/program.h reads what is written here."""

import dataclasses
import math
from collections.abc import Sequence
from typing import Any

from keras_opt._backend import native, tensors
from keras_opt._backend.common import Rows
from keras_opt._core.passes import Member, Outline, Pass, Stage
from keras_opt._core.scalars import is_known
from keras_opt._keras import Tensor, Variable

_DENSE = 1.0
_KINDS = {type(None): 0.0, Rows: 2.0}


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
    return native.measure(program, inputs, len(members), dtype, members[0].variable)


def update(work: Pass) -> None:
    most = native.VARIABLES_PER_CALL
    if most is None or len(work.members) <= most:
        _update(work)
        return
    for start in range(0, len(work.members), most):
        members = work.members[start : start + most]
        _update(dataclasses.replace(work, members=members, dense_outline=None))


def _update(work: Pass) -> None:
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

    if work.dense_outline:
        targets, state = work.dense_outline
        inputs += gradients
    else:
        stages = [stage for stage, _ in work.stages]
        targets, state = outline(work.members, stages, bool(formula.slots), gradients)
        for gradient in (gradients[member.index] for member in work.members):
            if gradient is not None:
                inputs += (gradient.values, gradient.ids) if type(gradient) is Rows else (gradient,)
    native.update(formula.kernel, program + targets, state, inputs)


def outline(
    members: Sequence[Member],
    stages: Sequence[Stage],
    has_slots: bool,
    gradients: Sequence[Any] | None = None,
) -> Outline:
    """The variables' part of an update's program, and its state. No `gradients`: all dense."""
    program: list[float] = []
    state: list[Variable] = []
    for member in members:
        state += member.weights + member.slots if has_slots else member.weights
        for stage in stages:
            state += stage.copies[member.index]
        kind = _DENSE
        if gradients is not None:
            kind = _KINDS.get(type(gradients[member.index]), _DENSE)
        program += (member.index, member.setting, kind)
    return program, state
