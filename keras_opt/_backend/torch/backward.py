"""Hears of each gradient as the backward pass of one loss makes it."""

from collections.abc import Callable, Sequence
from typing import Protocol

import torch
import torch.distributed as dist
from keras import Variable
from torch import Tensor

from keras_opt import _keras


class Listener(Protocol):
    def take(self, position: int, gradient: Tensor) -> bool:
        """Returns whether it has taken the gradient, which the variable then gives up."""

    def end_backward(self) -> None:
        """Called if the pass reaches its end."""


def obstacle() -> str | None:
    """Why no variable may change during a backward pass in this process."""
    if dist.is_available() and dist.is_initialized() and dist.get_world_size() > 1:
        return "several processes must average their gradients first. Use `shard_state=True`"
    return None


def can_watch(loss: object) -> bool:
    is_eager = not (torch.compiler.is_compiling() or _keras.stateless_scope())
    return is_eager and isinstance(loss, Tensor) and loss.grad_fn is not None


def current_pass() -> int | None:
    number = torch._C._current_graph_task_id()
    return None if number < 0 else number


def watched(loss: Tensor, on_start: Callable[[], None]) -> Tensor:
    """A copy of `loss`. `on_start` is called when a backward pass goes through it."""
    own = loss.clone()
    own.register_hook(lambda gradient: on_start())
    return own


def listen(variables: Sequence[tuple[int, Variable]], listener: Listener) -> Callable[[], None]:
    """Listens to the pass that is under way, and to no other. Returns what stops it."""
    own_pass = current_pass()

    def hook_for(position: int) -> Callable[[Tensor], None]:
        def hook(parameter: Tensor) -> None:
            if current_pass() == own_pass and listener.take(position, parameter.grad):
                parameter.grad = None

        return hook

    parameters = ((position, _keras.storage(variable)) for position, variable in variables)
    handles = [
        parameter.register_post_accumulate_grad_hook(hook_for(position))
        for position, parameter in parameters
        if parameter.requires_grad
    ]

    def stop() -> None:
        while handles:
            handles.pop().remove()

    torch.autograd.Variable._execution_engine.queue_callback(listener.end_backward)
    return stop
