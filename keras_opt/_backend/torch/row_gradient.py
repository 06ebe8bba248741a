"""The gradient of a lookup on torch. It holds sparse rows, and becomes dense on demand.

torch's own sparse tensors would work for our optimizers, but most of Keras's fail on them, and a
layer cannot know which optimizer will train it.
"""

import dataclasses
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.utils._pytree import tree_map_only

from keras_opt._backend.sparse_rows import Rows
from keras_opt._backend.torch.tensors import ops

_aten = torch.ops.aten


@dataclasses.dataclass
class _Content:
    """The data that all aliases of a gradient share. Once `dense` is set, it replaces `parts`."""

    parts: tuple[Rows, ...]
    dense: Tensor = None


class RowGradient(torch.Tensor):
    content: _Content

    __torch_function__ = torch._C._disabled_torch_function_impl

    @staticmethod
    def __new__(cls: type, content: _Content, like: Tensor) -> "RowGradient":
        gradient = torch.Tensor._make_wrapper_subclass(
            cls, like.shape, dtype=like.dtype, device=like.device
        )
        gradient.content = content
        return gradient

    @classmethod
    def of(cls, parts: tuple[Rows, ...], like: Tensor) -> "RowGradient":
        return cls(_Content(parts), like)

    @property
    def has_rows(self) -> bool:
        # Not `is_sparse`: `torch.export` inspects each gradient, and fails on a strided one that
        # claims to be sparse.
        return self.content.dense is None

    def coalesce(self) -> Tensor:
        """Converts the gradient to a torch sparse COO tensor."""
        if not self.has_rows:
            return self.content.dense.to_sparse(1)
        ids, values = self._flat()
        return torch.sparse_coo_tensor(
            ids[None], values, self.shape, check_invariants=False
        ).coalesce()

    def to_dense(self, *args: object, **kwargs: object) -> Tensor:
        if not self.has_rows:
            return self.content.dense
        return torch.zeros(self.shape, dtype=self.dtype, device=self.device).index_add_(
            0, *self._flat()
        )

    def numpy(self, *, force: bool = False) -> object:
        return self.to_dense().numpy(force=force)

    def __repr__(self) -> str:
        return f"RowGradient({self.coalesce() if self.has_rows else self.content.dense})"

    def _flat(self) -> tuple[Tensor, Tensor]:
        parts = self.content.parts
        ids = torch.cat([ops.cast(part.ids, "int64") for part in parts])
        values = torch.cat([part.per_id(ops) for part in parts])
        counts = ids < self.shape[0]
        return ids[counts], values[counts].to(self.dtype)

    def _densified(self) -> Tensor:
        self.content.dense, self.content.parts = self.to_dense(), ()
        return self.content.dense

    @classmethod
    def __torch_dispatch__(
        cls, func: Callable[..., object], types: object, args: Any = (), kwargs: Any = None
    ) -> object:
        # Autograd applies only the ops below on the way to `.grad`, so these keep the rows sparse.
        if func in (_aten.detach.default, _aten.alias.default):
            return cls(args[0].content, args[0])
        if not kwargs and all(isinstance(arg, cls) and arg.has_rows for arg in args):
            parts = tuple(part for arg in args for part in arg.content.parts)
            if func in (_aten.add.Tensor, _aten.clone.default):
                return cls.of(parts, args[0])
            if func in (_aten.add_.Tensor, _aten.zero_.default):
                nothing = Rows(parts[0].ids[:0], parts[0].values[:0])
                args[0].content.parts = parts if func is _aten.add_.Tensor else (nothing,)
                return args[0]
        args, kwargs = tree_map_only(cls, cls._densified, (args, kwargs or {}))
        return func(*args, **kwargs)
