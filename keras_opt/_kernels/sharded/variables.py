"""Runs the passes on the C++ core when some variables are split over devices."""

import dataclasses
import functools
import operator
from collections.abc import Callable, Sequence

from keras_opt._backend import ops, shards
from keras_opt._backend.paths import SPLIT_AND_DITHERED, SPLIT_AND_WHOLE, SPLIT_WITHIN_ROWS
from keras_opt._backend.sparse_rows import Rows
from keras_opt._kernels import reference
from keras_opt._kernels.native import NativePasses
from keras_opt._kernels.parameter import Parameter
from keras_opt._kernels.update import Gradient, StepInputs, Update
from keras_opt._trace.trace import Trace
from keras_opt._types import Tensor


@dataclasses.dataclass(frozen=True)
class ShardedPasses:
    native: NativePasses
    # Receives the reason when a variable falls back to keras.ops.
    note_obstacle: Callable[[str], None]

    def prepare(self, updates: Sequence[Update]) -> None:
        self.native.load_code(updates)

    def measure(
        self, parameters: Sequence[Parameter], gradients: Sequence[Gradient], dtype: str
    ) -> Tensor:
        def measure_shard(parameter: Parameter, shard: Gradient) -> Tensor:
            return self.native.measure(parameters, _alone(parameter, shard, len(parameters)), dtype)

        whole, sums = list(gradients), []
        for parameter, gradient in zip(parameters, gradients, strict=True):
            # Every device has all of a batch's rows. Accumulated rows are split like their table.
            is_replicated = isinstance(gradient, Rows) and not gradient.is_aligned
            if gradient is not None and not is_replicated and is_split(parameter):
                of_shard = functools.partial(measure_shard, parameter)
                sums.append(shards.sum_over_shards(parameter.variable, gradient, of_shard))
                whole[parameter.index] = None
        if any(gradient is not None for gradient in whole):
            sums.append(self.native.measure(parameters, whole, dtype))
        return functools.reduce(operator.add, sums)

    def sums(self, update: Update, inputs: StepInputs) -> Tensor:
        # Split variables use keras.ops, because XLA then adds their sums across the devices.
        parts = [
            passes.sums(update.only(parameters), inputs)
            for passes, split in ((self.native, False), (reference, True))
            if (parameters := [p for p in update.parameters if is_split(p) == split])
        ]
        return functools.reduce(operator.add, parts)

    def update(self, update: Update, inputs: StepInputs) -> None:
        whole, beyond_kernels = [], []
        for parameter in update.parameters:
            if not is_split(parameter):
                whole.append(parameter)
            elif reason := _obstacle(update, parameter):
                beyond_kernels.append(parameter)
                self.note_obstacle(reason)
            else:
                self._update_shards(update, inputs, parameter)
        if whole:
            self.native.update(update.only(whole), inputs)
        if beyond_kernels:
            reference.update(update.only(beyond_kernels), inputs)

    def _update_shards(self, update: Update, inputs: StepInputs, parameter: Parameter) -> None:
        def update_shard(gradient: Gradient, offset: Tensor) -> None:
            gradients = _alone(parameter, gradient, len(inputs.gradients))
            own = dataclasses.replace(inputs, gradients=gradients, all_dense=False)
            if update.depends_on_position(parameter):
                own = dataclasses.replace(own, offsets=ops.broadcast_to(offset, own.steps.shape))
            self.native.update(update.only([parameter]), own)

        gradient = inputs.gradients[parameter.index]
        shards.update_each(update.state_of(parameter), gradient, update_shard)


def is_split(parameter: Parameter) -> bool:
    return bool(shards.split_axes(parameter.variable))


def _obstacle(update: Update, parameter: Parameter) -> str | None:
    """The reason why the kernel cannot update this variable shard by shard, or None."""
    if update.formula.is_row_wise and shards.split_axes(parameter.variable) != (0,):
        return SPLIT_WITHIN_ROWS
    if isinstance(update.formula, Trace) and update.formula.precomputed_tensors:
        return SPLIT_AND_WHOLE
    # An offset reproduces the rounding noise only if each shard is contiguous in the variable.
    is_one_run = shards.split_axes(parameter.variable) == (0,)
    has_blocks = any(slot.block_scales is not None for slot in parameter.slots)
    is_beyond = update.depends_on_position(parameter) and (has_blocks or not is_one_run)
    return SPLIT_AND_DITHERED if is_beyond else None


def _alone(parameter: Parameter, gradient: Gradient, count: int) -> list[Gradient]:
    return [gradient if i == parameter.index else None for i in range(count)]
