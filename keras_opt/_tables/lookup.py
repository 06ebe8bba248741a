"""Runs a layer's lookups on the best path, and gives them a gradient that stays sparse."""

import functools
from collections.abc import Callable, Sequence
from typing import TypeAlias

from keras_opt._backend import ops, sparse
from keras_opt._kernels.lookup import native_lookup, reference_lookup
from keras_opt._kernels.lookup.bags import Combiner, Lookup, Output, kind_of, trained_tables
from keras_opt._kernels.lookup.reference_lookup import Terms, side_by_side
from keras_opt._kernels.scalars import select
from keras_opt._kernels.selection import selector
from keras_opt._types import Tensor, Variable

RowReader: TypeAlias = Callable[[Variable, Tensor], Tensor]  # (table, vector of ids) -> rows


def look_up(outputs: Sequence[Output]) -> list[Tensor]:
    """Returns a float32 or float64 matrix for each output, with one row per bag."""
    lookups = [lookup for output in outputs for lookup in output]
    if sparse.is_finding_shapes(lookups[0].ids):
        return [ops.zeros(*kind_of(output)) for output in outputs]
    if sparse.is_exporting(lookups[0].ids):
        return look_up_plainly(outputs, sparse.read_rows, reports=False)
    if any(map(_learns_weights, lookups)):
        return [side_by_side([_alone(lookup) for lookup in output]) for output in outputs]

    outputs = [[_as_recorded(lookup) for lookup in output] for output in outputs]
    if not sparse.can_attach(trained_tables(outputs)[0]):
        return look_up_plainly(outputs, sparse.read_rows, reports=True)
    path = native_lookup if _has_kernel([each.table for each in lookups]) else reference_lookup
    pooled = path.look_up(outputs)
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


def _as_recorded(lookup: Lookup) -> Lookup:
    is_idle = lookup.trains and not sparse.records_gradient(lookup.table)
    return lookup._replace(trains=False) if is_idle else lookup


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
