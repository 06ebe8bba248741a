"""State that `shard_state` has divided among the devices of data parallelism.

It is flattened, padded with zeros, and cut into one piece of equal length for each device. So any
shape divides evenly, and a piece is one run of elements, which a kernel can take for a variable.
"""

import math
from typing import Any, NamedTuple

import keras
import numpy as np

from keras_opt._backend import ops, tensors
from keras_opt._types import Tensor, Variable


class Spread(NamedTuple):
    devices: Any  # the backend's `data_parallel.Devices`
    piece: int  # the elements that each device holds

    @classmethod
    def of(cls, devices: Any, size: int, block: int = 1) -> "Spread | None":
        """Pieces of whole blocks. None for state too small to give each device one."""
        if devices is None or size < devices.count * block:
            return None
        return cls(devices, -(-size // (devices.count * block)) * block)

    def share_of(self, whole: Tensor) -> Tensor:
        return self.devices.share_of(ops.reshape(whole, (-1,)), self.piece)


class SpreadVariable:
    """Stands for a whole variable outside the update pass. Reading it gathers the pieces."""

    _layout = None

    def __init__(self, local: Variable, shape: tuple[int, ...], spread: Spread) -> None:
        self.local, self.spread = local, spread
        self.shape, self.ndim = shape, len(shape)
        self.dtype, self.name, self.path = local.dtype, local.name, local.path

    @property
    def value(self) -> Tensor:
        (flat,) = self.spread.devices.gathered([tensors.read(self.local)])
        return ops.reshape(flat[: math.prod(self.shape)], self.shape)

    _value = value

    def assign(self, value: Any) -> None:
        whole = ops.cast(tensors.as_tensor(value), self.dtype)
        tensors.assign(self.local, self.spread.share_of(whole))

    def numpy(self) -> np.ndarray:
        return keras.ops.convert_to_numpy(self.value)

    def __array__(self, dtype: Any = None, copy: Any = None) -> np.ndarray:
        return np.asarray(self.numpy(), dtype)


def held(variable: Any) -> Variable:
    """The Keras variable that holds it."""
    return variable.local if isinstance(variable, SpreadVariable) else variable
