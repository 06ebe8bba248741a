"""The base of the rules that treat a kernel as matrices, and learn its axes from its layer."""

from collections.abc import Sequence

import keras

from keras_opt import _checks, _keras
from keras_opt._arguments.groups import Group
from keras_opt._arguments.layouts import MATRIX, UNKNOWN, VECTOR, Layout
from keras_opt._arguments.matching import FROM_LAYERS
from keras_opt._arguments.reading import layouts_in
from keras_opt._arguments.schedules import Check
from keras_opt._backend import checkpoints
from keras_opt._optimizer.rule import Rule
from keras_opt._trace.values import Shape
from keras_opt._types import Variable


def matrix_groups(model: keras.Layer) -> list[Group]:
    """Groups that tell `FusedMuon` or `SOAP` each variable's role and axes, for your own loop.

    The rule reads them from the layers when it is built. An optimizer that is passed to `compile`
    needs no such groups, since it reads that model.

    >>> layer = keras.layers.EinsumDense("bed,edh->beh", (8, 16))
    >>> layer.build((None, 8, 32))
    >>> optimizer = ko.FusedMuon(groups=ko.matrix_groups(layer))
    >>> optimizer.build(layer.weights)
    >>> lines = []
    >>> optimizer.summary(lines.append)
    >>> "Muon on 8 x [32, 16]" in lines[0]
    True

    Args:
        model: A model, or one layer. Only a model has an output head.
    """
    if not isinstance(model, keras.Layer):
        raise ValueError(f"`model` must be a Keras model or layer. Received: {model!r:.100}.")
    return [Group(model, **{FROM_LAYERS: True})]


class MatrixRule(Rule):
    """A variable's variant is its `Layout`."""

    def _declare_state(self) -> None:
        super()._declare_state()
        # Its state is found by name alone, since the saved one may have other slots.
        checkpoints.untrack_list(self, _keras.tracked_variables(self))

    def _variants_of(self, variables: Sequence[Variable]) -> Sequence[Layout]:
        model, known = self._state.model(), dict[int, Layout]()
        for layer in (*([model] if model else ()), *self._matcher.layers_to_read()):
            known = layouts_in(layer) | known
        return [known.get(id(variable)) or Layout.of_bare(variable) for variable in variables]

    def _group_options(self) -> dict[str, Check]:
        own: dict[str, Check] = {FROM_LAYERS: _checks.flag, "input_axes": _checks.integer}
        return super()._group_options() | own

    def _layout(self, shape: Shape) -> Layout:
        """That of the variable which this copy of the rule is for. A group may overrule it."""
        variant = self._variant
        layout = variant if isinstance(variant, Layout) else Layout.of_rank(len(shape))
        if (axes := self._group.get("input_axes")) is None or layout.role == VECTOR:
            return layout
        if axes >= len(shape):
            raise ValueError(
                f"A group's `input_axes` of {axes} leaves no outputs in a variable of shape "
                f"{shape}. Lower it, or narrow that group's pattern."
            )
        role = MATRIX if layout.role == UNKNOWN else layout.role
        return Layout.split_at(axes, len(shape), role)._replace(is_excluded=layout.is_excluded)
