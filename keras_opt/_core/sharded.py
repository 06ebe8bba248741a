"""The two passes on the kernels, for a chain in which some variables are split over devices."""

import dataclasses
import functools
import operator
from collections.abc import Sequence
from typing import Any

from keras_opt._backend import kernels, shards
from keras_opt._backend.common import SPLIT_AND_DITHERED, SPLIT_WITHIN_ROWS, Rows
from keras_opt._core import native, reference
from keras_opt._core.passes import Formula, Member, Pass
from keras_opt._keras import Tensor


def measure(members: Sequence[Member], gradients: Sequence[Any], dtype: str) -> Tensor:
    def of_one(member: Member, gradient: Tensor) -> Tensor:
        return native.measure(members, _alone(member, gradient, len(members)), dtype)

    whole, sums = list(gradients), []
    for member, gradient in zip(members, gradients, strict=True):
        # Every device has all of a sparse gradient.
        if gradient is not None and type(gradient) is not Rows and _is_split(member):
            of_shard = functools.partial(of_one, member)
            sums.append(shards.sum_over_shards(member.variable, gradient, of_shard))
            whole[member.index] = None
    if any(gradient is not None for gradient in whole):
        sums.append(native.measure(members, whole, dtype))
    return functools.reduce(operator.add, sums)


def update(work: Pass) -> None:
    work = dataclasses.replace(work, dense_outline=None)  # that is for the whole chain in one call
    whole, beyond_kernels = [], []
    for member in work.members:
        if not _is_split(member):
            whole.append(member)
        elif reason := _obstacle(work.formula, member):
            beyond_kernels.append(member)
            if reason not in kernels.obstacles_met:
                kernels.obstacles_met.append(reason)
        else:
            _update_shards(work, member)
    if whole:
        native.update(dataclasses.replace(work, members=whole))
    if beyond_kernels:
        reference.update(dataclasses.replace(work, members=beyond_kernels))


def _is_split(member: Member) -> bool:
    return bool(shards.split_axes(member.variable))


def _obstacle(formula: Formula, member: Member) -> str | None:
    """Why a kernel that took a shard for the whole variable would give other numbers."""
    if formula.is_row_wise and shards.split_axes(member.variable) != (0,):
        return SPLIT_WITHIN_ROWS
    return SPLIT_AND_DITHERED if formula.goes_by_position(member) else None


def _update_shards(work: Pass, member: Member) -> None:
    def update_one(gradient: Any) -> None:
        gradients = _alone(member, gradient, len(work.gradients))
        native.update(dataclasses.replace(work, members=[member], gradients=gradients))

    state = [*member.weights, *(member.slots if work.formula.slots else ())]
    state += work.copies_of(member)
    shards.update_each(state, work.gradients[member.index], update_one)


def _alone(member: Member, gradient: Any, count: int) -> list[Any]:
    gradients = [None] * count
    gradients[member.index] = gradient
    return gradients
