"""Runs a path's passes on each device's chunk of the state, and gathers the new weights."""

import contextlib
import dataclasses
import functools
import math
import operator
from collections.abc import Callable, Sequence

from keras_opt import _keras
from keras_opt._backend import ops, tensors
from keras_opt._backend.common import wrapped_to_int32
from keras_opt._kernels.parameter import Parameter
from keras_opt._kernels.sharded.state import ShardedVariable, Sharding, held
from keras_opt._kernels.update import Copies, Gradient, Passes, StepInputs, Update
from keras_opt._types import Tensor, Variable


@dataclasses.dataclass(frozen=True)
class ShardedStatePasses:
    inner: Passes

    def prepare(self, updates: Sequence[Update]) -> None:
        self.inner.prepare(updates)

    def measure(
        self, parameters: Sequence[Parameter], gradients: Sequence[Gradient], dtype: str
    ) -> Tensor:
        return self.inner.measure(parameters, gradients, dtype)  # gradients are not divided

    @tensors.uncompiled
    def sums(self, update: Update, inputs: StepInputs) -> Tensor:
        # Padding would add terms to the sums, so padded state is gathered and summed whole.
        even = [p for p in update.parameters if p.sharding and _is_even(p.sharding, p.size)]
        parts, taken = [], set(even)
        if others := [parameter for parameter in update.parameters if parameter not in taken]:
            parts.append(self.inner.sums(update.only(others), inputs))
        if even:
            chunks = _Chunks(update.only(even), inputs)
            (shares,) = chunks.run(lambda own, inputs, _: [self.inner.sums(own, inputs)[None]])
            parts.append(chunks.devices.total(shares))
        return functools.reduce(operator.add, parts)

    @tensors.uncompiled
    def update(self, update: Update, inputs: StepInputs) -> None:
        if whole := [parameter for parameter in update.parameters if not parameter.sharding]:
            self.inner.update(update.only(whole), inputs)
        if not (divided := [parameter for parameter in update.parameters if parameter.sharding]):
            return

        def updated(own: Update, inputs: StepInputs, state: list[Variable]) -> list[Tensor]:
            self.inner.update(own, inputs)
            return [tensors.read(variable) for variable in state]

        chunks = _Chunks(update.only(divided), inputs)
        results = list(zip(chunks.state, chunks.run(updated), strict=True))
        for variable, result in (pair for pair in results if isinstance(pair[0], ShardedVariable)):
            if result is not tensors.read(held(variable)):  # else it was changed in rank
                tensors.write(held(variable), result)
        weights = [pair for pair in results if not isinstance(pair[0], ShardedVariable)]
        wholes = chunks.devices.gathered([result for _, result in weights])
        for (variable, _), flat in zip(weights, wholes, strict=True):
            shape = tuple(variable.shape)
            tensors.write(variable, ops.reshape(flat[: math.prod(shape)], shape))


def _is_even(sharding: Sharding, size: int) -> bool:
    return sharding.chunk_size * sharding.devices.count == size


class _Chunks:
    """An update and its inputs, as one device sees them."""

    def __init__(self, update: Update, inputs: StepInputs) -> None:
        self._update, self._inputs = update, inputs
        self.state: list[Variable] = []
        self._values: list[Tensor] = []
        self._streams: dict[int, list[Tensor]] = {}  # by index: the gradient and precomputed ones
        self._lengths = [0] * len(inputs.gradients)
        for parameter in update.parameters:
            sharding, i = parameter.sharding, parameter.index
            assert sharding
            self.devices, self._lengths[i] = sharding.devices, wrapped_to_int32(sharding.chunk_size)
            for variable in update.state_of(parameter):
                self.state.append(variable)
                value = tensors.read(held(variable))
                self._values.append(
                    sharding.share_of(value) if held(variable) is variable else value
                )
            if (gradient := inputs.gradients[i]) is not None:
                precomputed = inputs.precomputed_for(parameter)
                streams = gradient, *(ops.broadcast_to(x, parameter.shape) for x in precomputed)
                self._streams[i] = [sharding.share_of(each) for each in streams]  # type: ignore[arg-type]

    def run(
        self, body: Callable[[Update, StepInputs, list[Variable]], list[Tensor]]
    ) -> list[Tensor]:
        def on_device(
            rank: int | Tensor, values: list[Tensor], streams: dict[int, list[Tensor]]
        ) -> list[Tensor]:
            pairs = zip(self.state, values, strict=True)
            state = [_keras.stand_in(held(variable), value) for variable, value in pairs]
            is_in_place = self.devices.WORKS_IN_PLACE and not _keras.stateless_scope()
            with contextlib.nullcontext() if is_in_place else _keras.nested_stateless_scope():
                return body(self._update_of(state), self._inputs_of(rank, streams), state)

        return self.devices.run(on_device, self._values, self._streams)

    def _update_of(self, state: list[Variable]) -> Update:
        own = dict(zip(map(id, self.state), state, strict=True))
        parameters = []
        for p in self._update.parameters:
            slots = [
                x._replace(values=own[id(x.values)], block_scales=own.get(id(x.block_scales)))
                for x in p.slots
            ]
            parameters.append(Parameter(p.index, own[id(p.variable)], own.get(id(p.master)), slots))
            parameters[-1].group = p.group
        wrappers = [
            Copies(
                each.action, [tuple(own.get(id(v), v) for v in copies) for copies in each.by_index]
            )
            for each in self._update.wrappers
        ]
        return dataclasses.replace(self._update, parameters=parameters, wrappers=wrappers)

    def _inputs_of(self, rank: int | Tensor, streams: dict[int, list[Tensor]]) -> StepInputs:
        inputs, count = self._inputs, len(self._inputs.gradients)
        gradients: list[Gradient] = [None] * count
        precomputed: list[Sequence[Tensor]] = [()] * count
        for i, own in streams.items():
            gradients[i], precomputed[i] = own[0], own[1:]
        return dataclasses.replace(
            inputs,
            gradients=gradients,
            precomputed_tensors=precomputed if inputs.precomputed_tensors else (),
            offsets=tensors.constant(self._lengths, "int32", inputs.steps) * rank,
        )
