"""Lookups and sparse gradients on torch."""

from collections.abc import Sequence
from typing import Any

import torch
from keras import Variable
from torch import Tensor

from keras_opt._backend.id_errors import Check, check_id_range, raise_problem
from keras_opt._backend.sparse_rows import Found, Rows, Usage
from keras_opt._backend.torch import replicas, transfers
from keras_opt._backend.torch.row_gradient import RowGradient
from keras_opt._backend.torch.tensors import read, writable

# The first failed check that a lookup could not raise, keyed by the device and the checks.
_problems: dict[tuple[Any, tuple[Check, ...]], Tensor] = {}


def _drops_bad_ids(ids: Tensor) -> bool:
    """Whether bad ids are dropped and reported later, instead of raising at once.

    On a GPU, raising would make each lookup wait for the device, and a device-side assertion would
    leave the GPU unusable for the process.
    """
    return ids.is_cuda


def note_new_table() -> None:
    replicas.watch_for_wrappers()


def is_finding_shapes(ids: Tensor) -> bool:
    return ids.is_meta and not torch.compiler.is_exporting()


def is_exporting(ids: Tensor) -> bool:
    return ids.is_meta or torch.compiler.is_exporting() or torch.jit.is_tracing()


def may_use_kernel(tables: Sequence[Variable]) -> bool:
    return True


def needs_gradient(weights: Tensor) -> bool:
    return weights.requires_grad and torch.is_grad_enabled()


def records_gradient(table: Variable) -> bool:
    return needs_gradient(read(table))


def can_attach(tables: Sequence[Variable]) -> bool:
    return True


class _Attach(torch.autograd.Function):
    @staticmethod
    def forward(context: Any, outputs: Any, usages: Any, *tables: Tensor) -> tuple[Tensor, ...]:
        context.usages, context.tables = usages, tables
        context.set_materialize_grads(False)
        return tuple(outputs)

    @staticmethod
    def backward(context: Any, *of_outputs: Tensor) -> tuple[Any, ...]:
        by_bag: dict[int, Tensor] = {}
        parts: list[tuple[Rows, ...]] = [()] * len(context.tables)
        for usage in context.usages:
            if of_outputs[usage.output] is None:
                continue
            if usage.output not in by_bag:
                # A copy, since autograd may hand the same memory to a parameter, and add to it.
                own = of_outputs[usage.output].clone(memory_format=torch.contiguous_format)
                by_bag[usage.output] = own.view(-1, context.tables[usage.table].shape[1])
            parts[usage.table] += (usage.gradient(by_bag[usage.output]),)
        pairs = zip(parts, context.tables, strict=True)
        gradients = [RowGradient.of(own, table) if own else None for own, table in pairs]
        if any(values.requires_grad for values in by_bag.values()):
            # A second derivative needs an ordinary tensor that autograd can track.
            gradients = [each if each is None else each.to_dense() for each in gradients]
        return None, None, *gradients


def attach_gradient(
    outputs: list[Tensor], tables: Sequence[Variable], usages: Sequence[Usage]
) -> list[Tensor]:
    return list(_Attach.apply(outputs, usages, *map(read, tables)))


def as_bags(value: Any) -> tuple[Tensor, Tensor] | None:
    if not is_sparse(value):
        return None
    if value.layout == torch.jagged:
        value = value.contiguous()
        return value.values(), value.offsets().diff()
    if value.is_nested:
        bags = value.unbind()
        return torch.cat(bags), torch.tensor([len(bag) for bag in bags], device=value.device)
    value = value.to_sparse_coo().coalesce()
    return value.values(), torch.bincount(value.indices()[0], minlength=len(value))


def is_sparse(value: Any) -> bool:
    return isinstance(value, Tensor) and (value.layout != torch.strided or value.is_nested)


def padded(gradient: Any) -> Any:
    return gradient


@torch.compiler.disable
def find_rows(gradient: Any) -> Found | None:
    if isinstance(gradient, RowGradient) and gradient.has_rows:
        return Found(gradient.content.parts, is_checked=True)
    if not (isinstance(gradient, Tensor) and gradient.is_sparse and gradient.sparse_dim() == 1):
        return None
    return Found((Rows(gradient._indices()[0], gradient._values()),), is_checked=False)


def dense_shape(gradient: Any) -> tuple[int, ...] | None:
    return tuple(gradient.shape)


def sparse_for_stock(rows: Rows, shape: tuple[int, ...]) -> Any:
    return None


@torch.compiler.disable
def checked_ids(ids: Tensor, rows: int, table: str) -> Tensor:
    if not ids.numel() or ids.is_meta:
        return ids
    lowest, highest = torch.aminmax(ids)
    if not _drops_bad_ids(ids):
        check_id_range(lowest.item(), highest.item(), table, rows)
        return ids
    is_bad = (ids < 0) | (ids >= rows)
    bad_id = torch.where(lowest < 0, lowest, highest).clamp(1 - 2**31, 2**31 - 1)
    reported(torch.stack([is_bad.any(), bad_id]).int(), (Check(table, rows),), [])
    return ids.masked_fill(is_bad, rows)


def reported(problem: Tensor, checks: tuple[Check, ...], results: list[Tensor]) -> list[Tensor]:
    if not _drops_bad_ids(problem):
        raise_problem(problem.tolist(), checks)
        return results
    if (key := (problem.device, checks)) not in _problems:
        with torch.inference_mode(False):  # or training could not write to it afterwards
            _problems[key] = torch.zeros(2, dtype=torch.int32, device=problem.device)
    first = _problems[key]
    if any(transfers.poll(first.copy_(torch.where(first[0] > 0, first, problem))) or ()):
        warn_of_dropped_ids()
    return results


def warn_of_dropped_ids() -> None:
    for (_, checks), problem in _problems.items():
        number, value = problem.tolist()
        if number:
            problem.zero_()
            checks[number - 1].warn(value)


def read_rows(variable: Variable, ids: Tensor) -> Tensor:
    return read(variable).index_select(0, ids.clamp_max(variable.shape[0] - 1))


@torch.compiler.disable
def write_rows(variable: Variable, ids: Tensor, rows: Tensor) -> None:
    counts = ids < variable.shape[0]
    writable([variable])[0].index_copy_(0, ids[counts].long(), rows[counts])
