"""Parameter groups: the public `Group`, its checks, and the editable `optimizer.groups` list."""

import functools
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any, TypeAlias

import keras

from keras_opt import _checks
from keras_opt._arguments.declarations import Check
from keras_opt._arguments.members import Selector
from keras_opt._types import Variable

# How a rule stores a group: its options, plus a pattern under "match" or a `Selector` under
# "select".
Options: TypeAlias = dict[str, Any]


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
        if not options:
            raise ValueError("A Group needs an option, such as `learning_rate_scale=0.1`.")
        self.select, self.options, self._selector = select, options, Selector.of("select", select)

    def __repr__(self) -> str:
        options = ", ".join(f"{name}={value!r}" for name, value in self.options.items())
        return f"Group({self.select!r}, {options})"


def no_decay() -> Group:
    """A group without weight decay, for biases and for the scales and offsets of normalization.

    It selects variables by the names that Keras gives them, whatever their layers are called:
    `bias`, `gamma`, `beta`, `scale`, and any name that ends in `_bias`.

    >>> optimizer = ko.FusedAdam(weight_decay=0.1, groups=[ko.no_decay()])
    """
    return Group(Selector(is_for_biases=True), weight_decay=0.0)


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


def checked_groups(groups: object, options: Mapping[str, Check]) -> list[Options]:
    """Checks `groups` and converts them to dicts. `options` has a check for each allowed key."""
    if groups is None:
        return []
    if not isinstance(groups, list | tuple) or not all(
        isinstance(g, Mapping | Group) for g in groups
    ):
        raise ValueError(
            "`groups` must be a list such as [keras_opt.no_decay(), *keras_opt.layerwise_decay("
            f"layers, 0.9)], of Groups or dicts. Received: groups={groups!r}."
        )
    checked = []
    for i, group in enumerate(groups):
        given = {"select": group._selector, **group.options} if isinstance(group, Group) else group
        selects = {"select": Selector.of} if "select" in given else {"match": _checks.pattern}
        checks: dict[str, Check] = {**selects, **options}
        if unknown := [key for key in given if key not in checks]:
            raise ValueError(f"`groups[{i}]` has the unknown key {unknown[0]!r}. Use {(*checks,)}.")
        given = {**dict.fromkeys(selects), **given}
        checked.append({key: checks[key](f"groups[{i}]['{key}']", x) for key, x in given.items()})
    return checked


def options_of(group: Options) -> Options:
    return {key: value for key, value in group.items() if key not in ("match", "select")}


def no_match(name: str, pattern: str, variables: Sequence[Variable]) -> ValueError:
    paths = ", ".join(repr(variable.path) for variable in variables[:4])
    return ValueError(
        f"`{name}` matches no variable. Received: {pattern!r}. Only trainable variables count, "
        f"and their paths look like {paths}."
    )


def editable(
    get: Callable[[], list[Options]], put: Callable[[list[Options]], None]
) -> list[Options]:
    """A copy of the groups that calls `put` after each edit, to act like torch's `param_groups`."""
    edited = _EditableList(get())

    def watch_groups() -> None:
        for i, group in enumerate(edited):
            own = group if isinstance(group, _EditableGroup) else _EditableGroup(group)
            own.before, own.on_edit = dict(own), functools.partial(take_group, i, own)
            list.__setitem__(edited, i, own)

    def take_list() -> None:
        put(edited)
        # Show what the optimizer kept: a `Group` has become a dict, and an edit may be refused.
        known = dict(enumerate(edited))
        kept = [known[i] if known.get(i) == each else each for i, each in enumerate(get())]
        list.__setitem__(edited, slice(None), kept)
        watch_groups()

    def take_group(i: int, own: Any) -> None:
        """Applies only the changed keys, since another copy may have been edited meanwhile."""
        groups, before, own.before = list(get()), own.before, dict(own)
        if i < len(groups):
            kept = {key: x for key, x in groups[i].items() if key in own or key not in before}
            groups[i] = kept | {k: x for k, x in own.items() if k not in before or x != before[k]}
            put(groups)

    edited.on_edit = take_list
    watch_groups()
    return edited


def _reporting(base: type, *methods: str) -> Any:
    """A subclass of `base` that calls its `on_edit` after each of `methods`."""

    def reported(method: Callable[..., object]) -> Callable[..., object]:
        def edit(self: Any, *args: object, **kwargs: object) -> object:
            result = method(self, *args, **kwargs)
            self.on_edit()
            return result

        return edit

    namespace = {name: reported(getattr(base, name)) for name in methods}
    namespace["__reduce_ex__"] = lambda self, protocol: (base, (base(self),))  # a copy is plain
    return type(base.__name__, (base,), namespace)


_EDITS = ("__setitem__", "__delitem__", "pop", "clear")
_EditableGroup = _reporting(dict, *_EDITS, "__ior__", "update", "setdefault", "popitem")
_EditableList = _reporting(
    list, *_EDITS, "__iadd__", "append", "extend", "insert", "remove", "reverse", "sort"
)
