"""Embedding layers whose gradients stay sparse on every backend."""

import inspect
from typing import Any

import keras

from keras_opt import _checks
from keras_opt._backend import ops, sparse
from keras_opt._base.saving import check_version
from keras_opt._kernels.formats import wide_dtype
from keras_opt._kernels.scalars import dtype_of, select
from keras_opt._step import tables
from keras_opt._step.gradients import as_ids, fits
from keras_opt._types import Tensor

__all__ = ["FastSlowEmbedding", "SparseEmbedding"]

_FORMAT_VERSION = 1  # the one in which the layers last changed
_EMBEDDING_ARGUMENTS = list(inspect.signature(keras.layers.Embedding.__init__).parameters)[3:-1]


@keras.saving.register_keras_serializable("keras_opt")
class SparseEmbedding(keras.layers.Embedding):
    """An embedding whose step, with a row-wise rule, costs only the rows looked up.

    The table is `embeddings`. With `weights` of 1 unless given, and sums over the ids' last axis:

        None        weights * embeddings[ids]
        "sum"       sum(weights * embeddings[ids])
        "mean"      sum(weights * embeddings[ids]) / sum(weights)
        "sqrtn"     sum(weights * embeddings[ids]) / sqrt(sum(weights * weights))

    The first axis is the batch and is never pooled, so each id of a vector is a bag of its own.
    Masked ids count in no combiner and touch no row, and an empty bag gives zeros. With a stock
    optimizer it trains as `keras.layers.Embedding` does. It has no `quantize`, and takes no sparse
    or ragged ids; pad with 0 and set `mask_zero`.

    >>> table = np.array([[9.0], [1.0], [2.0], [3.0]])
    >>> layer = ko.layers.SparseEmbedding(4, 1, weights=[table], mask_zero=True, combiner="mean")
    >>> keras.ops.convert_to_numpy(layer(np.array([[1, 3, 0], [0, 0, 0]]))).tolist()
    [[2.0], [0.0]]

    Args:
        input_dim: The number of rows.
        output_dim: The width of a row.
        combiner: How to pool the last axis of the ids: one of the four above.
        **kwargs: The other arguments of `keras.layers.Embedding`.

    Call arguments:
        ids: Integers in `[0, input_dim)`.
        weights: What each id's row is multiplied by, in the shape of `ids`.

    State:
        `input_dim * output_dim` values.
    """

    _is_split = False

    def __init__(
        self,
        input_dim: int,
        output_dim: int,
        *args: Any,
        combiner: str | None = None,
        **kwargs: Any,
    ) -> None:
        combiner = _checks.choice("combiner", combiner, (None, "sum", "mean", "sqrtn"))
        super().__init__(input_dim, output_dim, *args, **kwargs)
        self.combiner = combiner

    def add_weight(self, *args: Any, **kwargs: Any) -> Any:
        # A mixed policy would cast the whole table; the rows are cast after the lookup instead.
        return super().add_weight(*args, **{**kwargs, "autocast": False})

    def build(self, input_shape: Any = None) -> None:
        if self.built:
            return
        super().build(input_shape)
        if self._is_plain():
            tables.mark(self.embeddings, self._is_split, self.mask_zero)
            sparse.lay_out_by_rows(self.embeddings)

    def _is_plain(self) -> bool:
        """With LoRA or quantization, the table is computed and not a variable."""
        return not (self.lora_enabled or self.quantization_mode)

    def call(self, ids: Tensor, weights: Tensor | None = None) -> Tensor:
        return self._embed(ids, weights, trains=True, columns=None)

    def _embed(self, ids: Tensor, weights: Tensor | None, trains: bool, columns: Any) -> Tensor:
        _check_dense(ids, weights)
        if not keras.backend.is_int_dtype(dtype_of(ids)):
            ids = ops.cast(ids, "int32")  # as Keras does: a model's inputs are float by default
        if self.combiner and len(ids.shape) == 0:
            raise ValueError(
                f"combiner={self.combiner!r} pools the last axis, but `ids` is a scalar."
            )
        is_weighted = weights is not None
        if is_weighted:
            self._check_weights(weights, ids)
        if self.combiner and len(ids.shape) == 1:
            ids, weights = ids[:, None], None if weights is None else weights[:, None]
        ids = as_ids(ids, self.input_dim, self.path or self.name)
        rows = self._lookup(ids, bool(self.combiner) and not is_weighted, trains)
        if columns is not None:
            rows = rows[..., columns]
        if is_weighted or self.combiner in ("mean", "sqrtn"):
            rows = self._weigh(ops.cast(rows, wide_dtype(dtype_of(rows))), ids, weights)
        return ops.cast(rows, self.compute_dtype)

    def _lookup(self, ids: Tensor, pooled: bool, trains: bool) -> Tensor:
        if self._is_plain():
            return sparse.lookup(self.embeddings, ids, pooled, self.mask_zero, trains)
        rows = keras.ops.take(self.embeddings, ops.minimum(ids, self.input_dim - 1), axis=0)
        counts = (ids < self.input_dim) & (ids >= int(pooled and self.mask_zero))
        rows = select(counts[..., None], rows, 0.0)
        return ops.sum(rows, axis=-2) if pooled else rows

    def _weigh(self, rows: Tensor, ids: Tensor, weights: Tensor | None) -> Tensor:
        """Applies weights and the combiner's divisor. Without weights, `rows` come pooled."""
        dtype = dtype_of(rows)
        counts = ids >= int(self.mask_zero and bool(self.combiner))
        if weights is None:
            weights = ops.cast(counts, dtype)
        else:
            weights = select(counts, ops.cast(weights, dtype), 0.0)
            rows = select(counts[..., None], rows, 0.0) * weights[..., None]
            rows = ops.sum(rows, axis=-2) if self.combiner else rows
        if self.combiner not in ("mean", "sqrtn"):
            return rows
        terms = weights if self.combiner == "mean" else weights * weights
        total = ops.sum(terms, axis=-1, keepdims=True)
        divisor = select(total == 0, 1.0, total)  # so that an empty bag's gradients are not NaN
        factor = 1 / (divisor if self.combiner == "mean" else ops.sqrt(divisor))
        return rows * select(total == 0, 0.0, factor)

    @staticmethod
    def _check_weights(weights: Any, ids: Any) -> None:
        if not fits(weights.shape, tuple(ids.shape)):
            raise ValueError(
                "`weights` must have the shape of `ids`. Received: weights of shape "
                f"{tuple(weights.shape)}, ids of shape {tuple(ids.shape)}."
            )

    def compute_mask(self, inputs: Tensor, mask: Any = None) -> Tensor | None:
        return None if self.combiner else super().compute_mask(inputs, mask)

    def compute_output_shape(self, input_shape: Any) -> tuple[Any, ...]:
        is_pooled = self.combiner and len(input_shape) > 1
        return (*(input_shape[:-1] if is_pooled else input_shape), self.output_dim)

    def compute_output_spec(self, ids: Any, weights: Any = None) -> Any:
        _check_dense(ids, weights)
        if weights is not None:
            self._check_weights(weights, ids)
        return keras.KerasTensor(self.compute_output_shape(ids.shape), self.compute_dtype)

    def quantize(self, *args: Any, **kwargs: Any) -> None:
        # `model.quantize` skips a layer that raises this, with a warning.
        raise NotImplementedError(
            f"{type(self).__name__} cannot be quantized. Copy its table into an Embedding."
        )

    @property
    def metrics(self) -> list[Any]:
        # Keras reads this after each epoch: the one moment to report what XLA could not.
        sparse.warn_of_dropped_ids()
        return super().metrics

    def get_config(self) -> dict[str, Any]:
        return {
            **super().get_config(),
            "combiner": self.combiner,
            "format_version": _FORMAT_VERSION,
        }

    @classmethod
    def from_config(cls, config: dict[str, Any]) -> "SparseEmbedding":
        config = dict(config)
        check_version(config.pop("format_version", _FORMAT_VERSION), "config")
        return super().from_config(config)


@keras.saving.register_keras_serializable("keras_opt")
class FastSlowEmbedding(SparseEmbedding):
    """An embedding that holds its own target network, for `EMAInPlaceRowwiseAdagrad`.

    The first half of each row is trained. The second starts as a copy of it, and the optimizer
    moves it toward the first.

        layer(ids)                  embeddings[ids, :output_dim]
        layer(ids, slow=True)       embeddings[ids, output_dim:]

    >>> layer = ko.layers.FastSlowEmbedding(10, 4)
    >>> ids = np.array([1, 2])
    >>> bool(keras.ops.all(layer(ids) == layer(ids, slow=True))), tuple(layer.embeddings.shape)
    (True, (10, 8))

    Args:
        **kwargs: As for `SparseEmbedding`. `weights` may be one half or the whole table. A
            regularizer or a constraint sees the fast half alone.

    Call arguments:
        ids: Integers in `[0, input_dim)`.
        slow: Whether to read the slow half. Such a lookup has no gradient and touches no row.
        weights: What each id's row is multiplied by, in the shape of `ids`.

    State:
        `2 * input_dim * output_dim` values.
    """

    _is_split = True

    def __init__(self, input_dim: int, output_dim: int, *args: Any, **kwargs: Any) -> None:
        kwargs |= dict(zip(_EMBEDDING_ARGUMENTS, args, strict=False))
        table = kwargs.pop("weights", None)
        super().__init__(input_dim, output_dim, **kwargs)
        if self.quantization_mode:
            raise ValueError(
                f"FastSlowEmbedding cannot be quantized. Received: the dtype policy "
                f"{self.dtype_policy.name!r}. Use a floating one."
            )
        if self.lora_rank:
            self.enable_lora(self.lora_rank)
        if table is not None:
            table = keras.ops.convert_to_tensor(table[0] if _is_wrapped(table) else table)
            is_half = table.shape[-1] == self.output_dim
            self.build()
            self.embeddings.assign(ops.concatenate([table, table], axis=1) if is_half else table)

    def add_weight(self, shape: Any, initializer: Any, **kwargs: Any) -> Any:
        """Embedding's `build` asks for one half."""
        width = shape[1]

        def twice(full_shape: Any, dtype: Any = None) -> Tensor:
            half = initializer(shape, dtype=dtype)
            return ops.concatenate([half, half], axis=1)

        regularizer, constraint = kwargs.pop("regularizer", None), kwargs.pop("constraint", None)
        table = super().add_weight(shape=(shape[0], 2 * width), initializer=twice, **kwargs)
        if regularizer:
            table.regularizer = lambda w: regularizer(w[:, :width])
        if constraint:
            table.constraint = lambda w: ops.concatenate(
                [constraint(w[:, :width]), w[:, width:]], axis=1
            )
        return table

    def enable_lora(self, *args: Any, **kwargs: Any) -> None:
        raise ValueError(
            "FastSlowEmbedding has no LoRA, which would freeze it. Use SparseEmbedding."
        )

    def call(self, ids: Tensor, slow: bool = False, weights: Tensor | None = None) -> Tensor:  # type: ignore[override]
        width = self.output_dim
        columns = slice(width, None) if _checks.flag("slow", slow) else slice(width)
        return self._embed(ids, weights, trains=not slow, columns=columns)

    def compute_output_spec(self, ids: Any, slow: bool = False, weights: Any = None) -> Any:  # type: ignore[override]
        return super().compute_output_spec(ids, weights)


def _check_dense(ids: Any, weights: Any) -> None:
    for name, given in (("ids", ids), ("weights", weights)):
        is_symbolic = isinstance(given, keras.KerasTensor)
        if (given.sparse or given.ragged) if is_symbolic else sparse.is_sparse(given):
            raise ValueError(
                f"`{name}` must be a dense tensor. Received: a sparse or ragged one. Pad each bag "
                "with the id 0, and set `mask_zero=True`."
            )


def _is_wrapped(table: Any) -> bool:
    return isinstance(table, list) and len(table) == 1
