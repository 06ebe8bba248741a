"""Runs the function of an `ops.whole` on real tensors."""

import functools
from collections.abc import Iterator, Sequence
from typing import NamedTuple

import keras

from keras_opt import _keras
from keras_opt._backend import ops, tensors
from keras_opt._kernels.formats import wide_dtype
from keras_opt._kernels.parameter import Parameter
from keras_opt._kernels.scalars import any_of, never, select
from keras_opt._trace.trace import Graph, WholeCall
from keras_opt._trace.values import Source
from keras_opt._types import Flag, Tensor, Variable

# The maximum number of elements in a batch. It limits the size of the function's temporaries, so
# that on a CPU they fit in the cache.
_BATCH_ON_GPU, _BATCH_ON_CPU = 1 << 24, 1 << 22


class Operands(NamedTuple):
    """One variable's operands for a call of `ops.whole`."""

    arguments: list[Tensor]
    likes: list[Tensor]
    is_due: Flag  # if not, the results are `likes`


def batches(call: WholeCall, parameters: Sequence[Parameter]) -> Iterator[list[Parameter]]:
    """Splits `parameters` into batches of one shape and dtype."""
    most = _BATCH_ON_CPU if tensors.is_on_cpu(parameters[0].variable) else _BATCH_ON_GPU
    by_type: dict[object, list[Parameter]] = {}
    for parameter in parameters:
        by_type.setdefault((parameter.shape, parameter.wide_dtype), []).append(parameter)
    for alike in by_type.values():
        size = max(most // max(alike[0].size, 1), 1) if call.is_batched else 1
        yield from (alike[start : start + size] for start in range(0, len(alike), size))


def results_of(call: WholeCall, batch: Sequence[Operands], first: Parameter) -> list[list[Tensor]]:
    """For each variable of the batch, the list of its results."""
    count, is_due = call.result_count, any_of([each.is_due for each in batch])
    if never(is_due) or not first.size:
        return [each.likes for each in batch]

    def run() -> list[Tensor]:
        shapes = [tuple(like.shape) for like in batch[0].likes]
        if not call.is_batched:
            return _called(call, batch[0].arguments, shapes, first.variable)
        arguments = zip(*(each.arguments for each in batch), strict=True)
        stacked = [ops.stack(list(x)) if len(x) > 1 else x[0][None] for x in arguments]
        results = _called(call, stacked, [(len(batch), *shape) for shape in shapes], first.variable)
        return [
            select(each.is_due, result[i], like) if len(batch) > 1 else result[i]
            for i, each in enumerate(batch)
            for result, like in zip(results, each.likes, strict=True)
        ]

    flat = tensors.either_way(is_due, run, [like for each in batch for like in each.likes])
    return [list(flat[start : start + count]) for start in range(0, len(flat), count)]


def check_shapes(graph: Graph, variable: Variable) -> None:
    """Runs the user's `ops.whole` functions on placeholders, to check their result shapes.

    This must happen before training, because an error inside JAX's `fit` loses the model's weights.
    """
    shape, dtype = tuple(variable.shape), wide_dtype(variable.dtype)
    if 0 in shape:
        return
    for term in graph.terms:
        if term.op is Source.CALL and not term.detail.is_built_in:
            call, batch = term.detail, (1,) * term.detail.is_batched
            shapes = [(*batch, *graph.terms[x].shape(shape)) for x in term.operands]
            values = [keras.KerasTensor(each, dtype) for each in shapes[: call.tensor_count]]
            wanted = shapes[call.tensor_count :][: call.result_count]
            _keras.call_on_placeholders(
                functools.partial(_called, call, shapes=wanted, variable=variable), values
            )


def _called(
    call: WholeCall, values: Sequence[Tensor], shapes: list[tuple[int, ...]], variable: Variable
) -> list[Tensor]:
    remaining = iter(values)
    with tensors.on_device_of(variable):
        results = call.function(
            *(next(remaining) if x is call.TENSOR else x for x in call.arguments)
        )
    listed = list(results) if call.returns_several and isinstance(results, Sequence) else [results]
    found = [tuple(x.shape) if ops.is_tensor(x) else type(x).__name__ for x in listed]
    if found != shapes:
        raise ValueError(
            f"The function of `ops.whole` in {call.line} must return tensors of shapes {shapes} "
            f"for '{variable.path}'. Received: {found}. Compute them with `keras.ops`. For a "
            "result of another shape, pass a value of that shape as `like`, such as `like=h.rate` "
            "for one number."
        )
    listed = [ops.cast(x, wide_dtype(variable.dtype)) for x in listed]
    # A user's result may be a view of a slot that the kernel is about to overwrite.
    return listed if call.is_built_in else [tensors.copy(x) for x in listed]
