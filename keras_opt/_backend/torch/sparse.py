"""Lookups and sparse gradients on torch."""

from collections.abc import Sequence

import torch
from keras import Variable
from torch import Tensor
from torch.autograd.function import FunctionCtx

from keras_opt._backend.id_errors import Check, check_id_range, raise_problem
from keras_opt._backend.protocols import Sparse
from keras_opt._backend.sparse_rows import Found, Rows, Usage, rows_by_table
from keras_opt._backend.torch import replicas, transfers
from keras_opt._backend.torch.row_gradient import RowGradient
from keras_opt._backend.torch.tensors import tensors, writable

# The first failed check that a lookup could not raise, keyed by the device and the checks.
_problems: dict[tuple[torch.device, tuple[Check, ...]], Tensor] = {}


def _drops_bad_ids(ids: Tensor) -> bool:
    """Whether bad ids are dropped and reported later, instead of raising at once.

    On a GPU, raising would make each lookup wait for the device, and a device-side assertion would
    leave the GPU unusable for the process.
    """
    return ids.is_cuda


class _Attach(torch.autograd.Function):
    @staticmethod
    def forward(
        context: FunctionCtx, outputs: list[Tensor], usages: Sequence[Usage], *tables: Tensor
    ) -> tuple[Tensor, ...]:
        context.usages, context.tables = usages, tables
        context.set_materialize_grads(False)
        return tuple(outputs)

    @staticmethod
    def backward(context: FunctionCtx, *of_outputs: Tensor) -> tuple[Tensor | None, ...]:
        def by_bag(usage: Usage) -> Tensor | None:
            if (gradient := of_outputs[usage.output]) is None:
                return None
            # A copy, since autograd may hand the same memory to a parameter, and add to it.
            own = gradient.clone(memory_format=torch.contiguous_format)
            return own.view(-1, context.tables[usage.table].shape[1])

        parts = rows_by_table(context.usages, len(context.tables), by_bag)
        pairs = zip(parts, context.tables, strict=True)
        gradients = [RowGradient.of(own, table) if own else None for own, table in pairs]
        if any(each is not None and each.requires_grad for each in of_outputs):
            # A second derivative needs an ordinary tensor that autograd can track.
            gradients = [each if each is None else each.to_dense() for each in gradients]
        return None, None, *gradients


class TorchSparse(Sparse):
    def note_new_table(self) -> None:
        replicas.watch_for_wrappers()

    def is_finding_shapes(self, ids: Tensor) -> bool:
        return ids.is_meta and not torch.compiler.is_exporting()

    def is_exporting(self, ids: Tensor) -> bool:
        return ids.is_meta or torch.compiler.is_exporting() or torch.jit.is_tracing()

    def needs_gradient(self, weights: Tensor) -> bool:
        return weights.requires_grad and torch.is_grad_enabled()

    def records_gradient(self, table: Variable) -> bool:
        return self.needs_gradient(tensors.read(table))

    def attach_gradient(
        self, outputs: list[Tensor], tables: Sequence[Variable], usages: Sequence[Usage]
    ) -> list[Tensor]:
        return list(_Attach.apply(outputs, usages, *map(tensors.read, tables)))

    def as_bags(self, value: Tensor) -> tuple[Tensor, Tensor] | None:
        if not self.is_sparse(value):
            return None
        if value.layout == torch.jagged:
            value = value.contiguous()
            return value.values(), value.offsets().diff()
        if value.is_nested:
            bags = value.unbind()
            return torch.cat(bags), torch.tensor([len(bag) for bag in bags], device=value.device)
        value = value.to_sparse_coo().coalesce()
        return value.values(), torch.bincount(value.indices()[0], minlength=len(value))

    def is_sparse(self, value: object) -> bool:
        return isinstance(value, Tensor) and (value.layout != torch.strided or value.is_nested)

    @tensors.uncompiled
    def find_rows(self, gradient: Tensor) -> Found | None:
        if isinstance(gradient, RowGradient) and gradient.has_rows:
            return Found(gradient.content.parts, is_checked=True, shape=gradient.shape)
        if not (isinstance(gradient, Tensor) and gradient.is_sparse and gradient.sparse_dim() == 1):
            return None
        rows = Rows(gradient._indices()[0], gradient._values())
        return Found((rows,), is_checked=False, shape=gradient.shape)

    @tensors.uncompiled
    def checked_ids(self, ids: Tensor, rows: int, table: str) -> Tensor:
        if not ids.numel() or ids.is_meta:
            return ids
        lowest, highest = torch.aminmax(ids)
        if not _drops_bad_ids(ids):
            check_id_range(lowest.item(), highest.item(), table, rows)
            return ids
        is_bad = (ids < 0) | (ids >= rows)
        bad_id = torch.where(lowest < 0, lowest, highest).clamp(1 - 2**31, 2**31 - 1)
        self.reported(torch.stack([is_bad.any(), bad_id]).int(), (Check(table, rows),), [])
        return ids.masked_fill(is_bad, rows)

    def reported(
        self, problem: Tensor, checks: tuple[Check, ...], results: list[Tensor]
    ) -> list[Tensor]:
        if not _drops_bad_ids(problem):
            raise_problem(problem.tolist(), checks)
            return results
        if (key := (problem.device, checks)) not in _problems:
            with torch.inference_mode(False):  # or training could not write to it afterwards
                _problems[key] = torch.zeros(2, dtype=torch.int32, device=problem.device)
        first = _problems[key]
        if any(transfers.poll(first.copy_(torch.where(first[0] > 0, first, problem))) or ()):
            self.warn_of_dropped_ids()
        return results

    def warn_of_dropped_ids(self) -> None:
        for (_, checks), problem in _problems.items():
            number, value = problem.tolist()
            if number:
                problem.zero_()
                checks[number - 1].warn(value)

    def read_rows(self, variable: Variable, ids: Tensor) -> Tensor:
        return tensors.read(variable).index_select(0, ids.clamp_max(variable.shape[0] - 1))

    @tensors.uncompiled
    def write_rows(self, variable: Variable, ids: Tensor, rows: Tensor) -> None:
        counts = ids < variable.shape[0]
        writable([variable])[0].index_copy_(0, ids[counts].long(), rows[counts])


sparse = TorchSparse()
