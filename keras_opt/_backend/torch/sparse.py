"""Lookups and sparse gradients on torch."""

import warnings
from typing import Any

import torch
import torch.nn.functional as F
from keras import Variable
from torch import Tensor

from keras_opt import _keras
from keras_opt._backend.common import DROPPED_NOTE, Found, Rows, bad_id_message, check_id_range
from keras_opt._backend.torch import replicas, transfers
from keras_opt._backend.torch.row_gradient import RowGradient
from keras_opt._backend.torch.tensors import read, writable

replicas.watch_for_wrappers()

# Whether a bad id has been dropped, by device and by the message that it deserves.
_dropped_ids: dict[tuple[Any, str], Tensor] = {}


def _drops_bad_ids(ids: Tensor) -> bool:
    """To raise at once, each lookup would wait for the GPU; its own assertion would kill it."""
    return ids.is_cuda


def _gather(table: Tensor, ids: Tensor, pooled: bool, skips_zero: bool) -> Tensor:
    counts = None
    if _drops_bad_ids(ids):
        counts, ids = ids < len(table), ids.clamp_max(len(table) - 1)
    if not pooled:
        rows = F.embedding(ids, table)
        return rows if counts is None else rows.masked_fill_(~counts[..., None], 0)
    if ids.numel() == 0 or table.is_meta:
        return table.new_zeros((*ids.shape[:-1], table.shape[1]))
    bags = ids.reshape(-1, ids.shape[-1])
    weights = None if counts is None else counts.reshape(bags.shape).to(table.dtype)
    sums = F.embedding_bag(
        bags, table, mode="sum", per_sample_weights=weights, padding_idx=0 if skips_zero else None
    )
    return sums if ids.ndim == 2 else sums.reshape(*ids.shape[:-1], -1).clone()


class _Lookup(torch.autograd.Function):
    @staticmethod
    def forward(context: Any, table: Tensor, ids: Tensor, pooled: bool, skips_zero: bool) -> Tensor:
        # The gradient outlives this step's batch, whose buffer a loader may fill anew.
        context.ids = ids.masked_fill(ids == 0, len(table)) if skips_zero else ids.clone()
        context.table = table.detach()
        context.bag = max(ids.shape[-1], 1) if pooled else 1
        return _gather(context.table, ids, pooled, skips_zero)

    @staticmethod
    def backward(context: Any, values: Tensor) -> tuple[Any, ...]:
        ids, table, bag = context.ids.reshape(-1), context.table, context.bag
        # A copy, since autograd may hand the same memory to another parameter, and add to it there.
        values = values.clone(memory_format=torch.contiguous_format).view(-1, table.shape[1])
        gradient = RowGradient.of((Rows(ids, values if len(ids) else values[:0], bag),), table)
        # A gradient of this gradient needs a tensor that autograd can follow.
        return gradient.to_dense() if values.requires_grad else gradient, None, None, None


@torch.compiler.disable
def lookup(table: Variable, ids: Tensor, pooled: bool, skips_zero: bool, trains: bool) -> Tensor:
    value = table.value
    if trains and value.requires_grad and torch.is_grad_enabled():
        return _Lookup.apply(value, ids, pooled, skips_zero)
    return _gather(value.detach(), ids, pooled, skips_zero)


def lay_out_by_rows(table: Variable) -> None:
    # An orthogonal initializer leaves it transposed, and the kernel would copy it in every step.
    if (value := _keras.storage(table)) is not None:
        value.data = value.data.contiguous()


def is_sparse(value: Any) -> bool:
    return isinstance(value, Tensor) and (value.layout != torch.strided or value.is_nested)


def padded(gradient: Any) -> Any:
    return gradient


@torch.compiler.disable
def find_rows(gradient: Any) -> Found | None:
    if not isinstance(gradient, torch.Tensor) or not gradient.is_sparse:
        return None
    if isinstance(gradient, RowGradient):
        return Found(gradient.content.parts, is_checked=True)
    if gradient.sparse_dim() != 1:
        return None
    return Found((Rows(gradient._indices()[0], gradient._values()),), is_checked=False)


def dense_shape(gradient: Any) -> tuple[int, ...] | None:
    return tuple(gradient.shape)


def sparse_for_stock(rows: Rows, shape: tuple[int, ...]) -> Any:
    return None


@torch.compiler.disable
def checked_ids(ids: Tensor, rows: int, table: str) -> Tensor:
    if _drops_bad_ids(ids):
        is_bad, key = (ids < 0) | (ids >= rows), (ids.device, bad_id_message(table, rows))
        if key not in _dropped_ids:
            with torch.inference_mode(False):  # or training could not write to it afterwards
                _dropped_ids[key] = torch.zeros((), dtype=torch.bool, device=ids.device)
        if transfers.glance(_dropped_ids[key].logical_or_(is_bad.any())):
            warn_of_dropped_ids()
        return ids.masked_fill(is_bad, rows)
    if ids.numel() and not ids.is_meta:
        lowest, highest = torch.aminmax(ids)
        check_id_range(lowest.item(), highest.item(), table, rows)
    return ids


def warn_of_dropped_ids() -> None:
    for (_, message), has_dropped in _dropped_ids.items():
        if has_dropped:
            has_dropped.zero_()
            warnings.warn(message + DROPPED_NOTE, RuntimeWarning, stacklevel=2)


def read_rows(variable: Variable, ids: Tensor) -> Tensor:
    return read(variable).index_select(0, ids.clamp_max(variable.shape[0] - 1))


@torch.compiler.disable
def write_rows(variable: Variable, ids: Tensor, rows: Tensor) -> None:
    counts = ids < variable.shape[0]
    writable([variable])[0].index_copy_(0, ids[counts].long(), rows[counts])
