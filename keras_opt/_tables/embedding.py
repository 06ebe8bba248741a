"""Replacements for `keras.layers.Embedding`, each with one table."""

import inspect
from typing import Any, Self

import keras

from keras_opt import _checks, _keras
from keras_opt._backend import ops, sparse, tensors
from keras_opt._kernels.formats import FLOATS, wide_dtype
from keras_opt._kernels.lookup.bags import Combiner, Lookup, Padding
from keras_opt._kernels.scalars import dtype_of
from keras_opt._step import tables as marks
from keras_opt._step.gradients import fits
from keras_opt._tables import inputs as forms
from keras_opt._tables import lookup, stored
from keras_opt._tables.base import Held, TableLayer
from keras_opt._tables.initializing import TableInitializer
from keras_opt._tables.specs import COMBINERS
from keras_opt._types import Config, Tensor

_KEY = "0"  # the table's key in a weights file, the same as for Keras's `Embedding`
_EMBEDDING_ARGUMENTS = list(inspect.signature(keras.layers.Embedding.__init__).parameters)[3:-1]


@keras.saving.register_keras_serializable("keras_opt")
class SparseEmbedding(TableLayer, keras.layers.Embedding):
    """An `Embedding` with a sparse gradient, so a row-wise rule updates only the rows looked up.

    The table is the variable `embeddings`. The output depends on `combiner`, as follows. `weights`
    defaults to 1, and the sums run over the last axis of `ids`:

        None        weights * embeddings[ids]
        "sum"       sum(weights * embeddings[ids])
        "mean"      sum(weights * embeddings[ids]) / sum(weights)
        "sqrtn"     sum(weights * embeddings[ids]) / sqrt(sum(weights * weights))

    A bag is the group of ids that are pooled into one output row. The first axis is the batch and
    is never pooled, so if `ids` is a vector, each id is its own bag. Masked ids are left out of
    pooling and their rows are not updated. An empty bag gives zeros.

    With a stock Keras optimizer, the layer trains as `keras.layers.Embedding` does. It does not
    support `quantize`. It does not take sparse or ragged ids: pad them with 0 and set `mask_zero`,
    or use `EmbeddingTables`.

    >>> table = np.array([[9.0], [1.0], [2.0], [3.0]])
    >>> layer = ko.layers.SparseEmbedding(4, 1, weights=[table], mask_zero=True, combiner="mean")
    >>> keras.ops.convert_to_numpy(layer(np.array([[1, 3, 0], [0, 0, 0]]))).tolist()
    [[2.0], [0.0]]

    Args:
        input_dim: The number of rows.
        output_dim: The width of a row.
        combiner: How to pool the last axis of the ids: None, "sum", "mean" or "sqrtn".
        output_dtype: The dtype of the output. None means the layer's compute dtype, but the
            global policy's for a float16 table, since small gradients would underflow in float16.
        **kwargs: The other arguments of `keras.layers.Embedding`.

    Call arguments:
        ids: Integers in `[0, input_dim)`.
        weights: A factor for each id's row. It has the same shape as `ids`.

    State:
        `input_dim * output_dim` values.
    """

    _is_split = False

    def __init__(
        self,
        input_dim: int,
        output_dim: int,
        *args: object,
        combiner: str | None = None,
        output_dtype: str | None = None,
        **kwargs: object,
    ) -> None:
        combiner = _checks.choice("combiner", combiner, COMBINERS)
        if output_dtype is not None:
            output_dtype = keras.backend.standardize_dtype(output_dtype)
        output_dtype = _checks.choice("output_dtype", output_dtype, (None, *FLOATS))
        kwargs |= dict(zip(_EMBEDDING_ARGUMENTS, args, strict=False))
        held, table = Held.for_new_layer(kwargs), kwargs.pop("weights", None)
        super().__init__(
            input_dim, output_dim, **kwargs | ({"lora_rank": None} if held.serving else {})
        )
        if self.quantization_mode and (combiner or output_dtype):
            raise ValueError(
                f"Under the dtype policy {self.dtype_policy.name!r}, Keras would neither pool nor "
                "cast the rows. Use a float policy, and quantize with `keras_opt.for_serving`."
            )
        if self.variable_dtype == "float16" and not (output_dtype or self.quantization_mode):
            output_dtype = keras.config.dtype_policy().compute_dtype
        self._held, self.combiner, self.output_dtype = held, combiner, output_dtype
        if table is not None:
            self.build()
            self._take_table(table[0] if isinstance(table, list) and len(table) == 1 else table)

    @property
    def embeddings(self) -> Any:
        table = self._held.tables.get(self.name) if self._held.serving else None
        return table.whole() if table else super().embeddings

    def _take_table(self, table: object) -> None:
        self.set_weights([table])

    def add_weight(self, *args: Any, **kwargs: Any) -> keras.Variable:
        if kwargs.get("name") != "embeddings" or self.quantization_mode:
            return super().add_weight(*args, **{**kwargs, "autocast": False})
        initializer = TableInitializer(kwargs.pop("initializer"), self._is_split)
        table = stored.StoredTable(super().add_weight, self._held.serving, initializer, **kwargs)
        self._hold(table)
        return table.values

    def _hold(self, table: stored.StoredTable) -> None:
        self._held.tables[self.name] = table
        if not self.lora_rank:
            marks.mark(table.values, self.name, self._is_split, self.mask_zero)

    def _is_plain(self) -> bool:
        """False with LoRA or quantization, where the table is computed from other variables."""
        return self.built and not (self.lora_enabled or self.quantization_mode)

    def _note_rows(self, table: str, rows: int) -> None:
        self.input_dim = rows

    def call(self, ids: Tensor, weights: Tensor | None = None) -> Tensor:
        return self._embed(ids, weights, slow=False)

    @tensors.uncompiled
    def _embed(self, ids: Tensor, weights: Tensor | None, slow: bool) -> Tensor:
        _check_dense(ids, weights)
        if self.combiner and len(ids.shape) == 0:
            raise ValueError(
                f"combiner={self.combiner!r} pools the last axis, but `ids` is a scalar. "
                "Give `ids` a batch axis."
            )
        table = self._held.tables[self.name].values if self._held.tables else self.weights[0]
        if weights is not None:
            self._check_weights(weights, ids)
            weights = ops.cast(weights, wide_dtype(table.dtype))
        ids, shape = forms.as_bags_of_one_size(forms.as_integers(ids), bool(self.combiner))
        weights = None if weights is None else ops.reshape(weights, ops.shape(ids))
        padding = Padding.ZERO if self.combiner else Padding.ZERO_IS_READ
        options = Combiner.named(self.combiner), padding if self.mask_zero else Padding.NONE
        outputs = [[Lookup(self.name, table, ids, None, weights, *options, trains=not slow)]]
        if self._is_plain():
            (rows,) = stored.look_up(outputs, self._held.tables, self._held.serving)
        else:
            (rows,) = lookup.look_up_plainly(
                outputs,
                lambda _, ids: keras.ops.take(self.embeddings, ids, axis=0),
                reports=not sparse.is_exporting(ids),
            )
        if self._is_split:
            rows = rows[:, self.output_dim :] if slow else rows[:, : self.output_dim]
        if shape is not None:
            rows = ops.reshape(rows, (*shape, self.output_dim))
        dtype = self.output_dtype or self.compute_dtype
        return rows if dtype_of(rows) == dtype else ops.cast(rows, dtype)

    @staticmethod
    def _check_weights(weights: Tensor, ids: Tensor) -> None:
        if not fits(weights.shape, tuple(ids.shape)):
            raise ValueError(
                "`weights` must have the shape of `ids`. Received: weights of shape "
                f"{tuple(weights.shape)}, ids of shape {tuple(ids.shape)}."
            )

    def compute_mask(self, inputs: Tensor, mask: object = None) -> Tensor | None:
        return None if self.combiner else super().compute_mask(inputs, mask)

    def compute_output_shape(self, input_shape: forms.Axes) -> forms.Axes:
        is_pooled = self.combiner and len(input_shape) > 1
        return (*(input_shape[:-1] if is_pooled else input_shape), self.output_dim)

    def compute_output_spec(self, ids: Tensor, weights: Tensor | None = None) -> keras.KerasTensor:
        _check_dense(ids, weights)
        if weights is not None:
            self._check_weights(weights, ids)
        dtype = self.output_dtype or self.compute_dtype
        return keras.KerasTensor(self.compute_output_shape(ids.shape), dtype)

    def quantize(self, *args: object, **kwargs: object) -> None:
        # `model.quantize` skips a layer that raises this, with a warning.
        raise NotImplementedError(
            f"{type(self).__name__} cannot be quantized in place. Use `keras_opt.for_serving`."
        )

    def save_own_variables(self, store: stored.Store) -> None:
        if self._is_plain():
            self._held.tables[self.name].save(store, _KEY)
        else:
            super().save_own_variables(store)

    def load_own_variables(self, store: stored.Store) -> None:
        if self._is_plain() and stored.tables_in(store) == [_KEY]:
            self._held.tables[self.name].check_fit(store, _KEY)
            self._held.tables[self.name].load(store, _KEY)
        else:
            super().load_own_variables(store)

    def get_config(self) -> Config:
        output = {"output_dtype": self.output_dtype} if self.output_dtype else {}
        return {**super().get_config(), "combiner": self.combiner, **output}

    @classmethod
    def from_config(cls, config: Config) -> Self:
        layer = super().from_config(config)
        layer.output_dtype = config.get("output_dtype")  # whatever the policy is now
        return layer


def as_sparse_embedding(layer: keras.layers.Embedding) -> None:
    """Converts a built `keras.layers.Embedding` into a `SparseEmbedding`, in place."""
    layer.__class__ = SparseEmbedding
    layer._held, layer.combiner, layer.output_dtype = Held(), None, None
    _keras.note_new_call(layer)
    variable, initializer = layer.embeddings, TableInitializer(layer.embeddings_initializer)
    _keras.stop_autocast(variable)
    layer._hold(stored.StoredTable(lambda **_: variable, None, initializer))


@keras.saving.register_keras_serializable("keras_opt")
class FastSlowEmbedding(SparseEmbedding):
    """An embedding that holds its own target network, for `EMAInPlaceRowwiseAdagrad`.

    Each row has a fast half and a slow half. The fast half is trained. The slow half starts as a
    copy of it, and the optimizer moves it toward the fast half as a moving average.

        layer(ids)                  embeddings[ids, :output_dim]
        layer(ids, slow=True)       embeddings[ids, output_dim:]

    >>> layer = ko.layers.FastSlowEmbedding(10, 4)
    >>> ids = np.array([1, 2])
    >>> bool(keras.ops.all(layer(ids) == layer(ids, slow=True))), tuple(layer.embeddings.shape)
    (True, (10, 8))

    Args:
        **kwargs: The arguments of `SparseEmbedding`. `weights` may be the whole table, or one half,
            which then initializes both. A regularizer or constraint applies to the fast half only.

    Call arguments:
        ids: Integers in `[0, input_dim)`.
        slow: Whether to read the slow half. Such a lookup has no gradient, so it updates no row.
        weights: A factor for each id's row. It has the same shape as `ids`.

    State:
        `2 * input_dim * output_dim` values.
    """

    _is_split = True

    def __init__(self, input_dim: int, output_dim: int, *args: object, **kwargs: Any) -> None:
        super().__init__(input_dim, output_dim, *args, **kwargs)
        if self.quantization_mode:
            raise ValueError(
                f"FastSlowEmbedding cannot be quantized. Received: the dtype policy "
                f"{self.dtype_policy.name!r}. Use a floating-point dtype policy."
            )
        if self.lora_rank:
            self.enable_lora(self.lora_rank)

    def _take_table(self, table: Any) -> None:
        table = keras.ops.convert_to_tensor(table)
        is_half = table.shape[-1] == self.output_dim
        self.embeddings.assign(ops.concatenate([table, table], axis=1) if is_half else table)

    def add_weight(
        self, shape: tuple[int, int], initializer: object, **kwargs: Any
    ) -> keras.Variable:
        """Doubles the width, because `Embedding.build` asks for only `output_dim` columns."""
        width = shape[1]
        regularizer, constraint = kwargs.pop("regularizer", None), kwargs.pop("constraint", None)
        table = super().add_weight(shape=(shape[0], 2 * width), initializer=initializer, **kwargs)
        if regularizer:
            table.regularizer = lambda w: regularizer(w[:, :width])
        if constraint:
            table.constraint = lambda w: ops.concatenate(
                [constraint(w[:, :width]), w[:, width:]], axis=1
            )
        return table

    def enable_lora(self, *args: object, **kwargs: object) -> None:
        raise ValueError(
            "FastSlowEmbedding does not support LoRA, because LoRA freezes the table. "
            "Use SparseEmbedding."
        )

    def call(self, ids: Tensor, slow: bool = False, weights: Tensor | None = None) -> Tensor:  # type: ignore[override]
        return self._embed(ids, weights, _checks.flag("slow", slow))

    def compute_output_spec(  # type: ignore[override]
        self, ids: Tensor, slow: bool = False, weights: Tensor | None = None
    ) -> keras.KerasTensor:
        return super().compute_output_spec(ids, weights)


def _check_dense(ids: object, weights: object) -> None:
    for name, given in (("ids", ids), ("weights", weights)):
        if forms.is_jagged(given) or sparse.is_sparse(given):
            raise ValueError(
                f"`{name}` must be a dense tensor. Received: a sparse or ragged one. Pad each bag "
                "with the id 0 and set `mask_zero=True`, or use EmbeddingTables."
            )
