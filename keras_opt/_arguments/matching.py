"""Decides, once, which groups and which exclusions apply to each variable.

The outcome is saved in the config, because a model's paths can change when it is built again, and
because an exclusion by `var_list` cannot be saved in any other way.
"""

import re
import warnings
from collections.abc import Sequence
from typing import NamedTuple

from keras_opt import _checks
from keras_opt._arguments.groups import Options, no_match, options_of
from keras_opt._arguments.members import Selector
from keras_opt._arguments.schedules import serialized
from keras_opt._backend import tensors
from keras_opt._types import Config, Variable


class Membership(NamedTuple):
    # The indices of the groups that select the variable. The list ends at the first group given as
    # a dict, because a dict sets every option.
    groups: tuple[int, ...] = ()
    decays: bool = True
    # A code that the rule derives from the variable's path and shape: whether it is a table with a
    # fast and a slow half, or how Muon reshapes it into a matrix.
    kind: int = 0


class _Outcome(NamedTuple):
    shape: list[int]
    path: str | None  # None in a config of format 1
    membership: Membership

    def is_for(self, variable: Variable, ignoring_numbers: bool = False) -> bool:
        """Whether this outcome was saved for `variable`, judging by shape and path.

        Loading a model can put a prefix before a path, and renumber names such as `dense_1`.
        """
        if self.shape != list(variable.shape) or self.path is None:
            return self.shape == list(variable.shape) and ignoring_numbers
        paths = [f"/{path}" for path in (self.path, variable.path)]
        shorter, longer = sorted(
            (re.sub(r"_\d+\b", "", path) if ignoring_numbers else path for path in paths), key=len
        )
        return longer.endswith(shorter)


class Matcher:
    def __init__(self, groups: list[Options]) -> None:
        self.groups = groups
        self._variables: Sequence[Variable] = ()
        self._outcomes: list[_Outcome] = []  # one for each variable, once they are known
        self._from_config: list[_Outcome] = []  # kept until a loaded file matches them to variables
        self._excluded: list[object] = []
        self._excluded_names: list[str] = []

    @property
    def memberships(self) -> list[Membership]:
        return [outcome.membership for outcome in self._outcomes]

    @property
    def has_saved_outcomes(self) -> bool:
        return bool(self._from_config)

    def options(self, membership: Membership) -> Options:
        """A variable's options, each taken from the first of its groups that sets it."""
        chain = (options_of(self.groups[i]) for i in reversed(membership.groups))
        return {name: value for options in chain for name, value in options.items()}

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

    def selected(self, variables: Sequence[Variable], kinds: Sequence[int]) -> list[Membership]:
        picks = [_selector_of(group).picks(variables) for group in self.groups]
        memberships = []
        for k, (variable, kind) in enumerate(zip(variables, kinds, strict=True)):
            own = [i for i, picked in enumerate(picks) if picked[k]]
            last = next((i for i in own if "match" in self.groups[i]), len(picks))
            groups = tuple(i for i in own if i <= last)
            memberships.append(Membership(groups, self._decays(variable), kind))
        return memberships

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

        memberships = self.selected(variables, kinds)
        for i, variable in enumerate(variables):
            if len(own := [outcome for outcome in saved if outcome.is_for(variable)]) == 1:
                memberships[i] = self._as_saved(own[0], variable)
        for i, group in enumerate(self.groups if variables else ()):
            is_used = any(i in membership.groups for membership in memberships)
            for pattern in _selector_of(group).patterns if not is_used else ():
                if not any(re.search(pattern, variable.path) for variable in variables):
                    error = no_match(f"groups[{i}]", pattern, variables)
                    if not saved:
                        raise error
                    warnings.warn(str(error), stacklevel=2)  # a partly frozen model must still load
        return memberships

    def warn_of_idle_groups(self) -> None:
        distinct = list(dict.fromkeys(self.memberships))
        for i, group in enumerate(self.groups if distinct and not self._from_config else ()):
            earlier = [each.groups[: each.groups.index(i)] for each in distinct if i in each.groups]
            taken = [self.options(Membership(groups)).keys() for groups in earlier]
            if any("match" in group or options_of(group).keys() - names for names in taken):
                continue
            reason = "it selects no variable that the optimizer trains. Are its layers frozen?"
            if any(_selector_of(group).picks(self._variables)):
                reason = (
                    "earlier groups already set its options for every variable that it selects. A "
                    "group given as a dict counts as setting every option. Move this group to the "
                    "front, or write the earlier ones as keras_opt.Group."
                )
            warnings.warn(f"`groups[{i}]` can never apply: {reason}", stacklevel=2)

    def remember(self, variables: Sequence[Variable], memberships: Sequence[Membership]) -> None:
        self._variables = variables
        pairs = zip(variables, memberships, strict=True)
        self._outcomes = [_Outcome(list(v.shape), v.path, membership) for v, membership in pairs]

    def correct(
        self, variables: Sequence[Variable], places: Sequence[int | None], kinds: Sequence[int]
    ) -> None:
        """Reassigns the config's outcomes, now that a file gives each variable's saved index."""
        saved, self._from_config, memberships = self._from_config, [], []
        anew = self.selected(variables, kinds)
        for i, (variable, place) in enumerate(zip(variables, places, strict=True)):
            if place is not None and place < len(saved) and saved[place].shape == [*variable.shape]:
                memberships.append(self._as_saved(saved[place], variable))
            elif any(outcome.is_for(variable) for outcome in saved):
                memberships.append(self._outcomes[i].membership)
            else:
                memberships.append(anew[i])
        self.remember(variables, memberships)

    def get_config(self, is_built: bool) -> Config:
        config: Config = {"groups": [self._config_of(group) for group in self.groups] or None}
        outcomes = self._outcomes if is_built else self._from_config
        is_early = self._excluded or any(_selector_of(g).needs_variables() for g in self.groups)
        if is_early and not is_built:
            what = "The `var_list` of `exclude_from_weight_decay`" if self._excluded else "A Group"
            warnings.warn(
                f"{what} is saved only once the optimizer is built. "
                "Call `optimizer.build(model.trainable_variables)` first.",
                stacklevel=2,
            )
        is_special = (self.groups or each.membership != Membership() for each in outcomes)
        if self._excluded_names or any(is_special):
            config["matched"] = {
                "excluded_names": list(self._excluded_names),
                "shapes": [each.shape for each in outcomes] or None,
                "outcomes": [_as_list(each.membership) for each in outcomes],
                "patterns": _patterns(self.groups),
            }
            if any(each.path for each in outcomes):
                config["matched"]["paths"] = [each.path for each in outcomes]
        return config

    def _config_of(self, group: Options) -> Config:
        selects = {"select": group["select"].config(self._variables)} if "select" in group else {}
        return {name: serialized(value) for name, value in group.items()} | selects

    def load_config(self, matched: Config) -> None:
        self._excluded_names = list(matched["excluded_names"])
        # Someone may have edited the config's groups.
        if matched["shapes"] and list(matched["patterns"]) == _patterns(self.groups):
            paths = matched.get("paths") or [None] * len(matched["shapes"])
            rows = zip(matched["shapes"], paths, matched["outcomes"], strict=True)
            self._from_config = [
                _Outcome([*shape], path, _from_list(*m)) for shape, path, m in rows
            ]

    def replace_groups(self, groups: list[Options]) -> None:
        if _patterns(groups) != _patterns(self.groups):
            self._from_config = []
        self.groups = groups


def _selector_of(group: Options) -> Selector:
    return group["select"] if "select" in group else Selector([group["match"]])


def _patterns(groups: Sequence[Options]) -> list[str | list[str]]:
    """The groups' patterns. They are saved with the outcomes, to detect edits to the config."""
    return [group["match"] if "match" in group else [*group["select"].patterns] for group in groups]


def _as_list(membership: Membership) -> list[object]:
    """The config form of a membership. Its groups are None, a single index, or a list."""
    groups, decays, kind = membership
    return [[*groups] if len(groups) > 1 else next(iter(groups), None), decays, kind]


def _from_list(groups: int | list[int] | None, decays: bool, kind: int) -> Membership:
    listed = () if groups is None else (groups,) if isinstance(groups, int) else tuple(groups)
    return Membership(listed, decays, kind)
