"""A rule's groups: their checks, and the list that a user may edit."""

import functools
from collections.abc import Callable, Mapping, Sequence
from typing import Any, TypeAlias

from keras_opt import _checks
from keras_opt._base.arguments import Check
from keras_opt._types import Variable

Group: TypeAlias = dict[str, Any]  # the pattern under "match", and the options


def checked_groups(groups: object, options: Mapping[str, Check]) -> list[Group]:
    """`options` has the check of each thing that a group may set."""
    if groups is None:
        return []
    example = "a list such as [{'match': 'bias', 'weight_decay': 0.0}]"
    if not isinstance(groups, list | tuple) or not all(isinstance(g, Mapping) for g in groups):
        raise ValueError(f"`groups` must be {example}. Received: groups={groups!r}.")
    checks = {"match": _checks.pattern, **options}
    checked = []
    for i, group in enumerate(groups):
        if unknown := [key for key in group if key not in checks]:
            raise ValueError(f"`groups[{i}]` has the unknown key {unknown[0]!r}. Use {(*checks,)}.")
        given = {"match": None, **group}
        checked.append({key: checks[key](f"groups[{i}]['{key}']", x) for key, x in given.items()})
    return checked


def no_match(name: str, pattern: str, variables: Sequence[Variable]) -> ValueError:
    paths = ", ".join(repr(variable.path) for variable in variables[:4])
    return ValueError(
        f"`{name}` matches no variable. Received: {pattern!r}. Paths here look like {paths}."
    )


def editable(get: Callable[[], list[Group]], put: Callable[[list[Group]], None]) -> list[Group]:
    """A copy of the groups that passes each edit on, as torch's `param_groups` would take it."""
    edited = _EditableList(get())

    def watch_groups() -> None:
        for i, group in enumerate(edited):
            own = group if isinstance(group, _EditableGroup) else _EditableGroup(group)
            own.before, own.on_edit = dict(own), functools.partial(take_group, i, own)
            list.__setitem__(edited, i, own)

    def take_list() -> None:
        put(edited)
        watch_groups()

    def take_group(i: int, own: Any) -> None:
        """Only what has changed, since another copy may have been edited meanwhile."""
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
