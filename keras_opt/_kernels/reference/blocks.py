"""Joins variables for a step on an accelerator with no kernel, where each eager op is a launch.

Python knows no count and no flag there, and torch's ops on lists have no `where`, nor a fast way to
give each tensor a number of its own. So the variables become the rows of one matrix, and their
numbers a column beside it.
"""

import collections
import functools
from collections.abc import Callable, Hashable, Iterator, Sequence

from keras_opt._backend import joining, ops, tensors
from keras_opt._kernels.parameter import Parameter
from keras_opt._kernels.reference.memory import JoinedMemory
from keras_opt._kernels.reference.step_values import StepValues, bias_correction
from keras_opt._kernels.scalars import always, is_known, real
from keras_opt._kernels.update import StepInputs, Update
from keras_opt._types import Flag, Scalar, Tensor, Variable

# A step's temporaries are several times a batch. So a batch ends at half of all values, within
# these bounds. For a variable as large as the upper one, a launch costs nothing beside its work.
_FEWEST_VALUES, _MOST_VALUES = 1 << 22, 1 << 25


def is_worth_it(parameters: Sequence[Parameter], number: Tensor) -> bool:
    """`number` is any small tensor on the variables' device."""
    if not joining or len(parameters) < 2 or tensors.known(number) is not number:
        return False
    return joining.is_possible(parameters[0].variable)


def batches(
    parameters: Sequence[Parameter], kind: Callable[[Parameter], Hashable]
) -> Iterator[list[Parameter]]:
    """Only parameters of one kind share a batch. One of the kind None stays alone."""
    enough = min(max(sum(p.size for p in parameters) / 2, _FEWEST_VALUES), _MOST_VALUES)
    found: dict[Hashable, list[Parameter]] = collections.defaultdict(list)
    sizes: dict[Hashable, int] = collections.Counter()
    for parameter in parameters:
        if (key := kind(parameter)) is None or not 0 < parameter.size < _MOST_VALUES:
            yield [parameter]
            continue
        found[key].append(parameter)
        sizes[key] += parameter.size
        if sizes[key] >= enough:
            del sizes[key]
            yield found.pop(key)
    yield from found.values()


class Blocks(JoinedMemory):
    """A batch's variables as one matrix, and its numbers as columns."""

    def __init__(self, update: Update, inputs: StepInputs, batch: Sequence[Parameter]) -> None:
        super().__init__(update, batch)
        self._batch, self._sizes, self._like = batch, tuple(p.size for p in batch), inputs.steps
        self._owners = self._column(lambda p: p.index, "int32")
        groups, dtype = update.groups, batch[0].wide_dtype
        t, rate = self._of_each(inputs.steps), real(inputs.rate, dtype)
        scale = self._column(lambda p: groups[p.group].rate_scale)
        if not (is_known(scale) and scale == 1):
            rate = rate * scale
        decay = self._column(lambda p: groups[p.group].decay)
        correction = functools.partial(bias_correction, t, dtype)
        self.h = StepValues(t, rate, decay, dtype, self._owners, joining.BLOCK, correction)
        self.factor = inputs.factors if is_known(inputs.factors) else self._of_each(inputs.factors)
        gradients = [inputs.gradients[p.index] for p in batch]
        self.gradient = None if gradients[0] is None else joining.in_blocks(gradients)
        is_certain = inputs.is_update is not None and always(inputs.is_update)
        self.has_step: Flag = self.gradient is not None if is_certain else t > 0

    def _column(self, number: Callable[[Parameter], float], dtype: str | None = None) -> Scalar:
        values = tuple(map(number, self._batch))
        if len(set(values)) == 1:
            return values[0]
        return joining.by_block(values, self._sizes, dtype or self._batch[0].wide_dtype, self._like)

    def _of_each(self, vector: Tensor) -> Tensor:
        if not len(vector.shape):
            return vector
        return ops.take(vector, ops.reshape(self._owners, (-1,)), axis=0)[:, None]

    def read(self, variable: Variable) -> Tensor:
        return joining.read_blocks(self._alike[id(variable)])

    def write(self, variable: Variable, value: Tensor) -> None:
        joining.write_blocks(self._alike[id(variable)], value)
