"""Runs a layer's lookups on the best path, and gives them a gradient that stays sparse."""

import functools
import itertools
from collections.abc import Callable, Hashable, Sequence
from typing import NamedTuple, TypeAlias

from keras_opt._backend import ops, sparse, tensors
from keras_opt._kernels.lookup import native_lookup, reference_lookup
from keras_opt._kernels.lookup.bags import Combiner, Lookup, Output, Pooled, kind_of, trained_tables
from keras_opt._kernels.lookup.reference_lookup import Terms, side_by_side
from keras_opt._kernels.scalars import dtype_of, select
from keras_opt._kernels.selection import selector
from keras_opt._types import Tensor, Variable

RowReader: TypeAlias = Callable[[Variable, Tensor], Tensor]  # (table, vector of ids) -> rows


class Prepared(NamedTuple):
    call: native_lookup.LookupCall
    places: list[int]  # of its operands among the given tensors

    def look_up(self, given: Sequence[Tensor]) -> list[Tensor]:
        return _with_gradient(self.call.run([given[i] for i in self.places]))


def look_up(outputs: Sequence[Output]) -> list[Tensor]:
    """Returns a float32 or float64 matrix for each output, with one row per bag."""
    lookups = [lookup for output in outputs for lookup in output]
    if sparse.is_finding_shapes(lookups[0].ids):
        return [ops.zeros(*kind_of(output)) for output in outputs]
    if sparse.is_exporting(lookups[0].ids):
        return look_up_plainly(outputs, sparse.read_rows, reports=False)
    if any(map(_learns_weights, lookups)):
        return [side_by_side([_alone(lookup) for lookup in output]) for output in outputs]

    outputs = _as_recorded(outputs)
    if not sparse.can_attach(trained_tables(outputs)[0]):
        return look_up_plainly(outputs, sparse.read_rows, reports=True)
    path = native_lookup if _has_kernel([each.table for each in lookups]) else reference_lookup
    return _with_gradient(path.look_up(outputs))


def situation(tables: Sequence[Variable], given: Sequence[Tensor]) -> Hashable:
    """All that `look_up` would ask about, or None unless it would make an eager native call."""
    first = given[0]
    if not all(map(tensors.is_plain_tensor, given)) or any(map(tensors.is_traced, given)):
        return None
    if sparse.is_finding_shapes(first) or sparse.is_exporting(first):
        return None
    if any(sparse.needs_gradient(x) for x in given if "float" in dtype_of(x)):
        return None
    records = tuple(map(sparse.records_gradient, tables))
    if not (sparse.can_attach([*itertools.compress(tables, records)]) and _has_kernel(tables)):
        return None
    return records, *((tuple(x.shape), x.dtype) for x in given)


def prepared(outputs: Sequence[Output], given: Sequence[Tensor]) -> Prepared | None:
    """`look_up` as a function of other tensors like `given`, in the same `situation`.

    It is None if a tensor had to be cast or reshaped on its way from `given` to `outputs`.
    """
    position = {id(x): i for i, x in enumerate(given)}
    places = [position.get(id(x), -1) for x in native_lookup.operands_of(outputs)]
    if -1 in places or len(position) < len(given):
        return None
    return Prepared(native_lookup.LookupCall(_as_recorded(outputs)), places)


def _with_gradient(pooled: Pooled) -> list[Tensor]:
    return sparse.attach_gradient(*pooled) if pooled.tables else pooled.outputs


def look_up_plainly(outputs: Sequence[Output], read_rows: RowReader, reports: bool) -> list[Tensor]:
    """Looks up with the framework's own ops and gradients.

    An out-of-range id is reported if `reports` is true, and silently reads zeros otherwise.
    """

    def pooled(lookup: Lookup) -> Tensor:
        return Terms(lookup, reports).looked_up(functools.partial(read_rows, lookup.table))

    return [side_by_side([pooled(lookup) for lookup in output]) for output in outputs]


def _has_kernel(tables: Sequence[Variable]) -> bool:
    if selector.is_switched_off or not selector.has_paths or not sparse.may_use_kernel(tables):
        return False
    if any(table.shape[0] > native_lookup.MOST_ROWS for table in tables):
        return False
    # No warning here: the optimizer already reports why no kernel is available.
    return selector.choose(tables, needs_core=True).path is not None


def _as_recorded(outputs: Sequence[Output]) -> list[Output]:
    def recorded(lookup: Lookup) -> Lookup:
        is_idle = lookup.trains and not sparse.records_gradient(lookup.table)
        return lookup._replace(trains=False) if is_idle else lookup

    return [[*map(recorded, output)] for output in outputs]


def _learns_weights(lookup: Lookup) -> bool:
    return lookup.weights is not None and sparse.needs_gradient(lookup.weights)


def _alone(lookup: Lookup) -> Tensor:
    """Runs one lookup by itself, for the case where per-id weights need a gradient.

    A weight's gradient depends on its id's row, so the rows are looked up unpooled and then pooled
    with the framework's ops.
    """
    if not _learns_weights(lookup):
        return look_up([[lookup]])[0]
    terms = Terms(lookup._replace(checks_ids=False))
    ids = terms.ids if lookup.lengths is None else select(terms.counts, terms.ids, -1)
    single = lookup._replace(ids=ops.reshape(ids, (-1,)), lengths=None, weights=None)
    return terms.pooled(look_up([[single._replace(combiner=Combiner.SUM)]])[0])
