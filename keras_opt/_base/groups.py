"""Decides, once, which group and which exclusions apply to each variable."""

import re
import warnings
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple, TypeAlias

from keras_opt import _checks
from keras_opt._backend import tensors
from keras_opt._base.arguments import Check
from keras_opt._types import Config, Variable

Group: TypeAlias = dict[str, Any]  # the pattern under "match", and the options


class Membership(NamedTuple):
    """The outcome for one variable. It is saved, because paths change when a model is loaded."""

    group: int | None = None
    decays: bool = True
    is_split: bool = False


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


class Matcher:
    def __init__(self, groups: list[Group]) -> None:
        self.groups = groups
        self.memberships: list[Membership] = []  # of the variables, once they are known
        self._shapes: list[list[int]] | None = None  # likewise
        self._excluded: list[object] = []
        self._excluded_names: list[str] = []

    def exclude(self, variables: Sequence[object], names: Sequence[str]) -> None:
        self._excluded_names = [_checks.pattern("var_names", name) for name in names]
        self._excluded = list(variables)

    def remembered(self, variables: Sequence[Variable]) -> list[Membership] | None:
        """The saved outcome, if it is one for variables of these shapes."""
        return self.memberships if self._shapes == [list(v.shape) for v in variables] else None

    def remember(self, variables: Sequence[Variable], memberships: list[Membership]) -> None:
        self._shapes, self.memberships = [list(v.shape) for v in variables], memberships

    def groups_of(self, variables: Sequence[Variable]) -> list[int | None]:
        found = [
            [i for i, group in enumerate(self.groups) if re.search(group["match"], variable.path)]
            for variable in variables
        ]
        matched = {i for groups in found for i in groups}
        for i, group in enumerate(self.groups):
            if i not in matched:
                raise no_match(f"groups[{i}]", group["match"], variables)
        return [groups[0] if groups else None for groups in found]

    def decaying(self, variables: Sequence[Variable]) -> list[bool]:
        excluded = {id(variable) for variable in self._excluded}
        return [
            excluded.isdisjoint(map(id, (variable, *tensors.aliases(variable))))
            and not any(re.search(name, variable.name) for name in self._excluded_names)
            for variable in variables
        ]

    def get_config(self) -> Config:
        config: Config = {"groups": [dict(group) for group in self.groups] or None}
        if self._excluded and self._shapes is None:
            warnings.warn(
                "The `var_list` of `exclude_from_weight_decay` is saved only once the optimizer is "
                "built. Call `optimizer.build(model.trainable_variables)` first.",
                stacklevel=2,
            )
        if self._excluded_names or any(each != Membership() for each in self.memberships):
            config["matched"] = {
                "excluded_names": list(self._excluded_names),
                "shapes": self._shapes,
                "outcomes": [list(membership) for membership in self.memberships],
                "patterns": [group["match"] for group in self.groups],
            }
        return config

    def load_config(self, matched: Config) -> None:
        self._excluded_names = list(matched["excluded_names"])
        # Someone may have edited the config's groups.
        if matched["shapes"] and list(matched["patterns"]) == [g["match"] for g in self.groups]:
            self._shapes = [list(shape) for shape in matched["shapes"]]
            self.memberships = [Membership(*outcome) for outcome in matched["outcomes"]]
