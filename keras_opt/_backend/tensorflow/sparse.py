"""Lookups and sparse gradients on TensorFlow."""

import contextlib
import itertools
from collections.abc import Callable, Sequence

import tensorflow as tf
from keras import Variable
from tensorflow import Tensor
from tensorflow.python.eager import record
from tensorflow.python.ops import resource_variable_ops

from keras_opt import _keras
from keras_opt._backend.id_errors import Check, check_id_range, raise_problem
from keras_opt._backend.protocols import Sparse
from keras_opt._backend.sparse_rows import Found, Rows, Usage, joined, rows_by_table
from keras_opt._backend.tensorflow.tensors import is_under_xla, local, ops, tensors
from keras_opt._keras import callers

# XLA needs static shapes, so an id is dropped by setting it to this value, past every table's end.
# XLA's scatters ignore such an id, and its gathers read the last row.
_LEFT_OUT = 2**31 - 1

# XLA removes assertions, so a step under XLA counts the failures of each check in these variables.
_failures: dict[tuple[Check, ...], tf.Variable] = {}


def _is_in_unknown_graph() -> bool:
    """Whether a user's `tf.function` is being traced with no gradient tape active.

    Such a graph may still be differentiated or converted later.
    """
    is_known = tf.executing_eagerly() or record.could_possibly_record()
    return not (is_known or callers.is_traced_by_keras())


class _RowSlices(tf.IndexedSlices):
    """`IndexedSlices` that are computed lazily from `rows`.

    Our rules read `rows` directly. Only other readers pay for expanding it to one row per id.
    """

    def __init__(self, rows: Rows, table: Variable) -> None:
        self.rows, self.table = rows, table

    def __getattr__(self, name: str) -> Tensor:
        if name not in ("_values", "_indices", "_dense_shape"):
            raise AttributeError(name)
        # Build in the graph of `values`. The first reader may be inside a conditional, and later
        # readers could not use tensors that were made there.
        values: tf.Tensor = self.rows.values
        # Leaving a graph pauses the tapes, which a second derivative needs.
        outside = contextlib.nullcontext() if tf.executing_eagerly() else tf.init_scope()
        with values.graph.as_default() if tf.is_symbolic_tensor(values) else outside:
            slices = sparse.sparse_for_stock(self.rows, tuple(self.table.shape))
            if tf.distribute.get_strategy().num_replicas_in_sync > 1:
                slices = with_filler(slices, 0)
            values = tf.cast(slices.values, self.table.dtype)
        tf.IndexedSlices.__init__(self, values, slices.indices, slices.dense_shape)
        return getattr(self, name)


def _watched(table: Variable) -> Tensor:
    """The tensor that a tape watches for `table`: its handle, since a read may copy the table."""
    if _keras.stateless_scope():
        return tensors.read(table)
    resource_variable_ops.variable_accessed(_keras.storage(table))
    return local(table).handle


def _with_gradient(
    outputs: list[Tensor], inputs: list[Tensor], backward: Callable[..., Sequence[object]]
) -> list[Tensor]:
    """A tape is told directly, since in a graph `tf.custom_gradient` keeps `backward` for good."""
    if not record.could_possibly_record():
        return tf.custom_gradient(lambda *_: (outputs, backward))(*inputs)
    with record.stop_recording():
        results = [tf.identity(each) for each in outputs]
    record.record_operation("Lookup", results, inputs, backward)
    return results


def with_filler(slices: tf.IndexedSlices, filler_id: int) -> tf.IndexedSlices:
    """Appends a row of zeros, since TensorFlow crashes when it all-reduces empty slices."""
    widths = [[0, 1]] + [[0, 0]] * (slices.values.shape.rank - 1)
    ids = tf.pad(slices.indices, [[0, 1]], constant_values=filler_id)
    return tf.IndexedSlices(tf.pad(slices.values, widths), ids, slices.dense_shape)


class TensorFlowSparse(Sparse):
    def is_exporting(self, ids: Tensor) -> bool:
        return not tf.executing_eagerly() and callers.is_exporting()

    def may_use_kernel(self, tables: Sequence[Variable]) -> bool:
        return not _is_in_unknown_graph()

    def needs_gradient(self, weights: Tensor) -> bool:
        return (
            record.should_record_backprop([tf.convert_to_tensor(weights)]) or _is_in_unknown_graph()
        )

    def records_gradient(self, table: Variable) -> bool:
        return table.trainable and (record.could_possibly_record() or _is_in_unknown_graph())

    def attach_gradient(
        self, outputs: list[Tensor], tables: Sequence[Variable], usages: Sequence[Usage]
    ) -> list[Tensor]:
        # Track which outputs the loss uses. TensorFlow passes zeros as the gradient of the others,
        # and their rows would then count as touched.
        used: set[int] = set()

        def noting_use(k: int, output: Tensor) -> Tensor:
            def note(gradient: Tensor) -> Tensor:
                used.add(k)
                return gradient

            return _with_gradient([output], [output], lambda gradient: [note(gradient)])[0]

        def backward(*of_outputs: Tensor) -> list[_RowSlices | None]:
            def by_bag(usage: Usage) -> Tensor:
                with tensors.after([outputs[usage.output]]):  # and so after the lookup's checks
                    return tf.reshape(of_outputs[usage.output], (-1, tables[usage.table].shape[1]))

            counted = (each for each in usages if each.output in used or len(outputs) == 1)
            parts = rows_by_table(counted, len(tables), by_bag)
            used.clear()
            pairs = zip(parts, tables, strict=True)
            return [_RowSlices(joined(own, ops), table) if own else None for own, table in pairs]

        results = _with_gradient(outputs, [*map(_watched, tables)], backward)
        return results if len(results) == 1 else [noting_use(*each) for each in enumerate(results)]

    def as_bags(self, value: Tensor) -> tuple[Tensor, Tensor] | None:
        if isinstance(value, tf.SparseTensor):
            value = tf.sparse.reorder(value)
            examples = value.indices[:, 0]
            ones = tf.ones_like(examples, "int32")
            return value.values, tf.math.unsorted_segment_sum(ones, examples, tf.shape(value)[0])
        return (value.values, value.row_lengths()) if isinstance(value, tf.RaggedTensor) else None

    def is_sparse(self, value: object) -> bool:
        return isinstance(value, tf.SparseTensor | tf.RaggedTensor)

    def find_rows(self, gradient: object) -> Found | None:
        if isinstance(gradient, _RowSlices):
            return Found((gradient.rows,), is_checked=True, shape=tuple(gradient.table.shape))
        if not isinstance(gradient, tf.IndexedSlices):
            return None
        if (shape := gradient.dense_shape) is not None:
            shape = tf.get_static_value(tf.convert_to_tensor(shape))
        rows = Rows(gradient.indices, gradient.values)
        return Found((rows,), False, None if shape is None else tuple(shape.tolist()))

    def sparse_for_stock(self, rows: Rows, shape: tuple[int, ...]) -> tf.IndexedSlices:
        ids, values, counts = rows.ids, rows.per_id(ops), rows.ids < shape[0]
        if is_under_xla():
            ids = tf.where(counts, ids, tf.constant(_LEFT_OUT, ids.dtype))
            if rows.sources is not None:  # a stock optimizer that clips would count padding too
                values = tf.where(counts[:, None], values, tf.zeros((), values.dtype))
        else:
            ids, values = tf.boolean_mask(ids, counts), tf.boolean_mask(values, counts)
        return tf.IndexedSlices(values, ids, tf.constant(shape, ids.dtype))

    def checked_ids(self, ids: Tensor, rows: int, table: str) -> Tensor:
        if tf.executing_eagerly():
            if (on_host := ids.numpy()).size:
                check_id_range(on_host.min(), on_host.max(), table, rows)
            return ids
        is_bad = (ids < 0) | (ids >= rows)
        is_news = tf.reduce_any(is_bad & tf.not_equal(ids, _LEFT_OUT) if is_under_xla() else is_bad)
        problem = tf.stack([tf.cast(is_news, "int32"), _LEFT_OUT])
        kept = tf.where(is_bad, tf.constant(_LEFT_OUT, ids.dtype), ids)
        return self.reported(problem, (Check(table, rows),), [kept])[0]

    def reported(
        self, problem: Tensor, checks: tuple[Check, ...], results: list[Tensor]
    ) -> list[Tensor]:
        if tf.executing_eagerly():
            raise_problem(problem.numpy().tolist(), checks)
            return results
        number = problem[0]
        if not is_under_xla():
            message = tf.gather(["", *(check.message() for check in checks)], number)
            # `tf.debugging.Assert` would put a conditional around it.
            holds = tf.raw_ops.Assert(condition=number == 0, data=[message])
            with tf.control_dependencies([holds]):
                return [tf.identity(result) for result in results]
        if checks not in _failures:
            with tf.init_scope():
                _failures[checks] = tf.Variable(
                    tf.zeros(len(checks)),
                    trainable=False,
                    synchronization=tf.VariableSynchronization.ON_READ,
                    aggregation=tf.VariableAggregation.SUM,
                )
        _failures[checks].assign_add(tf.one_hot(number - 1, len(checks)))
        return results

    def warn_of_dropped_ids(self) -> None:
        if not tf.executing_eagerly():
            return
        for checks, counts in _failures.items():
            if failed := list(itertools.compress(checks, counts.numpy())):
                counts.assign(tf.zeros(len(checks)))
                for check in failed:
                    check.warn()

    def read_rows(self, variable: Variable, ids: Tensor) -> Tensor:
        source = tensors.read(variable) if _keras.stateless_scope() else local(variable)
        return tf.gather(source, tf.minimum(ids, variable.shape[0] - 1))

    def write_rows(self, variable: Variable, ids: Tensor, rows: Tensor) -> None:
        if not is_under_xla():
            counts = ids < variable.shape[0]
            ids, rows = tf.boolean_mask(ids, counts), tf.boolean_mask(rows, counts)
        if _keras.stateless_scope():
            variable.assign(tf.tensor_scatter_nd_update(tensors.read(variable), ids[:, None], rows))
        else:
            tf.raw_ops.ResourceScatterNdUpdate(
                ref=local(variable).handle, indices=ids[:, None], updates=rows
            )


sparse = TensorFlowSparse()
