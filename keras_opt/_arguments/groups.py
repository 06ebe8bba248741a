"""Parameter groups: the public `Group`, its checks and its config."""

import types
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

import keras

from keras_opt import _checks
from keras_opt._arguments.members import Members
from keras_opt._arguments.schedules import Check, serialized
from keras_opt._types import Config, Variable

MOST_GROUPS = 10_000


class Group:
    """Options for some of a rule's variables, for its `groups` argument.

    For each option, a variable takes the value from the first group that selects it and sets that
    option. So groups combine: one can lower the learning rate of the model's body while another
    turns off weight decay for all biases. `optimizer.summary()` shows the result.

    >>> body = keras.layers.Dense(4, name="body")
    >>> groups = [ko.no_decay(), ko.Group(body, learning_rate_scale=0.1, beta_2=0.99)]
    >>> optimizer = ko.FusedAdam(3e-4, weight_decay=0.1, groups=groups)

    Args:
        select: The variables of the group: a regular expression to search for in `variable.path`, a
            layer, a variable, a function that takes a variable and returns whether it belongs, or a
            list of those. The resulting selection is saved with the optimizer.
        **options: `learning_rate_scale`, and any of the rule's own arguments except
            `learning_rate`.
    """

    def __init__(self, select: Any, **options: Any) -> None:
        self.select, self._options = Members.of(select), options
        if not (options or self.select.is_exclusive):
            raise ValueError("A Group needs an option, such as `learning_rate_scale=0.1`.")

    @property
    def options(self) -> Mapping[str, Any]:
        """Read-only, since an optimizer would not see an edit. Assign new `groups` instead."""
        return types.MappingProxyType(self._options)

    def __repr__(self) -> str:
        options = ", ".join(f"{name}={value!r}" for name, value in self.options.items())
        return f"Group({self.select!r}, {options})"


def no_decay() -> Group:
    """A group without weight decay, for biases and for the scales and offsets of normalization.

    It selects every vector and scalar. It also selects by the names that Keras gives, since the
    biases of attention are matrices: `bias`, `gamma`, `beta`, `scale`, and any `..._bias`.

    >>> optimizer = ko.FusedAdam(weight_decay=0.1, groups=[ko.no_decay()])
    """
    return Group(Members(is_for_biases=True, is_for_vectors=True), weight_decay=0.0)


def layerwise_decay(layers: Iterable[Any], decay: float) -> list[Group]:
    """Groups that scale the last layer's rate by 1, the one before by `decay`, and so on.

    >>> groups = ko.layerwise_decay(["embedding", "block_0", "block_1"], 0.5)
    >>> [group.options["learning_rate_scale"] for group in groups]
    [0.25, 0.5, 1.0]

    Args:
        layers: The layers, in order from the input to the output. Each item is a layer or anything
            else that a `Group` can select, such as a list of the layers of one block. A layer
            without weights still counts as one step of decay.
        decay: Each layer's learning rate is this factor times that of the layer after it.
    """
    decay = _checks.number("decay", decay, "(0, 1]")
    if isinstance(layers, str | keras.Layer) or not (layers := list(layers)):
        raise ValueError(f"`layers` must be a list, such as `model.layers`. Received: {layers!r}.")
    return [
        Group(layer, learning_rate_scale=decay ** (len(layers) - 1 - i))
        for i, layer in enumerate(layers)
        if not (isinstance(layer, keras.Layer) and layer.built and not layer.weights)
    ]


def check_count(groups: object) -> None:
    if isinstance(groups, list | tuple) and len(groups) > MOST_GROUPS:
        raise ValueError(
            f"A rule takes at most {MOST_GROUPS:,} groups. Received: {len(groups):,}. Give one "
            "Group a list of all that shares its options."
        )


def checked_groups(groups: object, options: Mapping[str, Check]) -> tuple[Group, ...]:
    """`options` has a check for each option that a group may set."""
    check_count(groups := [] if groups is None else groups)
    if not isinstance(groups, list | tuple) or not all(isinstance(x, Group) for x in groups):
        raise ValueError(
            "`groups` must be a list such as [keras_opt.Group('bias', weight_decay=0.0), "
            f"*keras_opt.layerwise_decay(layers, 0.9)]. Received: groups={groups!r}."
        )
    checked = []
    for i, group in enumerate(groups):
        if unknown := [key for key in group.options if key not in options]:
            raise ValueError(
                f"`groups[{i}]` has the unknown key {unknown[0]!r}. Use {(*options,)}."
            )
        own = {key: options[key](f"groups[{i}]['{key}']", x) for key, x in group.options.items()}
        checked.append(Group(group.select, **own))
    return tuple(checked)


def group_config(group: Group, variables: Sequence[Variable]) -> Config:
    options = {name: serialized(value) for name, value in group.options.items()}
    return {"select": group.select.config(variables), **options}


def group_from_config(config: Config) -> Group:
    options = dict(config)
    if "match" in options:  # release 0.1 took dicts, and the first that matched set every option
        pattern = _checks.pattern("match", options.pop("match"))
        return Group(Members([pattern], is_exclusive=True), **options)
    return Group(Members(**options.pop("select")), **options)


def no_match(name: str, pattern: object, variables: Sequence[Variable]) -> ValueError:
    paths = ", ".join(repr(variable.path) for variable in variables[:4])
    return ValueError(
        f"`{name}` matches no variable. Received: {pattern!r}. Only trainable variables count, "
        f"and their paths look like {paths}."
    )
