"""Reads each variable's `Layout` from the layer that owns it."""

from collections.abc import Iterable, Iterator
from typing import TypeAlias

import keras
from keras import layers

from keras_opt import _keras
from keras_opt._arguments.layouts import HEAD, MATRIX, TABLE, UNKNOWN, VECTOR, Layout
from keras_opt._backend import modules
from keras_opt._types import Variable

Layouts: TypeAlias = dict[int, Layout]  # by the id of the variable

_CONVOLUTIONS = layers.Conv1D, layers.Conv2D, layers.Conv3D
_TRANSPOSED = layers.Conv1DTranspose, layers.Conv2DTranspose, layers.Conv3DTranspose
_DEPTHWISE = layers.DepthwiseConv1D, layers.DepthwiseConv2D
_SEPARABLE = layers.SeparableConv1D, layers.SeparableConv2D
_GATES = {
    **dict.fromkeys((layers.LSTMCell, layers.ConvLSTM1D, layers.ConvLSTM2D, layers.ConvLSTM3D), 4),
    layers.GRUCell: 3,
    layers.SimpleRNNCell: 1,
}
_ELEMENTWISE: tuple[type[keras.Layer], ...] = (
    layers.BatchNormalization,
    layers.GroupNormalization,
    layers.LayerNormalization,
    layers.RMSNormalization,
    layers.PReLU,
)
_PROJECTIONS = layers.Dense, layers.EinsumDense, *_CONVOLUTIONS, *_TRANSPOSED
_WITH_KERNELS: tuple[type[keras.Layer], ...] = *_PROJECTIONS, *_DEPTHWISE, *_SEPARABLE, *_GATES


def layouts_in(model: keras.Layer) -> Layouts:
    """For all weights of a model or a layer. Only a model of several layers has a head."""
    found = {id(variable): Layout.of_bare(variable) for variable in model.weights}
    told = [pair for layer in _keras.sublayers(model) for pair in _told_by(layer)]
    # Tables come last, so that one which is tied to a kernel stays a table.
    found |= {id(v): layout for v, layout in sorted(told, key=lambda x: x[1].role == TABLE)}
    if isinstance(model, keras.Model):
        for layer in _last_layers(model, found):
            if len(layer.weights) < len(model.weights):
                found |= {id(v): found[id(v)]._replace(role=HEAD) for v in _kernels(layer, found)}
    return found


def _told_by(layer: keras.Layer) -> Iterator[tuple[Variable, Layout]]:
    if modules and isinstance(layer, layers.TorchModuleWrapper):
        yield from _of_torch_module(layer)
    elif isinstance(layer, _ELEMENTWISE):
        yield from ((variable, Layout(VECTOR)) for variable in layer.weights)
    elif isinstance(layer, _WITH_KERNELS):
        kernels = (x for x in layer.weights if x.name.endswith("kernel") and len(x.shape) > 1)
        yield from ((kernel, _of_kernel(layer, kernel)) for kernel in kernels)


def _of_kernel(layer: keras.Layer, kernel: Variable) -> Layout:
    rank = len(kernel.shape)
    window = tuple(range(rank - 2))  # a convolution's spatial axes
    if isinstance(layer, layers.EinsumDense):
        return _of_equation(layer.equation, rank)
    if isinstance(layer, _TRANSPOSED):  # [*window, outputs, inputs]
        return Layout(MATRIX, (*window, rank - 1), (rank - 2,))
    if isinstance(layer, _DEPTHWISE) or kernel.name == "depthwise_kernel":
        return Layout(MATRIX, window, (rank - 1,))  # one for each channel
    gates = (count for cell, count in _GATES.items() if isinstance(layer, cell))
    pieces = layer.groups if isinstance(layer, _CONVOLUTIONS) else next(gates, 1)
    return Layout.split_at(rank - 1, rank, pieces=1 if kernel.shape[-1] % pieces else pieces)


def _of_equation(equation: str, rank: int) -> Layout:
    """An input axis is summed over, and an output axis is new in the result."""
    operands, result = equation.replace(" ", "").split("->")
    given, own = operands.split(",")
    inputs = tuple(i for i, letter in enumerate(own) if letter not in result)
    outputs = tuple(i for i, letter in enumerate(own) if letter in result and letter not in given)
    if len(own) != rank:  # a quantized kernel may be stored flat
        return Layout(UNKNOWN)
    return Layout(MATRIX, inputs, outputs) if inputs and outputs else Layout(VECTOR)


def _of_torch_module(layer: keras.Layer) -> Iterator[tuple[Variable, Layout]]:
    known = modules.describe(layer.module)
    for variable in layer.weights:
        rank = len(variable.shape)
        match known.get(id(_keras.storage(variable))):
            case ("kernel", output_axis, pieces):
                inputs = tuple(i for i in range(rank) if i != output_axis)
                yield variable, Layout(MATRIX, inputs, (output_axis,), pieces)
            case ("table", _, _):
                yield variable, Layout.of_rank(rank, TABLE)
            case described:
                yield variable, Layout(VECTOR if described or rank < 2 else UNKNOWN)


# The head.


def _kernels(layer: keras.Layer, found: Layouts) -> list[Variable]:
    return [v for v in layer.weights if id(v) in found and found[id(v)].role == MATRIX]


def _last_layers(layer: keras.Layer, found: Layouts) -> list[keras.Layer]:
    """The projections whose result leaves `layer` without meeting another weight or a shortcut."""
    if isinstance(layer, _PROJECTIONS):
        return [layer]
    if isinstance(layer, layers.TorchModuleWrapper):
        return [layer] if modules and modules.is_projection(layer.module) else []
    if isinstance(layer, layers.Wrapper):
        last: Iterable[keras.Layer] = [layer.layer]
    elif outputs := _keras.outputs_of_graph(layer):
        last = _weighted_sources(outputs)
    else:
        last = _last_without_a_graph(layer, found)
    return [each for inner in last for each in _last_layers(inner, found)]


def _weighted_sources(outputs: list[keras.KerasTensor]) -> Iterator[keras.Layer]:
    seen = set(map(id, outputs))
    for tensor in outputs:
        operation, inputs = _keras.source_of(tensor)
        if isinstance(operation, keras.Layer) and operation.weights:
            yield operation
        elif len(inputs) == 1 or isinstance(operation, layers.Concatenate):
            outputs += [x for x in inputs if id(x) not in seen]
            seen.update(map(id, inputs))


def _last_without_a_graph(layer: keras.Layer, found: Layouts) -> list[keras.Layer]:
    """The last projection whose width no kernel beside it takes, or else a model's last layer."""
    inside = [each for each in _keras.layers_directly_in(layer) if each.weights]
    taken = {v.shape[found[id(v)].inputs[-1]] for v in _kernels(layer, found)}
    loose = [
        each
        for each in inside
        for kernel in (_kernels(each, found) if isinstance(each, _PROJECTIONS) else ())
        if kernel.shape[found[id(kernel)].outputs[-1]] not in taken
    ]
    if not isinstance(layer, keras.Model):
        return [each for each in inside[-1:] if each in loose]
    is_dense = (each for each in reversed(loose) if isinstance(each, layers.Dense))
    return [next(is_dense, inside[-1])] if inside else []
