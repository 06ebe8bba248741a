"""Views a batch of kernels as a batch of matrices, and back."""

import dataclasses
import math
from typing import Self

from keras_opt._arguments.layouts import Layout
from keras_opt._backend import ops
from keras_opt._trace.values import Shape
from keras_opt._types import Tensor


@dataclasses.dataclass(frozen=True)
class Folding:
    """One kernel is `count` matrices of the shape [inputs, outputs]."""

    order: tuple[int, ...]  # of the kernel's axes: those of the stack, the inputs, the outputs
    stack: int
    inputs: int
    pieces: int
    outputs: int

    @classmethod
    def of(cls, layout: Layout, shape: Shape) -> Self:
        stack = [i for i in range(len(shape)) if i not in (*layout.inputs, *layout.outputs)]
        count, inputs, outputs = (
            math.prod(shape[i] for i in axes) for axes in (stack, layout.inputs, layout.outputs)
        )
        order = *stack, *layout.inputs, *layout.outputs
        return cls(order, count, inputs, layout.pieces, outputs // layout.pieces)

    @property
    def count(self) -> int:
        return self.stack * self.pieces

    def __str__(self) -> str:
        return f"{self.count} x " * (self.count > 1) + f"[{self.inputs}, {self.outputs}]"

    def folded(self, kernels: Tensor) -> Tensor:
        x = _permuted(kernels, self.order)
        if self.pieces > 1:
            x = ops.swapaxes(ops.reshape(x, (-1, self.inputs, self.pieces, self.outputs)), 1, 2)
        return ops.reshape(x, (-1, self.inputs, self.outputs))

    def unfolded(self, matrices: Tensor, like: Tensor) -> Tensor:
        x, (batch, *shape) = matrices, like.shape
        if self.pieces > 1:
            x = ops.swapaxes(ops.reshape(x, (-1, self.pieces, self.inputs, self.outputs)), 1, 2)
        x = ops.reshape(x, (batch, *(shape[i] for i in self.order)))
        return _permuted(x, tuple(map(self.order.index, range(len(shape)))))


def _permuted(x: Tensor, order: tuple[int, ...]) -> Tensor:
    is_needed = order != tuple(sorted(order))
    return ops.transpose(x, (0, *(i + 1 for i in order))) if is_needed else x
