"""Fused, resumable optimizers for Keras 3 on TensorFlow, torch and JAX."""

# `_backend` must be the first to import Keras, to explain a backend that is not installed.
from keras_opt import (  # noqa: F401
    _backend,
    _link,
    callbacks,
    interop,
    layers,
    ops,
    optimizers,
    presets,
    schedules,
)
from keras_opt._arguments.declarations import argument
from keras_opt._arguments.groups import Group, layerwise_decay, no_decay
from keras_opt._optimizer.matrix_rule import matrix_groups
from keras_opt._optimizer.rule import Rule
from keras_opt._rules.adabelief import AdaBelief
from keras_opt._rules.adafactor import FusedAdafactor
from keras_opt._rules.adagrad import FusedAdagrad
from keras_opt._rules.adam import FusedAdam
from keras_opt._rules.adan import Adan
from keras_opt._rules.ademamix import AdEMAMix
from keras_opt._rules.ema_in_place import EMAInPlaceRowwiseAdagrad
from keras_opt._rules.ensemble import EnsembleRowwiseAdagrad
from keras_opt._rules.lamb import FusedLamb
from keras_opt._rules.lazy_adam import LazyAdam
from keras_opt._rules.lion import FusedLion
from keras_opt._rules.muon import FusedMuon
from keras_opt._rules.partial_rowwise_adam import PartialRowwiseAdam
from keras_opt._rules.prodigy import Prodigy
from keras_opt._rules.radam import RAdam
from keras_opt._rules.rmsprop import FusedRMSprop
from keras_opt._rules.rowwise_adagrad import RowwiseAdagrad
from keras_opt._rules.schedule_free import ScheduleFreeAdamW
from keras_opt._rules.sgd import FusedSGD
from keras_opt._rules.soap import SOAP
from keras_opt._rules.sparse_adagrad import SparseAdagrad
from keras_opt._rules.sparse_ftrl import SparseFtrl
from keras_opt._rules.sparse_sgd import SparseSGD
from keras_opt._step.gradients import SparseRows
from keras_opt._tables.dataset import TableDataset
from keras_opt._tables.editing import reset_rows, resize_table
from keras_opt._tables.serving import for_serving, sparsify
from keras_opt._tables.specs import Bags, Feature, Table
from keras_opt._tools.adopt import adopt
from keras_opt._tools.batch_norm import refresh_batch_norm
from keras_opt._tools.carry import carry_state
from keras_opt._tools.reports import kernel_report, memory_report
from keras_opt._tools.target_network import TargetNetwork
from keras_opt._trace.slots import Slot
from keras_opt._wrappers.fp16 import FP16Optimizer
from keras_opt._wrappers.lookahead import Lookahead
from keras_opt._wrappers.model_average import ModelAverage
from keras_opt._wrappers.running_averages import ExponentialAverage, StochasticWeightAverage
from keras_opt._wrappers.sparse_dense import SparseDense

__version__ = "0.2.0"

__all__ = [
    "SOAP",
    "AdEMAMix",
    "AdaBelief",
    "Adan",
    "Bags",
    "EMAInPlaceRowwiseAdagrad",
    "EnsembleRowwiseAdagrad",
    "ExponentialAverage",
    "FP16Optimizer",
    "Feature",
    "FusedAdafactor",
    "FusedAdagrad",
    "FusedAdam",
    "FusedLamb",
    "FusedLion",
    "FusedMuon",
    "FusedRMSprop",
    "FusedSGD",
    "Group",
    "LazyAdam",
    "Lookahead",
    "ModelAverage",
    "PartialRowwiseAdam",
    "Prodigy",
    "RAdam",
    "RowwiseAdagrad",
    "Rule",
    "ScheduleFreeAdamW",
    "Slot",
    "SparseAdagrad",
    "SparseDense",
    "SparseFtrl",
    "SparseRows",
    "SparseSGD",
    "StochasticWeightAverage",
    "Table",
    "TableDataset",
    "TargetNetwork",
    "adopt",
    "argument",
    "callbacks",
    "carry_state",
    "for_serving",
    "interop",
    "kernel_report",
    "layers",
    "layerwise_decay",
    "matrix_groups",
    "memory_report",
    "no_decay",
    "ops",
    "optimizers",
    "refresh_batch_norm",
    "reset_rows",
    "resize_table",
    "sparsify",
]
