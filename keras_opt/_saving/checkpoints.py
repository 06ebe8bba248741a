"""Puts state in the framework's own checkpoints, on the backend that has them."""

import json
from collections.abc import Callable, Sequence

from keras_opt import _keras
from keras_opt._backend import checkpoints, tensors
from keras_opt._saving.format import with_fingerprints
from keras_opt._saving.loading import RestoredCheckpoint
from keras_opt._saving.snapshot import Owner, owners_of
from keras_opt._state.averaging import Values
from keras_opt._state.state import State
from keras_opt._types import Tensor


def track(state: State, replan: Callable[[], None]) -> None:
    """Adds all but the entries, which are tracked as they are made. `replan` follows a restore."""
    optimizer, average = state.optimizer, state.average

    def owners() -> str:
        pending = state.pending
        own = pending.owners if isinstance(pending, RestoredCheckpoint) else owners_of(state)
        return json.dumps(with_fingerprints(own))

    def expect_owners(text: str) -> Callable[[], None]:
        state.pending = RestoredCheckpoint(state, [Owner(*each) for each in json.loads(text)])
        state.needs_settling()
        return replan

    with tensors.creating_state(None):
        for name, stock in state.stock.items():
            checkpoints.untrack_list(stock.optimizer, _keras.built_variables(stock.optimizer))
            for i, variable in enumerate(stock.optimizer.variables):
                checkpoints.track(optimizer, f"{name}_{i}", variable)
        if state.is_for_variables:
            checkpoints.track_text(optimizer, "owners", owners, expect_owners)
        if average:
            variables = [parameter.variable for parameter in state.parameters]

            def backups() -> list[Values]:
                average.overwritten()
                own = (average.backups.get(i, tensors.read(v)) for i, v in enumerate(variables))
                return list(own) if average.backups else []

            def set_backups(values: Sequence[Tensor]) -> None:
                average.set_backups(dict(enumerate(values)))
                state.needs_settling()

            checkpoints.track_backups(optimizer, variables, backups, set_backups)
