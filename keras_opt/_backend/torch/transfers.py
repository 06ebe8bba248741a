"""Copies small values to and from a CUDA device without waiting for its queued work."""

import functools
from typing import Any

import torch
from torch import Tensor
from torch.utils.weak import WeakIdKeyDictionary

_copies_under_way = WeakIdKeyDictionary()
# A CUDA graph holds raw addresses, so tensors used during a capture must never be freed.
_captured: dict[int, Tensor] = {}


def poll(tensor: Tensor) -> Any:
    """A value that `tensor` had at an earlier call, as Python numbers; None if none has arrived."""
    if not tensor.is_cuda:
        return None if tensor.is_meta else tensor.tolist()
    if torch.cuda.is_current_stream_capturing():
        return None
    on_host, has_arrived = _copies_under_way.get(tensor, (None, None))
    if has_arrived is not None and not has_arrived.query():
        return None
    value = None if on_host is None else on_host.tolist()
    on_host = torch.empty(tensor.shape, dtype=tensor.dtype, device="cpu", pin_memory=True)
    on_host.copy_(tensor, non_blocking=True)
    _copies_under_way[tensor] = on_host, torch.cuda.current_stream(tensor.device).record_event()
    return value


def vector(values: list[float], dtype: torch.dtype, device: torch.device) -> Tensor:
    """`values` as a cached tensor on `device`. Callers share it, so they must not modify it."""
    tensor = _uploaded(tuple(values), dtype, device)
    if torch.cuda.is_current_stream_capturing():
        _captured[id(tensor)] = tensor
    return tensor


@functools.lru_cache(maxsize=256)
def _uploaded(values: tuple[float, ...], dtype: torch.dtype, device: torch.device) -> Tensor:
    on_host = torch.tensor(values, dtype=dtype, device="cpu", pin_memory=True)
    return on_host.to(device, non_blocking=True)
