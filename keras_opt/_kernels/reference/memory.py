"""How a dense update on keras.ops reads and writes variables: singly, or several as one."""

import collections
from collections.abc import Iterable, Mapping, Sequence

from keras_opt._backend import joining, tensors
from keras_opt._kernels import formats
from keras_opt._kernels.parameter import Parameter
from keras_opt._kernels.scalars import is_known
from keras_opt._kernels.update import Gradient, Update
from keras_opt._types import Scalar, Tensor, Variable

# Below this many elements, calling an eager op costs more than copying the values.
_SMALL = 1 << 13


class Memory:
    """Reads and writes whole variables. The Pallas kernel's subclass accesses one block."""

    def __init__(self, parameter: Parameter) -> None:
        self._shape = parameter.shape

    def read(self, variable: Variable) -> Tensor:
        return tensors.read(variable)

    def write(self, variable: Variable, value: Tensor) -> None:
        tensors.write(variable, value)

    def positions(self, like: Tensor) -> Tensor:
        return formats.positions(self._shape, like)


class JoinedMemory(Memory):
    """Treats several parameters as one vector.

    Reading or writing a variable of the first parameter accesses the corresponding variables of all
    of them, concatenated.
    """

    def __init__(self, update: Update, parameters: Sequence[Parameter]) -> None:
        state = zip(*map(update.state_of, parameters), strict=True)
        self._alike = {id(variables[0]): variables for variables in state}

    def read(self, variable: Variable) -> Tensor:
        return joining.read(self._alike[id(variable)])

    def write(self, variable: Variable, value: Tensor) -> None:
        joining.write(self._alike[id(variable)], value)


def in_batches(
    update: Update,
    gradients: Sequence[Gradient],
    steps: Mapping[int, Scalar],
    factors: Mapping[int, Scalar],
) -> Iterable[list[Parameter]]:
    """Groups the parameters into batches that can share one evaluation of the trace."""
    is_alone = update.formula.is_row_wise or update.graph
    if is_alone or not (joining and is_known(steps[update.parameters[0].index])):
        return ([parameter] for parameter in update.parameters)
    batches: dict[object, list[Parameter]] = collections.defaultdict(list)
    for parameter in update.parameters:
        i = parameter.index
        can_join = (
            0 < parameter.size < _SMALL
            and joining.is_possible(parameter.variable)
            and not update.depends_on_position(parameter)
        )
        storage = parameter.dtype, parameter.master is None, getattr(gradients[i], "dtype", None)
        key = (storage, parameter.group, steps[i], factors[i]) if can_join else i
        batches[key].append(parameter)
    return batches.values()
