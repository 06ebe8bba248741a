"""Cuts a step's work into buckets, so that it holds the temporaries of only a few variables."""

from collections.abc import Sequence

from keras_opt._backend import native, tensors
from keras_opt._kernels.parameter import Parameter
from keras_opt._kernels.update import Update
from keras_opt._types import Variable

# A GPU needs more values than a CPU to be busy.
VALUES_ON_CPU, VALUES_ON_GPU = 1 << 20, 1 << 23


def most_values(variable: Variable) -> int:
    """The size of a bucket on the device of `variable`. A larger variable has one to itself."""
    return VALUES_ON_CPU if tensors.is_on_cpu(variable) else VALUES_ON_GPU


def of(updates: Sequence[Update]) -> list[list[Update]]:
    """Updates that need nothing before their pass are not cut, and are in the first bucket."""
    bulky = [x for x in updates if x.parameters and x.graph and x.graph.visits_tensors]
    if not bulky or any(x.graph and x.graph.needs_all_variables for x in updates):
        return [list(updates)]
    most = most_values(bulky[0].parameters[0].variable)
    if not any(update.graph and update.graph.calls for update in bulky):
        # Sums leave no large temporary, so a cut pays only where it lets a compiler free gradients.
        total = sum(parameter.size for update in bulky for parameter in update.parameters)
        most = max(most, total // native.CALLS_PER_UPDATE)
    room = most
    in_buckets = set(bulky)
    buckets = [[update for update in updates if update not in in_buckets]]
    for update in bulky:
        parameters: list[Parameter] = []
        has_calls = bool(update.graph and update.graph.calls)
        # Variables of one shape go into one call of an `ops.whole`.
        for p in sorted(update.parameters, key=lambda p: p.shape if has_calls else ()):
            if p.size > room < most:
                buckets[-1] += [update.only(parameters)] if parameters else []
                buckets.append([])
                parameters, room = [], most
            parameters.append(p)
            room -= p.size
        buckets[-1].append(update.only(parameters))
    return buckets
