"""Reads and writes many small tensors as one vector, since each eager op costs microseconds."""

from collections.abc import Sequence

import torch
from keras import Variable
from torch import Tensor

from keras_opt import _keras
from keras_opt._backend.torch.tensors import writable


def is_possible(variable: Variable) -> bool:
    value = _keras.storage(variable)
    return value.is_cpu and not hasattr(value, "placements")


def joined(parts: Sequence[Tensor]) -> Tensor:
    return torch._utils._flatten_dense_tensors(parts)


def read(variables: Sequence[Variable]) -> Tensor:
    if _keras.stateless_scope():
        return joined([variable.value for variable in variables])
    return joined(_keras.storages(variables))


def write(variables: Sequence[Variable], vector: Tensor) -> None:
    targets = writable(variables)
    torch._foreach_copy_(targets, torch._utils._unflatten_dense_tensors(vector, targets))
