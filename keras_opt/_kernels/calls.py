"""Runs the function of an `ops.whole` on real tensors."""

from collections.abc import Iterator, Sequence
from typing import NamedTuple

from keras_opt._backend import ops, tensors
from keras_opt._kernels.parameter import Parameter
from keras_opt._kernels.scalars import any_of, never, select
from keras_opt._kernels.trace import Call
from keras_opt._types import Flag, Tensor

_MOST_IN_A_BATCH = 1 << 24  # values, which bounds the memory of the function's own temporaries


class Operands(NamedTuple):
    """Those of one variable."""

    arguments: list[Tensor]
    likes: list[Tensor]
    is_due: Flag  # if not, the results are `likes`


def batches(call: Call, parameters: Sequence[Parameter]) -> Iterator[list[Parameter]]:
    """The `parameters` of one call have one shape, since each shape is traced for itself."""
    size = max(_MOST_IN_A_BATCH // max(parameters[0].size, 1), 1) if call.is_batched else 1
    for dtype in ("float32", "float64"):
        alike = [parameter for parameter in parameters if parameter.wide_dtype == dtype]
        yield from (alike[start : start + size] for start in range(0, len(alike), size))


def results_of(call: Call, batch: Sequence[Operands], first: Parameter) -> list[list[Tensor]]:
    """For each variable of the batch, the list of its results."""
    count, is_due = call.result_count, any_of([each.is_due for each in batch])
    if never(is_due) or not first.size:
        return [each.likes for each in batch]

    def run() -> list[Tensor]:
        shapes = [tuple(like.shape) for like in batch[0].likes]
        if not call.is_batched:
            return _called(call, batch[0].arguments, shapes, first)
        arguments = zip(*(each.arguments for each in batch), strict=True)
        stacked = [ops.stack(list(x)) if len(x) > 1 else x[0][None] for x in arguments]
        results = _called(call, stacked, [(len(batch), *shape) for shape in shapes], first)
        return [
            select(each.is_due, result[i], like) if len(batch) > 1 else result[i]
            for i, each in enumerate(batch)
            for result, like in zip(results, each.likes, strict=True)
        ]

    flat = tensors.either_way(is_due, run, [like for each in batch for like in each.likes])
    return [list(flat[start : start + count]) for start in range(0, len(flat), count)]


def _called(
    call: Call, values: Sequence[Tensor], shapes: list[tuple[int, ...]], first: Parameter
) -> list[Tensor]:
    remaining = iter(values)
    with tensors.beside(first.variable):
        results = call.function(
            *(next(remaining) if x is call.TENSOR else x for x in call.arguments)
        )
    listed = list(results) if call.returns_several and isinstance(results, Sequence) else [results]
    found = [tuple(x.shape) if ops.is_tensor(x) else type(x).__name__ for x in listed]
    if found != shapes:
        raise ValueError(
            f"The function of `ops.whole` in {call.line} must return tensors of shapes {shapes} "
            f"for '{first.variable.path}'. Received: {found}. Pass values with the shapes of its "
            "results as `like`."
        )
    return [ops.cast(x, first.wide_dtype) for x in listed]
