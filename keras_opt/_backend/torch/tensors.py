"""Variable access and control flow for a step on torch."""

import contextlib
import math
from collections.abc import Callable, Sequence
from typing import Any, ClassVar

import keras
import numpy as np
import torch
from keras import Variable
from torch import Tensor

from keras_opt import _keras
from keras_opt._backend.common import cpu_multiplies_bfloat16, keras_ops_with
from keras_opt._backend.protocols import Context, Effect, Function, Tensors
from keras_opt._backend.torch import transfers
from keras_opt._types import Flag

_CPU_MULTIPLIES_BFLOAT16 = cpu_multiplies_bfloat16()


def _reduction(function: Callable[..., Tensor]) -> Callable[..., Tensor]:
    def reduce(x: Tensor, axis: int | None = None, keepdims: bool = False) -> Tensor:
        return function(x) if axis is None else function(x, axis, keepdim=keepdims)

    return reduce


def _segment_sum(data: Tensor, segments: Tensor, count: int) -> Tensor:
    return data.new_zeros((count, *data.shape[1:])).index_add_(0, segments, data)


def _product(a: Tensor, b: Tensor, transposes_a: bool, transposes_b: bool) -> Tensor:
    """On a CPU, a batched product copies a transposed operand, and a plain one does not."""
    a, b = a.mT if transposes_a else a, b.mT if transposes_b else b
    return (a[0] @ b[0])[None] if len(a) == 1 else a @ b


# Keras's versions narrow 64-bit tensors, move them to its default device, and take ten times as
# long on small ones.
ops = keras_ops_with(
    add_product=lambda x, weight, a, b, factor: torch.baddbmm(x, a, b, beta=weight, alpha=factor),
    any=_reduction(torch.any),
    argsort=lambda x: torch.argsort(x, stable=True),
    broadcast_to=torch.broadcast_to,
    clip=torch.clamp,
    concatenate=torch.cat,
    cumsum=lambda x: torch.cumsum(x, 0),
    diagonals=lambda x: torch.diagonal(x, 0, -2, -1),
    eigh=torch.linalg.eigh,
    exp=torch.exp,
    expm1=torch.expm1,
    log=torch.log,
    max=_reduction(torch.amax),
    maximum=torch.clamp_min,
    min=_reduction(torch.amin),
    minimum=torch.clamp_max,
    product=_product,
    qr=torch.linalg.qr,
    reshape=torch.reshape,
    right_shift=torch.bitwise_right_shift,
    segment_sum=_segment_sum,
    shape=lambda x: tuple(x.shape),
    size=torch.numel,
    sqrt=torch.sqrt,
    stack=torch.stack,
    stop_gradient=torch.detach,
    sum=_reduction(torch.sum),
    sum_of_squares=lambda x: torch.sum(x * x),
    swapaxes=torch.swapaxes,
    take_along_axis=torch.take_along_dim,
    take=lambda x, indices, axis: torch.index_select(x, axis, indices),
    transpose=torch.permute,
    unstack=torch.unbind,
    view=lambda x, dtype: x.view(getattr(torch, dtype)),
    where=torch.where,
    zeros_like=torch.zeros_like,
)


_FLOATS = (torch.float32, torch.bfloat16, torch.float16, torch.float64)


def _in_range(value: object, dtype: torch.dtype) -> object:
    """Maps a float too large for `dtype` to infinity, because torch would raise on it."""
    if isinstance(value, float) and dtype.is_floating_point and abs(value) > torch.finfo(dtype).max:
        return value * math.inf
    return value


def writable(variables: Sequence[Variable]) -> list[Tensor]:
    """The tensors to update in place. A stateless call gets copies, to protect its inputs."""
    if not _keras.stateless_scope():
        return _keras.storages(variables)
    return [v.assign(v.value.clone(memory_format=torch.contiguous_format)) for v in variables]


class TorchTensors(Tensors):
    ops = ops
    RETRACES_BY_ITSELF = True
    DTYPE_NAMES: ClassVar = {torch.int32: "int32", torch.int64: "int64", torch.float32: "float32"}

    def step_function(self, function: Function) -> Function:
        return torch.no_grad()(function)

    def uncompiled(self, function: Function) -> Function:
        return torch.compiler.disable(function)

    def is_traced(self, tensor: Tensor) -> bool:
        return torch.compiler.is_compiling()

    def is_compiling(self) -> bool:
        return torch.compiler.is_compiling()

    def creating_state(self, like: Variable | None) -> Context:
        value = None if like is None else _keras.storage(like)
        if value is None:
            return contextlib.nullcontext()
        return keras.device("cpu:0" if value.is_cpu else str(value.device))

    def as_tensor(self, value: object) -> Tensor:
        if isinstance(value, keras.Variable):
            return value.value
        if isinstance(value, torch.Tensor):
            return value if value.layout == torch.strided else value.to_dense()
        array = np.array(value)
        return keras.ops.convert_to_tensor(array, array.dtype.name)

    def is_plain_tensor(self, value: Tensor) -> bool:
        return type(value) is torch.Tensor and value.layout is torch.strided and not value.is_nested

    def is_plain_gradient(self, gradient: Tensor, shape: tuple[int, ...]) -> bool:
        return (
            type(gradient) is torch.Tensor
            and gradient.shape == shape
            and gradient.layout is torch.strided
            and gradient.dtype in _FLOATS
        )

    def constant(self, value: object, dtype: str, like: Tensor) -> Tensor:
        if isinstance(value, list):
            if like.is_cuda and not torch.compiler.is_compiling():
                return transfers.vector(value, getattr(torch, dtype), like.device)
            return torch.tensor(value, dtype=getattr(torch, dtype), device=like.device)
        own_dtype = getattr(torch, dtype)
        return torch.full((), _in_range(value, own_dtype), dtype=own_dtype, device=like.device)

    def arange(self, count: int, like: Tensor) -> Tensor:
        return torch.arange(count, dtype=torch.int32, device=like.device)

    def copy(self, tensor: Tensor) -> Tensor:
        return tensor.detach().clone()

    def known(self, tensor: Tensor) -> Any:
        if isinstance(tensor, torch.Tensor) and tensor.is_cpu and not torch.compiler.is_compiling():
            return tensor.tolist()
        return tensor

    def read(self, variable: Variable) -> Tensor:
        return variable.value if _keras.stateless_scope() else _keras.storage(variable)

    def write(self, variable: Variable, value: object) -> None:
        if _keras.stateless_scope() or not isinstance(variable, Variable):
            variable.assign(value)
        elif isinstance(value, torch.Tensor):
            _keras.storage(variable).copy_(value)
        else:
            stored = _keras.storage(variable)
            stored.fill_(_in_range(value, stored.dtype))

    def fetch(self, variable: Variable) -> Any:
        return None if torch.compiler.is_compiling() else self.read(variable).tolist()

    def poll(self, variable: Variable) -> Any:
        if torch.compiler.is_compiling() or _keras.stateless_scope():
            return None
        return transfers.poll(_keras.storage(variable))

    def when(self, flag: Flag, variables: Sequence[Variable], action: Effect) -> None:
        if isinstance(flag, bool) or not torch.compiler.is_compiling():
            return super().when(flag, variables, action)
        # A branch would break the graph. The compiler removes these copies.
        before = [self.read(variable).clone() for variable in variables]
        action()
        for variable, old in zip(variables, before, strict=True):
            self.write(variable, torch.where(flag, self.read(variable), old))

    def waits_to_branch(self, flag: Tensor) -> bool:
        return not (flag.is_cpu or torch.compiler.is_compiling())

    def on_device_of(self, variable: Variable) -> Context:
        return self.creating_state(None if torch.compiler.is_compiling() else variable)

    def identity(self, like: Tensor) -> Tensor:
        return torch.eye(like.shape[-1], dtype=like.dtype, device=like.device)

    def has_fast_bfloat16(self, like: Tensor) -> bool:
        if like.is_cuda:
            return torch.cuda.get_device_capability(like.device)[0] >= 8
        return like.is_cpu and _CPU_MULTIPLIES_BFLOAT16

    def is_on_cpu(self, variable: Variable) -> bool:
        return _keras.storage(variable).is_cpu

    def may_branch_around_update(self, variable: Variable) -> bool:
        return False  # branching in Python would wait for the device

    def fail_if(self, flag: Tensor, message: str, written: Sequence[Variable]) -> bool:
        if not flag.is_cpu:
            return False  # a failed device-side assertion would lose the weights on that device
        torch._assert_async(~flag, message)
        return True


tensors = TorchTensors()
