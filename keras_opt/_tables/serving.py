"""`for_serving` and `sparsify`, which copy a model for inference or for sparse training."""

import contextlib
import warnings
from collections.abc import Iterable, Iterator
from typing import Any

import keras
import numpy as np

from keras_opt import _checks, _keras
from keras_opt._backend import ops, tensors
from keras_opt._optimizer.nesting import Nesting
from keras_opt._state.averaging import swapped_in
from keras_opt._state.watch import own_writes
from keras_opt._tables.copying import copy_of, tables_in
from keras_opt._tables.embedding import as_sparse_embedding
from keras_opt._tables.stored import StoredTable, serving_mode
from keras_opt._types import Tensor


def for_serving(
    model: keras.Model, weights: str = "current", quantize: str | None = None
) -> keras.Model:
    """Returns a copy of `model` for inference. It has no optimizer and uses no custom ops.

    An out-of-range id reads zeros. Where the model takes `Bags`, the copy also takes plain tuples,
    and is exported with tuples as inputs. Training `model` further does not change the copy.

    >>> layer = ko.layers.SparseEmbedding(100, 32)
    >>> served = ko.for_serving(keras.Sequential([keras.Input((3,)), layer]), quantize="int8")
    >>> [variable.dtype for variable in served.weights]
    ['int8', 'float16']

    Args:
        model: A built model. If it is a subclass, it needs a `get_config`, as for saving.
        weights: Which weights to copy. "current" copies them as they are. "average" copies the
            averaged weights, as in `optimizer.averaged()`. "slow" uses the slow half of each table
            that has one, and the slow weights of `Lookahead` and `EnsembleRowwiseAdagrad`.
        quantize: With "int8", the tables of keras_opt's layers are stored as int8, with one float16
            scale per row.
    """
    weights = _checks.choice("weights", weights, ("current", "average", "slow"))
    quantize = _checks.choice("quantize", quantize, (None, "int8"))
    layers = _keras.sublayers(model) if isinstance(model, keras.Model) else []
    tables = tables_in(layers)
    if quantize and layers and not tables:
        raise ValueError(
            f"`quantize` is for the tables of keras_opt's layers, and '{model.name}' has none. "
            "Call `keras_opt.sparsify` first, or use Keras's own `model.quantize`."
        )
    with contextlib.ExitStack() as stack:
        stack.callback(serving_mode.reset, serving_mode.set(quantize or "float"))
        if weights != "current" and layers:
            _keras.sync_state(model)
            has_halves = any(table.initializer.is_split for table in tables)
            stack.enter_context(
                _averaged(model) if weights == "average" else _slow(model, has_halves)
            )
        return copy_of(model, _slow_halves if weights == "slow" else StoredTable.as_floats)


@contextlib.contextmanager
def _averaged(model: keras.Model) -> Iterator[None]:
    nesting = Nesting(getattr(model, "optimizer", None))
    if not nesting.averages:
        raise ValueError(
            f"weights='average' needs an optimizer that keeps an average, and '{model.name}' has "
            "none. Compile it with keras_opt.ExponentialAverage, or pass weights='current'."
        )
    averages = nesting.built_averages()
    if _keras.statistics_of(model) and not any(average.backups for average in averages):
        raise ValueError(
            "The statistics of batch normalization belong to the training weights, and not to the "
            "average. Inside `with optimizer.averaged():`, call "
            "`keras_opt.refresh_batch_norm(model, x)` and then `for_serving`."
        )
    with swapped_in(averages, ()):
        yield


@contextlib.contextmanager
def _slow(model: keras.Model, has_halves: bool) -> Iterator[None]:
    """Temporarily assigns the slow weights. An outer optimizer's override an inner one's."""
    (nesting := Nesting(getattr(model, "optimizer", None))).settle()
    keepers, slow = [x for x in reversed(nesting.states) if "slow" in x.copies], dict[int, Tensor]()
    for state in (each for each in keepers if each.parameters):
        keys = (id(parameter.variable) for parameter in state.started())
        own = {key: tensors.read(state.owned("slow")[key]) for key in keys}
        slow |= state.average.values() if state.average else own
    if not (has_halves or keepers):
        raise ValueError(
            f"weights='slow' needs a table with a slow half, Lookahead or EnsembleRowwiseAdagrad, "
            f"and '{model.name}' has none. Pass weights='current' or 'average'."
        )
    before = [(v, tensors.copy(tensors.read(v))) for v in model.variables if id(v) in slow]
    with own_writes:
        try:
            for variable, _ in before:
                tensors.assign(variable, ops.cast(slow[id(variable)], variable.dtype))
            yield
        finally:
            for variable, value in before:
                tensors.assign(variable, value)


def _slow_halves(table: StoredTable) -> Iterable[np.ndarray]:
    for rows in table.as_floats():
        yield np.tile(np.hsplit(rows, 2)[1], 2) if table.initializer.is_split else rows


def sparsify(model: keras.Model) -> Any:
    """Returns a copy of `model` and its weights, with each `Embedding` made a `SparseEmbedding`.

    Compile the copy with a row-wise rule or `SparseDense`. Subclasses of `Embedding` stay as they
    are, and so do layers with LoRA or quantization.

    >>> model = keras.Sequential([keras.Input((3,)), keras.layers.Embedding(100, 4)])
    >>> type(ko.sparsify(model).layers[0]).__name__
    'SparseEmbedding'

    Args:
        model: A built model. If it is a subclass, it needs a `get_config`, as for saving.
    """
    copy = copy_of(model)
    layers = [x for x in _keras.sublayers(copy) if type(x) is keras.layers.Embedding and x.built]
    layers = [x for x in layers if not (x.lora_enabled or x.quantization_mode)]
    if not layers:
        warnings.warn(f"'{model.name}' has no plain Embedding layer to replace.", stacklevel=2)
    for layer in layers:
        as_sparse_embedding(layer)
    return copy
