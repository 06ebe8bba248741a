"""LoRA's adapters. Keras merges them into the kernel when it saves, and loads both as zeros.

Two adapters of zeros get no gradient, so a resumed run would never learn again. The optimizer's
part of the file therefore holds the weights of such a layer as they were.
"""

import collections
import itertools
import re
from collections.abc import Mapping, Sequence
from typing import Any

import keras
import numpy as np

from keras_opt import _keras
from keras_opt._backend import ops, tensors
from keras_opt._state import chunks
from keras_opt._state.state import State
from keras_opt._types import Variable

PREFIX = "lora."  # then the merged kernel's fingerprint, a number among equals, and the weight's


def ranks_of(model: keras.Model) -> list[list[float] | None]:
    """The rank and alpha of each layer that could have adapters. Empty if none has them."""
    ranks = [[x.lora_rank, x.lora_alpha] if x.lora_enabled else None for x in _adaptable(model)]
    return ranks if any(ranks) else []


def enable_again(model: keras.Model, ranks: Sequence[Sequence[float] | None]) -> None:
    """Keras forgets the adapters of a layer that another makes, such as attention's `query`."""
    if len(layers := _adaptable(model)) == len(ranks):
        for layer, saved in zip(layers, ranks, strict=True):
            if saved and layer.built and not layer.lora_enabled:
                layer.enable_lora(rank=saved[0], lora_alpha=saved[1])


def _adaptable(model: keras.Model) -> list[keras.Layer]:
    names = "enable_lora", "lora_enabled", "lora_rank", "lora_alpha"
    return [x for x in _keras.sublayers(model) if all(hasattr(x, name) for name in names)]


def _layers(state: State) -> list[keras.Layer]:
    if (model := state.model()) is None or any(isinstance(x, State) for x in state.inner.values()):
        return []  # a wrapper leaves them to the optimizer inside it
    trained = set(map(id, state.owners or model.trainable_variables))
    layers = (x for x in _keras.sublayers(model) if getattr(x, "lora_enabled", False))
    return [layer for layer in layers if not trained.isdisjoint(map(id, layer.weights))]


def entries_of(state: State) -> dict[str, Variable]:
    entries, seen = dict[str, Variable](), collections.Counter[str]()
    for layer in _layers(state):
        layer.save_own_variables(saved := dict[str, Any]())
        key = chunks.fingerprint_of(saved["0"].shape, [saved["0"]])
        entries |= {f"{PREFIX}{key}.{seen[key]}.{j}": v for j, v in enumerate(layer.weights)}
        seen[key] += 1
    return entries


def restore(state: State, entries: Mapping[str, np.ndarray]) -> None:
    """Unmerges each layer that has just loaded a kernel which `entries` has the parts of."""
    seen = collections.Counter[str]()
    keys = {name.split(".")[1] for name in entries}
    for layer in _layers(state) if entries else ():
        key = next((x for x in map(chunks.fingerprint, layer.weights) if x in keys), "")
        values = [entries.get(f"{PREFIX}{key}.{seen[key]}.{j}") for j in range(len(layer.weights))]
        seen[key] += 1
        if [getattr(value, "shape", None) for value in values] == [
            tuple(v.shape) for v in layer.weights
        ]:
            for variable, value in zip(layer.weights, values, strict=True):
                tensors.assign(variable, value)


def revive(variables: Sequence[Variable]) -> None:
    """Draws the first adapter again where both are zero. The layer's output stays the same."""
    for i, (a, b) in enumerate(itertools.pairwise(variables)):
        if re.fullmatch(r"lora_\w+_a", a.name) and b.name == f"{a.name[:-1]}b":
            with tensors.creating_state(a):
                if not any(bool(ops.any(tensors.read(each) != 0)) for each in (b, a)):
                    # Keras's own initializer for it, seeded so that all workers agree.
                    tensors.assign(a, keras.initializers.HeUniform(i + 1)(a.shape, a.dtype))
