"""Creates and edits variables outside a step on torch, without a second copy in memory."""

from collections.abc import Iterable

import keras
import numpy as np
import torch
from keras import Variable
from torch import Tensor

from keras_opt import _keras
from keras_opt._backend.protocols import Storage
from keras_opt._backend.torch.tensors import tensors


class TorchStorage(Storage):
    @tensors.step_function
    def filled(self, shape: tuple[int, ...], dtype: str, value: float) -> Tensor:
        return keras.ops.full(shape, value, dtype)

    def assembled(self, shape: tuple[int, ...], dtype: str, chunks: Iterable[Tensor]) -> Tensor:
        whole, start = keras.ops.empty(shape, dtype), 0
        for chunk in chunks:
            whole[start : start + len(chunk)] = chunk
            start += len(chunk)
        return whole

    @tensors.step_function
    def overwrite_rows(self, variable: Variable, ids: np.ndarray, rows: Tensor) -> None:
        value = _keras.storage(variable)
        value.index_copy_(0, torch.from_numpy(ids).to(value.device, torch.int64), rows.to(value))

    def move_beside(self, variable: Variable, like: Variable, initial_value: float) -> bool:
        value, device = _keras.storage(variable), getattr(_keras.storage(like), "device", None)
        if device in (None, value.device):
            return False
        with tensors.creating_state(like):
            # A tensor on the meta device has no value to keep.
            kept = self.filled((), variable.dtype, initial_value) if value.is_meta else value.data
            _keras.initialize_anew(variable, kept)
        return True

    def replace_value(self, variable: Variable, value: Tensor) -> None:
        stored = _keras.storage(variable)
        stored.grad = None
        # Autograd caches the old shape until the dtype changes, so go through another dtype.
        stored.data = value.new_empty(0, dtype=torch.complex64)
        stored.data = value.detach()
        _keras.set_shape(variable, value.shape)


storage = TorchStorage()
