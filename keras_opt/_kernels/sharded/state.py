"""Optimizer state that `shard_state` divides among data-parallel devices.

The state is flattened, padded with zeros, and cut into one chunk of equal length for each device.
That way any shape divides evenly, and a kernel can treat a contiguous chunk as a whole variable.
"""

import math
from typing import Any, NamedTuple

import keras
import numpy as np

from keras_opt._backend import ops, tensors
from keras_opt._backend.protocols import Devices
from keras_opt._types import Tensor, Variable


class Sharding(NamedTuple):
    devices: Devices
    chunk_size: int  # the number of elements on each device

    @classmethod
    def of(cls, devices: Devices | None, size: int, block: int = 1) -> "Sharding | None":
        """Divides `size` into chunks of whole blocks. None if a device would get no full block."""
        if devices is None or size < devices.count * block:
            return None
        return cls(devices, -(-size // (devices.count * block)) * block)

    def share_of(self, whole: Tensor) -> Tensor:
        return self.devices.share_of(ops.reshape(whole, (-1,)), self.chunk_size)


class ShardedVariable:
    """Presents divided state as one variable outside the update pass. Reading it gathers it."""

    _layout = None

    def __init__(self, local: Variable, shape: tuple[int, ...], sharding: Sharding) -> None:
        self.local, self.sharding = local, sharding
        self.shape, self.ndim = shape, len(shape)
        self.dtype, self.name, self.path = local.dtype, local.name, local.path

    @property
    def value(self) -> Tensor:
        (flat,) = self.sharding.devices.gathered([tensors.read(self.local)])
        return ops.reshape(flat[: math.prod(self.shape)], self.shape)

    _value = value

    def assign(self, value: object) -> None:
        whole = ops.cast(tensors.as_tensor(value), self.dtype)
        tensors.assign(self.local, self.sharding.share_of(whole))

    def numpy(self) -> np.ndarray:
        return keras.ops.convert_to_numpy(self.value)

    def __array__(self, dtype: np.dtype | None = None, copy: bool | None = None) -> np.ndarray:
        return np.asarray(self.numpy(), dtype)


def held(variable: Any) -> Variable:
    """The Keras variable behind a `ShardedVariable`. Any other variable is returned as is."""
    return variable.local if isinstance(variable, ShardedVariable) else variable
