"""Runs the function of an `ops.whole` on real tensors."""

import functools
from collections.abc import Sequence

import keras

from keras_opt import _keras
from keras_opt._backend import ops, tensors
from keras_opt._kernels.formats import wide_dtype
from keras_opt._kernels.parameter import Parameter
from keras_opt._trace.trace import Graph, WholeCall
from keras_opt._trace.values import Shape, Source
from keras_opt._types import Tensor, Variable


def batches(call: WholeCall, parameters: Sequence[Parameter]) -> list[list[Parameter]]:
    """Splits a bucket's `parameters` into batches of one shape and dtype."""
    by_type: dict[object, list[Parameter]] = {}
    for parameter in parameters:
        key = (parameter.shape, parameter.wide_dtype) if call.is_batched else parameter
        by_type.setdefault(key, []).append(parameter)
    return list(by_type.values())


def stacked(values: Sequence[Tensor]) -> Tensor:
    return ops.stack(list(values)) if len(values) > 1 else values[0][None]


def results_of(
    call: WholeCall, arguments: Sequence[Tensor], shapes: list[Shape], batch: Sequence[Parameter]
) -> list[Tensor]:
    """The results of the first variable of the batch, then those of the second, and so on."""
    if not call.is_batched:
        return _called(call, arguments, shapes, batch[0].variable)
    results = _called(call, arguments, [(len(batch), *x) for x in shapes], batch[0].variable)
    each = (ops.unstack(x) if len(batch) > 1 else [ops.reshape(x, x.shape[1:])] for x in results)
    return [result for own in zip(*each, strict=True) for result in own]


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
