"""A variable that is trained, with the state that its rule keeps for it."""

import math
from collections.abc import Sequence

from keras_opt._backend import ops, tensors
from keras_opt._kernels import formats
from keras_opt._kernels.sharded.state import Sharding
from keras_opt._trace.slots import StoredSlot
from keras_opt._types import Tensor, Variable


class Parameter:
    def __init__(
        self,
        index: int,
        variable: Variable,
        master: Variable | None = None,
        slots: Sequence[StoredSlot] = (),
        sharding: Sharding | None = None,
    ) -> None:
        self.index = index  # into the vectors that have one entry per variable of the rule
        self.variable = variable
        self.master = master  # the float32 value of a 16-bit variable
        self.set_slots(slots)
        self.group = 0  # an index into `Update.groups`, which each new plan sets
        self.constrained_slots: Sequence[tuple[str, float]] = ()  # likewise; see `Storage`
        self.sharding = sharding  # under `shard_state`, how its state is divided among the devices

        self.weights = (variable,) if master is None else (variable, master)
        self.dtype = variable.dtype
        self.wide_dtype = formats.wide_dtype(self.dtype)
        self.note_shape()

    def set_slots(self, slots: Sequence[StoredSlot]) -> None:
        self.slots = tuple(x for x in slots if x.slot.is_elementwise)  # the kernel updates these
        # A slot of shape () is stored in a variable that it shares with the other parameters.
        self.shaped_slots = tuple(x for x in slots if not x.slot.is_elementwise)
        self.slot_variables = tuple(v for slot in self.slots for v in slot.variables)

    def note_shape(self) -> None:
        """Caches the variable's shape. Call it again after a table has grown."""
        self.shape = tuple(self.variable.shape)
        self.rows = self.shape[0] if self.shape else 1
        self.width = math.prod(self.shape[1:])
        self.size = self.rows * self.width

    @property
    def all_slots(self) -> dict[str, StoredSlot]:
        return {slot.name: slot for slot in (*self.slots, *self.shaped_slots)}

    def current(self, backup: Tensor | None = None) -> Tensor:
        """The weights that the next update would start from, in `wide_dtype`.

        While an average is swapped into the variable, pass the weights that it replaced as
        `backup`.
        """
        weights = tensors.read(self.variable) if backup is None else backup
        if self.master is None:
            return ops.cast(weights, self.wide_dtype)
        return formats.checked_master(tensors.read(self.master), weights)

    def assign(self, value: Tensor) -> None:
        """Sets the variable and its master, from outside a step."""
        for variable in self.weights:
            tensors.assign(variable, ops.cast(value, variable.dtype))

    def without_slots(self) -> "Parameter":
        return Parameter(self.index, self.variable, self.master, sharding=self.sharding)
