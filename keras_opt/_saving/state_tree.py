"""What `optimizer.variables` lists when Keras reads it to restore or capture state."""

import dataclasses
import functools
import warnings
from collections.abc import Callable, Mapping
from typing import Any

import keras

from keras_opt._keras import callers
from keras_opt._state.averaging import PARKED, Average
from keras_opt._types import Variable


@dataclasses.dataclass
class _StandIn:
    """A fake variable, with only the attributes that Keras uses to capture or restore state."""

    path: str
    value: Any = None
    assign: Callable[[Any], None] = lambda value: None

    def numpy(self) -> Any:
        return keras.ops.convert_to_numpy(self.value)


def for_purpose(
    purpose: callers.Purpose,
    variables: list[Variable],
    averages: Mapping[str, Average],
    restart_copies: Callable[[], None],
) -> list[Any]:
    """`averages` are those of the nesting, by their optimizer's name."""
    if purpose is callers.Purpose.LOAD_BY_POSITION:
        # Make Keras assign to dummies. The same state is then loaded by name, with the fingerprints
        # that say which variable it belongs to.
        return [_StandIn(variable.path) for variable in variables]
    if purpose is callers.Purpose.SET_STATE_TREE and callers.state_tree().trains_other_variables:
        warnings.warn(
            "The state tree's trainable variables differ from the model's, so its optimizer state "
            "is not restored, and slow weights and averages start afresh. Give the layers the "
            "names that they had when the tree was made, and freeze the same layers.",
            stacklevel=3,
        )
        restart_copies()
        return []
    # While an average is shown the training weights are parked, and a resumed run needs them.
    parked: list[_StandIn] = []
    for name, average in averages.items():
        if purpose is callers.Purpose.GET_STATE_TREE:
            parked += (_StandIn(f"{name}/{key}", x) for key, x in average.parked_entries().items())
        else:
            average.load_parked(())
            parked += (
                _StandIn(f"{name}/{PARKED}{i}", assign=functools.partial(average.park, i))
                for i in range(len(average.parameters))
            )
    if purpose is callers.Purpose.SET_STATE_TREE:
        _warn_of_other_paths(variables)
    return [*variables, *parked]


def _warn_of_other_paths(variables: list[Variable]) -> None:
    """Warns of paths in the tree that the optimizer lacks, which Keras would skip silently."""
    given = {p for p in callers.state_tree().optimizer_paths if f"/{PARKED}" not in p}
    # Format 1's trees have the status of each deferred error at the top, and it is not state.
    unknown = {p for p in given if "/" in p} - {variable.path for variable in variables}
    # The tree may also be for a stock optimizer around this one, which has only numbers.
    if lost := sorted(p for p in unknown if p.rpartition("_")[2].isdigit()):
        warnings.warn(
            f"The state tree holds '{lost[0]}', which the optimizer does not have, so that state "
            "is not restored. Build the optimizer first, and give it and all optimizers inside it "
            "the `name` that they had when the tree was made.",
            stacklevel=3,
        )
