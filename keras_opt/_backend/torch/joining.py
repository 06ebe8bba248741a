"""Reads and writes many tensors as one, since each eager op costs microseconds."""

import functools
from collections.abc import Sequence

import numpy as np
import torch
from keras import Variable
from torch import Tensor

from keras_opt import _keras
from keras_opt._backend.torch.tensors import tensors, writable

BLOCK = 1024


def is_possible(variable: Variable) -> bool:
    return not (torch.compiler.is_compiling() or hasattr(_keras.storage(variable), "placements"))


def joined(parts: Sequence[Tensor]) -> Tensor:
    return torch._utils._flatten_dense_tensors(parts)


def read(variables: Sequence[Variable]) -> Tensor:
    if _keras.stateless_scope():
        return joined([variable.value for variable in variables])
    return joined(_keras.storages(variables))


def write(variables: Sequence[Variable], vector: Tensor) -> None:
    targets = writable(variables)
    torch._foreach_copy_(targets, torch._utils._unflatten_dense_tensors(vector, targets))


# As a matrix in which each tensor has whole rows, so that a column can hold a number for each.


def in_blocks(parts: Sequence[Tensor]) -> Tensor:
    zeros, pieces = _zeros(parts[0].dtype, parts[0].device), []
    for part in parts:
        pieces.append(part.reshape(-1))
        if missing := -part.numel() % BLOCK:
            pieces.append(zeros[:missing])
    return torch.cat(pieces).view(-1, BLOCK)


def read_blocks(variables: Sequence[Variable]) -> Tensor:
    return in_blocks([*map(tensors.read, variables)])


def write_blocks(variables: Sequence[Variable], matrix: Tensor) -> None:
    targets = writable(variables)
    parts = matrix.reshape(-1).split([n for x in targets for n in (x.numel(), -x.numel() % BLOCK)])
    torch._foreach_copy_(targets, [a.view_as(b) for a, b in zip(parts[::2], targets, strict=True)])


def by_block(values: tuple[float, ...], sizes: tuple[int, ...], dtype: str, like: Tensor) -> Tensor:
    """A column with each of `values` beside the rows of a tensor of its size. It is shared."""
    return _by_block(values, sizes, dtype, like.device)


@functools.lru_cache(maxsize=64)
def _by_block(
    values: tuple[float, ...], sizes: tuple[int, ...], dtype: str, device: torch.device
) -> Tensor:
    column = np.repeat(np.array(values, dtype), [-(-size // BLOCK) for size in sizes])
    with torch.inference_mode(False):
        return torch.from_numpy(column[:, None]).to(device)


@functools.cache
def _zeros(dtype: torch.dtype, device: torch.device) -> Tensor:
    with torch.inference_mode(False):
        return torch.zeros(BLOCK, dtype=dtype, device=device)


def norms(parts: Sequence[Tensor], dtype: str, factor: float = 1.0) -> list[Tensor]:
    """Those of the parts times `factor`."""
    scaled = parts if factor == 1 else torch._foreach_mul(parts, factor)
    return list(torch._foreach_norm(scaled, 2, getattr(torch, dtype)))
