"""Decides, once, which group and which exclusions apply to each variable.

The outcome is saved in the config, because a model's paths can change when it is built again, and
because an exclusion by `var_list` cannot be saved in any other way.
"""

import re
import warnings
from collections.abc import Sequence
from typing import NamedTuple

from keras_opt import _checks
from keras_opt._backend import tensors
from keras_opt._base.groups import Group, no_match
from keras_opt._types import Config, Variable


class Membership(NamedTuple):
    group: int | None = None
    decays: bool = True
    # What the rule makes of the variable's path and shape: whether it is a table with two halves,
    # or how Muon folds it.
    kind: int = 0


class _Outcome(NamedTuple):
    shape: list[int]
    path: str | None  # format 1 has none
    membership: Membership

    def is_for(self, variable: Variable, ignoring_numbers: bool = False) -> bool:
        """Loading a model can put a prefix before a path, and renumber names such as `dense_1`."""
        if self.shape != list(variable.shape) or self.path is None:
            return self.shape == list(variable.shape) and ignoring_numbers
        paths = [f"/{path}" for path in (self.path, variable.path)]
        shorter, longer = sorted(
            (re.sub(r"_\d+\b", "", path) if ignoring_numbers else path for path in paths), key=len
        )
        return longer.endswith(shorter)


class Matcher:
    def __init__(self, groups: list[Group]) -> None:
        self.groups = groups
        self._outcomes: list[_Outcome] = []  # of the variables, once they are known
        self._from_config: list[_Outcome] = []  # until a file has shown whose they are
        self._excluded: list[object] = []
        self._excluded_names: list[str] = []

    @property
    def memberships(self) -> list[Membership]:
        return [outcome.membership for outcome in self._outcomes]

    @property
    def has_saved_outcomes(self) -> bool:
        return bool(self._from_config)

    def exclude(self, variables: Sequence[object], names: Sequence[str]) -> None:
        self._excluded_names = [_checks.pattern("var_names", name) for name in names]
        self._excluded = list(variables)

    def excludes_in_vain(self, variables: Sequence[Variable]) -> bool:
        has_exclusions = self._excluded or self._excluded_names
        return bool(has_exclusions) and all(map(self._decays, variables))

    def _decays(self, variable: Variable) -> bool:
        names = {id(each) for each in (variable, *tensors.aliases(variable))}
        is_listed = any(id(excluded) in names for excluded in self._excluded)
        return not (is_listed or any(re.search(n, variable.name) for n in self._excluded_names))

    def _by_path(self, variable: Variable, kind: int) -> Membership:
        matching = (i for i, g in enumerate(self.groups) if re.search(g["match"], variable.path))
        return Membership(next(matching, None), self._decays(variable), kind)

    def _as_saved(self, outcome: _Outcome, variable: Variable) -> Membership:
        saved = outcome.membership
        return saved._replace(decays=saved.decays and self._decays(variable))

    def match(self, variables: Sequence[Variable], kinds: Sequence[int]) -> list[Membership]:
        saved = self._from_config
        if len(saved) == len(variables) and all(
            outcome.is_for(variable, ignoring_numbers=True)
            for outcome, variable in zip(saved, variables, strict=True)
        ):
            return [self._as_saved(*pair) for pair in zip(saved, variables, strict=True)]

        memberships = []
        for variable, kind in zip(variables, kinds, strict=True):
            own = [outcome for outcome in saved if outcome.is_for(variable)]
            is_known = len(own) == 1
            memberships.append(
                self._as_saved(own[0], variable) if is_known else self._by_path(variable, kind)
            )
        for i, group in enumerate(self.groups if variables else ()):
            is_used = any(membership.group == i for membership in memberships)
            if not is_used and not any(re.search(group["match"], v.path) for v in variables):
                error = no_match(f"groups[{i}]", group["match"], variables)
                if not saved:
                    raise error
                warnings.warn(str(error), stacklevel=2)  # a model that was frozen in part must load
        return memberships

    def remember(self, variables: Sequence[Variable], memberships: Sequence[Membership]) -> None:
        pairs = zip(variables, memberships, strict=True)
        self._outcomes = [_Outcome(list(v.shape), v.path, membership) for v, membership in pairs]

    def correct(
        self, variables: Sequence[Variable], places: Sequence[int | None], kinds: Sequence[int]
    ) -> None:
        """The file that came with the config has shown where each variable stood in it."""
        saved, self._from_config, memberships = self._from_config, [], []
        for i, (variable, place) in enumerate(zip(variables, places, strict=True)):
            if place is not None and place < len(saved) and saved[place].shape == [*variable.shape]:
                memberships.append(self._as_saved(saved[place], variable))
            elif any(outcome.is_for(variable) for outcome in saved):
                memberships.append(self._outcomes[i].membership)
            else:
                memberships.append(self._by_path(variable, kinds[i]))
        self.remember(variables, memberships)

    def get_config(self, is_built: bool) -> Config:
        config: Config = {"groups": [dict(group) for group in self.groups] or None}
        outcomes = self._outcomes if is_built else self._from_config
        if self._excluded and not is_built:
            warnings.warn(
                "The `var_list` of `exclude_from_weight_decay` is saved only once the optimizer is "
                "built. Call `optimizer.build(model.trainable_variables)` first.",
                stacklevel=2,
            )
        is_special = (self.groups or each.membership != Membership() for each in outcomes)
        if self._excluded_names or any(is_special):
            config["matched"] = {
                "excluded_names": list(self._excluded_names),
                "shapes": [each.shape for each in outcomes] or None,
                "outcomes": [list(each.membership) for each in outcomes],
                "patterns": [group["match"] for group in self.groups],
            }
            if any(each.path for each in outcomes):
                config["matched"]["paths"] = [each.path for each in outcomes]
        return config

    def load_config(self, matched: Config) -> None:
        self._excluded_names = list(matched["excluded_names"])
        # Someone may have edited the config's groups.
        if matched["shapes"] and list(matched["patterns"]) == [g["match"] for g in self.groups]:
            paths = matched.get("paths") or [None] * len(matched["shapes"])
            rows = zip(matched["shapes"], paths, matched["outcomes"], strict=True)
            self._from_config = [
                _Outcome([*shape], path, Membership(*m)) for shape, path, m in rows
            ]

    def replace_groups(self, groups: list[Group]) -> None:
        if [group["match"] for group in groups] != [group["match"] for group in self.groups]:
            self._from_config = []
        self.groups = groups
