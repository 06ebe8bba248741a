"""Decides, once, which group and which exclusions apply to each variable."""

import dataclasses
import re
import warnings
from collections.abc import Mapping, Sequence
from typing import Any

from keras_opt import _checks
from keras_opt._backend import tensors
from keras_opt._keras import Variable

_KEYS = ("match", "learning_rate_scale", "weight_decay")


@dataclasses.dataclass(frozen=True)
class Match:
    """The outcome for one variable. It is saved, because paths change when a model is loaded."""

    group: int | None
    decays: bool
    is_split: bool


def checked_groups(groups: Any) -> list[dict[str, Any]]:
    if groups is None:
        return []
    example = "a list such as [{'match': 'bias', 'weight_decay': 0.0}]"
    if not isinstance(groups, list | tuple) or not all(isinstance(g, Mapping) for g in groups):
        raise ValueError(f"`groups` must be {example}. Received: groups={groups!r}.")
    checked = []
    for i, group in enumerate(groups):
        if unknown := [key for key in group if key not in _KEYS]:
            raise ValueError(f"`groups[{i}]` has the unknown key {unknown[0]!r}. Use {_KEYS}.")
        entry: dict[str, Any] = {
            "match": _checks.pattern(f"groups[{i}]['match']", group.get("match"))
        }
        for key in _KEYS[1:]:
            if key in group:
                entry[key] = _checks.number(f"groups[{i}]['{key}']", group[key])
        checked.append(entry)
    return checked


def no_match(name: str, pattern: str, variables: Sequence[Variable]) -> ValueError:
    paths = ", ".join(repr(variable.path) for variable in variables[:4])
    return ValueError(
        f"`{name}` matches no variable. Received: {pattern!r}. Paths here look like {paths}."
    )


class Matcher:
    def __init__(self, groups: Any) -> None:
        self.groups = checked_groups(groups)
        self.excluded: list[Any] = []
        self.excluded_names: list[str] = []
        self._shapes: list[list[int]] | None = None
        self._matches: list[Match] = []

    def exclude(self, variables: Sequence[Any], names: Sequence[str]) -> None:
        self.excluded_names = [_checks.pattern("var_names", name) for name in names]
        self.excluded = list(variables)

    def remembered(self, variables: Sequence[Variable]) -> list[Match] | None:
        """The saved outcome, if it is one for variables of these shapes."""
        return self._matches if self._shapes == [list(v.shape) for v in variables] else None

    def remember(self, variables: Sequence[Variable], matches: list[Match]) -> None:
        self._shapes, self._matches = [list(v.shape) for v in variables], matches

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
        excluded = {id(variable) for variable in self.excluded}
        return [
            excluded.isdisjoint(map(id, (variable, *tensors.aliases(variable))))
            and not any(re.search(name, variable.name) for name in self.excluded_names)
            for variable in variables
        ]

    def get_config(self) -> dict[str, Any]:
        config: dict[str, Any] = {"groups": [dict(group) for group in self.groups] or None}
        if self.excluded and self._shapes is None:
            warnings.warn(
                "The `var_list` of `exclude_from_weight_decay` is saved only once the optimizer is "
                "built. Call `optimizer.build(model.trainable_variables)` first.",
                stacklevel=2,
            )
        is_plain = all(match == Match(None, True, False) for match in self._matches)
        if self.excluded_names or not is_plain:
            config["matched"] = {
                "excluded_names": list(self.excluded_names),
                "shapes": self._shapes,
                "outcomes": [[m.group, m.decays, m.is_split] for m in self._matches],
                "patterns": [group["match"] for group in self.groups],
            }
        return config

    def load_config(self, matched: Mapping[str, Any]) -> None:
        self.excluded_names = list(matched["excluded_names"])
        # Someone may have edited the config's groups.
        if matched["shapes"] and list(matched["patterns"]) == [g["match"] for g in self.groups]:
            self._shapes = [list(shape) for shape in matched["shapes"]]
            self._matches = [Match(*outcome) for outcome in matched["outcomes"]]
