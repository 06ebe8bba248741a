"""Keeps our tables out of DistributedDataParallel's dense buckets, and exchanges their rows.

DDP's guarantee still holds: after a backward pass outside `no_sync`, `.grad` is the mean over the
processes. So this works with any optimizer, and with code that reads the gradients before the step.
"""

import enum
import functools
import weakref

import keras
import torch
import torch.distributed as dist
from torch import Tensor
from torch.nn.parallel import DistributedDataParallel

from keras_opt import _keras
from keras_opt._backend.sparse_rows import TABLE_MARK, Rows, joined
from keras_opt._backend.torch.row_gradient import RowGradient
from keras_opt._backend.torch.tensors import ops


@functools.cache
def watch_for_wrappers() -> None:
    """Installs a global hook to see each new DDP wrapper, since `fit` creates one internally."""
    torch.nn.modules.module.register_module_module_registration_hook(_take_tables)


def _take_tables(wrapper: torch.nn.Module, name: str, model: torch.nn.Module) -> None:
    """Makes a new DDP wrapper ignore our tables, and sets up their exchange.

    The hook fires when DDP stores its model, which is after DDP has read the parameters to ignore
    and before it fills its buckets.
    """
    if not isinstance(wrapper, DistributedDataParallel) or name != "module":
        return
    ignored = getattr(wrapper, "parameters_to_ignore", None)
    if ignored is None or hasattr(wrapper, "reducer"):
        return
    names = _names_by_parameter(model)
    reduced = [p for p in names if p.requires_grad and ignored.isdisjoint(names[p])]
    ours = _tables_in(model)
    tables = [parameter for parameter in reduced if parameter in ours]
    if tables and len(tables) == len(reduced):
        # DDP refuses a model that leaves it nothing to reduce.
        smallest = min(tables, key=torch.numel)
        tables = [table for table in tables if table is not smallest]
    if not tables:
        return
    for table in tables:
        ignored.update(names[table])
        dist.broadcast(table.detach(), group=wrapper.process_group, group_src=0)
    wrapper.keras_opt_tables = tables
    wrapper.register_forward_hook(_after_forward)


def _names_by_parameter(model: torch.nn.Module) -> dict[Tensor, list[str]]:
    """All names of each parameter, all of which DDP must ignore.

    Keras registers a variable in every layer that encloses it.
    """
    names: dict[Tensor, list[str]] = {}
    for path, module in model.named_modules():
        for name, parameter in module.named_parameters(recurse=False):
            full_name = f"{path}.{name}"
            names.setdefault(parameter, []).extend((full_name, full_name.removeprefix(".")))
    return names


def _tables_in(model: torch.nn.Module) -> set[Tensor]:
    layers = [module for module in model.modules() if isinstance(module, keras.Layer)]
    return {_keras.storage(v) for layer in layers for v in layer.weights if hasattr(v, TABLE_MARK)}


# Kept outside the wrapper, because a copied wrapper has new parameters that need new hooks.
_exchanges: "weakref.WeakKeyDictionary[torch.nn.Module, _Exchange]" = weakref.WeakKeyDictionary()


@torch.compiler.disable
def _after_forward(wrapper: DistributedDataParallel, inputs: object, outputs: object) -> None:
    if not torch.is_grad_enabled():
        return
    if wrapper._join_config.enable:
        raise RuntimeError(
            "keras_opt's tables cannot be trained inside `join()`: a process that has run out of "
            "batches would not send its rows. Give each process the same number of batches."
        )
    if wrapper not in _exchanges:
        _exchanges[wrapper] = _Exchange(wrapper)
    _exchanges[wrapper].expect_backward(wrapper.require_backward_grad_sync)


class _Form(enum.IntEnum):
    """The form of a table's gradient. All processes use the highest form that any of them has."""

    NONE = 0
    ROWS = 1
    DENSE = 2


class _Exchange:
    """Averages the gradients of one wrapper's tables at the end of a backward pass."""

    def __init__(self, wrapper: DistributedDataParallel) -> None:
        self._tables, self._group = wrapper.keras_opt_tables, wrapper.process_group
        self._size = dist.get_world_size(self._group)
        self._is_due = False
        # Rows that were already exchanged. Sending them again would duplicate them in each pass.
        self._shared: list[tuple[Rows, ...]] = [()] * len(self._tables)
        # Hook all parameters, since a process must join the exchange even if it used no table.
        for parameter in wrapper.parameters():
            if parameter.requires_grad:
                hook = parameter.register_post_accumulate_grad_hook(self._on_gradient)
                weakref.finalize(wrapper, hook.remove)

    def expect_backward(self, synchronizes: bool) -> None:
        self._is_due = synchronizes

    def _on_gradient(self, parameter: Tensor) -> None:
        if self._is_due:
            self._is_due = False
            torch.autograd.Variable._execution_engine.queue_callback(self._average)

    @torch.no_grad()
    def _average(self) -> None:
        # Reentrant checkpointing nests backward passes, so stay armed while an outer one runs.
        # After the outermost, disarm: a backward pass that bypasses the wrapper must stay local.
        self._is_due = torch._C._current_autograd_node() is not None
        offers = [self._offer(i) for i in range(len(self._tables))]
        header = [(form, len(rows.ids), len(rows.values)) for form, rows in offers]
        headers = self._from_all(torch.tensor(header, device=self._tables[0].device))
        for i, (table, (_, rows)) in enumerate(zip(self._tables, offers, strict=True)):
            forms, counts, heights = zip(*(each[i].tolist() for each in headers), strict=True)
            if max(forms) == _Form.DENSE:
                table.grad = self._dense_mean(table)
            elif max(forms) == _Form.ROWS:
                self._shared[i] += (self._mean_of_rows(rows, counts, heights),)
                table.grad = RowGradient.of(self._shared[i], table)

    def _offer(self, i: int) -> tuple[_Form, Rows]:
        """The form of this process's gradient for table `i`, and the rows not yet exchanged."""
        table = self._tables[i]
        gradient = table.grad
        has_rows = isinstance(gradient, RowGradient) and gradient.has_rows
        parts = gradient.content.parts if has_rows else ()
        known = set(map(id, self._shared[i]))
        self._shared[i] = tuple(part for part in parts if id(part) in known)
        new = [part for part in parts if id(part) not in known]
        form = _Form.ROWS if has_rows else _Form.NONE if gradient is None else _Form.DENSE
        no_ids = table.new_empty(0, dtype=torch.int32)
        no_values = table[:0].to(torch.promote_types(table.dtype, torch.float32))
        nothing = Rows(no_ids, no_values, no_ids, no_values[:, 0])
        rows = joined([nothing, *(part for part in new if len(part.ids))], ops)
        assert rows.sources is not None
        assert rows.scales is not None
        # Send neither padding ids nor the rows of `values` that belong to other tables.
        is_kept = rows.ids < len(table)
        used, sources = torch.unique(rows.sources[is_kept], return_inverse=True)
        ids = ops.cast(rows.ids[is_kept], "int64")
        return form, Rows(ids, rows.values[used], sources, rows.scales[is_kept])

    def _dense_mean(self, table: Tensor) -> Tensor:
        own = torch.zeros_like(table) if table.grad is None else table.grad.to_dense()
        mean = (own / self._size).contiguous()
        dist.all_reduce(mean, group=self._group)
        return mean

    def _mean_of_rows(self, rows: Rows, counts: tuple[int, ...], heights: tuple[int, ...]) -> Rows:
        """Averages rows over the processes, sending each bag's gradient only once.

        `counts` and `heights` are the numbers of ids and of bags in each process.
        """
        sources = rows.sources + sum(heights[: dist.get_rank(self._group)])  # type: ignore[operator]
        ids, sources = self._joined(torch.stack([rows.ids, sources], 1), list(counts)).unbind(1)
        values = self._joined(rows.values / self._size, list(heights))
        return Rows(ids, values, sources.int(), self._joined(rows.scales, list(counts)))

    def _joined(self, own: Tensor, lengths: list[int]) -> Tensor:
        """Concatenates every process's tensor. They are padded, as all-gather needs equal sizes."""
        if not any(lengths):
            return own
        padded = torch.cat([own, own.new_zeros((max(lengths) - len(own), *own.shape[1:]))])
        return torch.cat([x[:n] for x, n in zip(self._from_all(padded), lengths, strict=True)])

    def _from_all(self, own: Tensor) -> list[Tensor]:
        received = [torch.empty_like(own) for _ in range(self._size)]
        dist.all_gather(received, own, group=self._group)
        return received
