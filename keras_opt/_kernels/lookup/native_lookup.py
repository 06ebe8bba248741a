"""Runs the pooled lookup on the C++ core. custom_ops/core/lookup.h decodes the call."""

import functools
import operator
from collections.abc import Sequence

from keras_opt._backend import native, ops, sparse
from keras_opt._backend.id_errors import Check
from keras_opt._backend.paths import Result
from keras_opt._backend.sparse_rows import Usage
from keras_opt._kernels.lookup.bags import (
    Lookup,
    Output,
    Pooled,
    by_table,
    has_scales,
    kind_of,
    trained_tables,
)
from keras_opt._types import Tensor, Variable

MOST_ROWS = 2**31 - 1


def look_up(outputs: Sequence[Output]) -> Pooled:
    return LookupCall(outputs).run(operands_of(outputs))


def operands_of(outputs: Sequence[Output]) -> list[Tensor]:
    lookups = (lookup for output in outputs for group in by_table(output) for _, lookup in group)
    return [x for each in lookups for x in (each.ids, each.lengths, each.weights) if x is not None]


class LookupCall:
    """All of a call but its operands, so that it serves any batch of the same shapes."""

    def __init__(self, outputs: Sequence[Output]) -> None:
        self.trained, self._indices = trained_tables(outputs)
        self.program: list[float] = [float(sum(len(by_table(output)) for output in outputs))]
        self.tables: list[Variable] = []
        self.checks: list[Check] = []
        self.results: list[Result] = [((2,), "int32")]  # the first result reports a failed check
        # The indices of the outputs and usages in the results, not counting the first result.
        self.pooled: list[int] = []
        self.usages: list[tuple[int, int, int, bool]] = []
        for output in outputs:
            self._add(output)

    def run(self, operands: list[Tensor]) -> Pooled:
        problem, *made = native.look_up(self.program, self.tables, operands, self.results)
        pooled = sparse.reported(problem, tuple(self.checks), [made[i] for i in self.pooled])
        usages = [
            Usage(table, output, made[at], made[at + 1], made[at + 2] if is_scaled else None)
            for table, output, at, is_scaled in self.usages
        ]
        return Pooled(pooled, self.trained, usages)

    def _add(self, output: Output) -> None:
        (shape, dtype), groups = kind_of(output), by_table(output)
        self.pooled.append(len(self.results) - 1)
        self.results.append((shape, dtype))
        self.program += (len(output), len(groups))
        for group in groups:
            self.tables.append(group[0][1].table)
            for_gradient = self._add_usage([lookup for _, lookup in group if lookup.trains], dtype)
            self.program += (for_gradient, len(group))
            for slot, lookup in group:
                self._add_feature(slot, lookup)

    def _add_usage(self, trained: Sequence[Lookup], dtype: str) -> int:
        """Adds the results that the table's gradient needs. Returns the core's `ForGradient`."""
        if not trained:
            return 0
        is_scaled, table = has_scales(trained), self._indices[id(trained[0].table)]
        self.usages.append((table, len(self.pooled) - 1, len(self.results) - 1, is_scaled))
        count = functools.reduce(operator.add, [ops.size(each.ids) for each in trained])
        self.results += [((count,), each) for each in ("int32", "int32", dtype)[: 2 + is_scaled]]
        return 1 + is_scaled

    def _add_feature(self, slot: int, lookup: Lookup) -> None:
        self.checks += lookup.checks
        checks = len(self.checks) - 1, len(self.checks) * lookup.checks_ids
        flags = lookup.lengths is not None, lookup.weights is not None, lookup.trains
        self.program += map(float, (slot, lookup.combiner, lookup.padding, *checks, *flags))
