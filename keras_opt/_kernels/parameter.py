"""A variable that is trained, with the state that its rule keeps for it."""

import math
from collections.abc import Sequence

from keras_opt._backend import ops, tensors
from keras_opt._kernels import formats
from keras_opt._kernels.slots import StoredSlot
from keras_opt._types import Tensor, Variable


class Parameter:
    def __init__(
        self,
        index: int,
        variable: Variable,
        master: Variable | None = None,
        slots: Sequence[StoredSlot] = (),
        group: int = 0,
    ) -> None:
        self.index = index  # in the vectors that have an entry for each of a rule's variables
        self.variable = variable
        self.master = master  # the float32 value of a 16-bit variable
        self.slots = tuple(slots)
        self.group = group  # its place among the `groups` of an update

        self.weights = (variable,) if master is None else (variable, master)
        self.slot_variables = tuple(v for slot in self.slots for v in slot.variables)
        self.shape = tuple(variable.shape)
        self.dtype = variable.dtype
        self.wide_dtype = formats.wide_dtype(self.dtype)
        self.rows = self.shape[0] if self.shape else 1
        self.width = math.prod(self.shape[1:])
        self.size = self.rows * self.width

    def current(self) -> Tensor:
        """The weights that the next update would start from, in `wide_dtype`."""
        weights = tensors.read(self.variable)
        if self.master is None:
            return ops.cast(weights, self.wide_dtype)
        return formats.checked_master(tensors.read(self.master), weights)

    def assign(self, value: Tensor) -> None:
        """Sets the variable and its master, from outside a step."""
        for variable in self.weights:
            tensors.assign(variable, ops.cast(value, variable.dtype))

    def without_slots(self) -> "Parameter":
        return Parameter(self.index, self.variable, self.master)
