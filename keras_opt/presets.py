"""Optimizers with their schedules, for which there is no rate to choose."""

import statistics
from typing import Any

import keras

from keras_opt import _checks
from keras_opt._arguments.groups import Group, no_decay
from keras_opt._arguments.layouts import ADAPTER, HEAD, MATRIX, VECTOR
from keras_opt._arguments.reading import layouts_in
from keras_opt._arguments.warmup_stable_decay import WarmupStableDecay
from keras_opt._optimizer.matrix_rule import matrix_groups
from keras_opt._rules.adam import FusedAdam
from keras_opt._rules.folding import Folding
from keras_opt._rules.muon import FusedMuon
from keras_opt._rules.rowwise_adagrad import RowwiseAdagrad
from keras_opt._step import tables
from keras_opt._wrappers.sparse_dense import SparseDense

__all__ = ["fine_tuning", "from_scratch"]

_FINAL = 0.02  # of the peak rate, so that a run which is a little longer than planned still learns
_IN_PLACE_OF_GLOBAL_CLIPPING = "clipnorm", "clipvalue", "release_gradients"


def from_scratch(model: keras.Model, total_steps: int, **changes: Any) -> keras.Optimizer:
    """The best optimizer that we know for new weights: `FusedMuon`, with its schedule.

    Its rate and `1 - momentum` fall with the cube root of the run's length. If the model has tables
    of our embedding layers, they get `RowwiseAdagrad` in a `SparseDense`. These are ordinary
    optimizers, so a saved run resumes unchanged when a later release improves the preset.

    >>> model = keras.Sequential([keras.Input((4,)), keras.layers.Dense(8), keras.layers.Dense(1)])
    >>> model.compile(ko.presets.from_scratch(model, total_steps=1000), "mse")

    Args:
        model: The model to train.
        total_steps: The number of batches in the whole run: epochs times batches in an epoch.
        **changes: Arguments of `FusedMuon`. Your `groups` come before the preset's.
    """
    groups, total_steps = matrix_groups(model), _checks.integer("total_steps", total_steps)
    period = _checks.integer(
        "gradient_accumulation_steps", changes.get("gradient_accumulation_steps") or 1
    )
    brevity = min(1.0, 400 * period / total_steps) ** (1 / 3)
    momentum = 1 - 0.2 * brevity
    own = {
        "learning_rate": _schedule(0.085 * brevity, total_steps),
        "momentum": momentum,
        "weight_decay": 0.02,
        "polar_express": True,
        "normuon": True,
        "balance": True,
        "adam_lr_ratio": 0.55,
        "adam_width": 256,
        "adam_beta_1": momentum,
        "adam_beta_2": 0.95,
        "adam_weight_decay": 0.02,
    }
    muon = FusedMuon(**_changed(own, [no_decay(), *groups], changes))
    if not any(map(tables.is_table, model.trainable_weights)):
        return muon
    shared = {
        name: getattr(muon, name) for name in ("gradient_accumulation_steps", "loss_scale_factor")
    }
    return SparseDense(RowwiseAdagrad(_schedule(0.05, total_steps), **shared), muon)


def fine_tuning(model: keras.Model, total_steps: int, **changes: Any) -> keras.Optimizer:
    """AdamW for pretrained weights, with its schedule. Call it once the right layers are frozen.

    The rate is low, and lower for a wider model. LoRA's adapters get 16 times as much, and so does
    the output head if no other kernel is trained.

    >>> model = keras.Sequential([keras.Input((4,)), keras.layers.Dense(8, lora_rank=2)])
    >>> model.compile(ko.presets.fine_tuning(model, total_steps=1000), "mse")

    Args:
        model: The model to train. It must be built.
        total_steps: The number of batches in the whole run: epochs times batches in an epoch.
        **changes: Arguments of `FusedAdam`. Your `groups` come before the preset's.
    """
    if not (isinstance(model, keras.Layer) and model.trainable_weights):
        raise ValueError(
            "`model` must be a Keras model with trainable weights. Build it, or load its weights, "
            f"before you make the optimizer. Received: {model!r:.100}."
        )
    layouts = layouts_in(model)
    kernels = [
        Folding.of(layouts[id(v)], v.shape) for v in model.weights if layouts[id(v)].role == MATRIX
    ]
    width = statistics.median([min(x.inputs, x.outputs) for x in kernels] or [0])
    trained = {layouts[id(v)].role for v in model.trainable_weights}
    fast_roles = {ADAPTER, HEAD} if trained <= {ADAPTER, HEAD, VECTOR} else {ADAPTER}
    fast = [v for v in model.trainable_weights if layouts[id(v)].role in fast_roles]
    groups = [no_decay(), *([Group(fast, learning_rate_scale=16.0)] if fast else [])]
    rate = _schedule(0.1 / max(width, 256), total_steps)
    own = {"learning_rate": rate, "beta_2": 0.95, "weight_decay": 0.01}
    return FusedAdam(**_changed(own, groups, changes))


def _schedule(peak: float, total_steps: int) -> WarmupStableDecay:
    return WarmupStableDecay(peak, total_steps, warmup=0.1, decay=0.8, final=_FINAL)


def _changed(own: dict[str, Any], groups: list[Group], changes: dict[str, Any]) -> dict[str, Any]:
    clips = {} if any(map(changes.get, _IN_PLACE_OF_GLOBAL_CLIPPING)) else {"global_clipnorm": 1.0}
    return own | clips | changes | {"groups": [*(changes.get("groups") or ()), *groups]}
