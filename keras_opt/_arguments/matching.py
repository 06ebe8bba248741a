"""Decides, once, which groups and which exclusions apply to each variable.

The outcome is saved in the config, because a model's paths can change when it is built again, and
because an exclusion by `var_list` cannot be saved in any other way.
"""

import collections
import json
import re
from collections.abc import Callable, Iterable, Sequence
from typing import Any, NamedTuple

import keras

from keras_opt import _checks
from keras_opt._arguments.groups import Group, group_config, no_match
from keras_opt._arguments.layouts import Layout
from keras_opt._arguments.members import USUAL_NAMES, Index, endings
from keras_opt._backend import tensors
from keras_opt._types import Config, Variable

FROM_LAYERS = "from_layers"  # the option of a group whose layers a matrix rule reads


class Membership(NamedTuple):
    groups: tuple[int, ...] = ()  # the indices of the groups that select the variable
    decays: bool = True
    # What else the rule needs to know of the variable: whether it is a table with a fast and a slow
    # half, or its layout as matrices.
    variant: int | Layout = 0


class _Outcome(NamedTuple):
    """A variable's membership in a config."""

    shape: list[int]
    path: str | None  # None in a config of format 1
    membership: Membership

    def resembles(self, variable: Variable) -> bool:
        """Loading a model can put a prefix before a path, and renumber names such as `dense_1`."""
        paths = (
            re.sub(r"_\d+\b", "", f"/{x}") for x in (self.path or variable.path, variable.path)
        )
        shorter, longer = sorted(paths, key=len)
        return self.shape == list(variable.shape) and longer.endswith(shorter)


class Matcher:
    def __init__(self, variants_of: Callable[[Sequence[Variable]], Sequence[int | Layout]]) -> None:
        self.groups: Sequence[Group] = ()
        self.variants_of = variants_of
        self.variables: Sequence[Variable] = ()  # these two are known from the build on
        self.memberships: list[Membership] = []
        self.saved: list[_Outcome] = []  # kept until a loaded file matches them to variables
        self.is_from_config = False  # then it must open, whichever layers are frozen now
        self._excluded: dict[int, Any] = {}  # by id
        self._excluded_names: list[str] = []

    def options(self, membership: Membership) -> dict[str, Any]:
        """A variable's options, each taken from the first of its groups that sets it."""
        chain = (self.groups[i].options for i in reversed(membership.groups))
        return {name: value for options in chain for name, value in options.items()}

    def layers_to_read(self) -> list[keras.Layer]:
        told = (
            x
            for group in self.groups
            if group.options.get(FROM_LAYERS)
            for x in group.select.objects
        )
        return [each for each in told if isinstance(each, keras.Layer)]

    def exclude(self, variables: Sequence[object], names: Sequence[str]) -> None:
        self._excluded_names = [_checks.pattern("var_names", name) for name in names]
        self._excluded = {id(variable): variable for variable in variables}

    def _decays(self, variable: Variable) -> bool:
        is_listed = any(
            id(each) in self._excluded for each in (variable, *tensors.aliases(variable))
        )
        return not (is_listed or any(re.search(n, variable.name) for n in self._excluded_names))

    def selected(self, variables: Sequence[Variable]) -> list[Membership]:
        """The memberships that the groups give, whatever a config has recorded."""
        index = Index(variables)
        groups: list[list[int]] = [[] for _ in variables]
        for k, group in enumerate(self.groups):
            for own in (groups[i] for i in group.select.among(index)):
                if not (own and self.groups[own[-1]].select.is_exclusive):
                    own.append(k)
        decays = map(self._decays, variables)
        variants = self.variants_of(variables) if variables else ()
        return list(map(Membership, map(tuple, groups), decays, variants))

    def _as_saved(self, outcome: _Outcome, variable: Variable) -> Membership:
        saved = outcome.membership
        return saved._replace(decays=saved.decays and self._decays(variable))

    def _saved_for(self, variables: Sequence[Variable]) -> list[list[_Outcome]]:
        """For each variable, the saved outcomes of its shape and, but for a prefix, its path."""
        index, by_path = Index(variables), collections.defaultdict(set)
        for k, outcome in enumerate(self.saved):
            for ending in endings(outcome.path or ""):
                by_path[ending].add(k)
        found = [set(by_path[path]) for path in index.paths]
        for k, outcome in enumerate(self.saved):
            for i in index.by_ending.get(outcome.path or "", ()):
                found[i].add(k)
        pairs = zip(found, variables, strict=True)
        return [[self.saved[k] for k in ks if self.saved[k].shape == [*v.shape]] for ks, v in pairs]

    def match(self, variables: Sequence[Variable]) -> list[Membership]:
        pairs = list(zip(self.saved, variables, strict=False))
        if len(self.saved) == len(variables) and all(x.resembles(v) for x, v in pairs):
            return [self._as_saved(*pair) for pair in pairs]
        memberships = self.selected(variables)
        for i, outcomes in enumerate(self._saved_for(variables)):
            if len(outcomes) == 1:
                memberships[i] = self._as_saved(outcomes[0], variables[i])
        if variables and not self.saved:  # a partly frozen model must still load
            self._check_patterns(variables, memberships)
        return memberships

    def _check_patterns(self, variables: Sequence[Variable], found: Sequence[Membership]) -> None:
        used, index = {k for each in found for k in each.groups}, Index(variables)
        for k in sorted(set(range(len(self.groups))) - used):
            for pattern in self.groups[k].select.patterns:
                if not index.matching(pattern):
                    raise no_match(f"groups[{k}]", pattern, variables)

    def check_all_apply(self, variables: Sequence[Variable], checks_exclusions: bool) -> None:
        """Raises for a group or an exclusion that a nesting for `variables` would ignore."""
        if self.is_from_config or self.variables or not variables:
            return
        if checks_exclusions:
            self._check_exclusions(variables)
        self._check_groups(variables)

    def _check_exclusions(self, variables: Sequence[Variable]) -> None:
        for name in self._excluded_names:
            # Shared code lists the usual names, whether or not a model has each.
            if not any(re.search(name, x) for x in (*USUAL_NAMES, *(v.name for v in variables))):
                raise ValueError(
                    f"`exclude_from_weight_decay` finds no variable for {name!r}. `var_names` are "
                    "matched against `variable.name`, such as 'bias'. To match a layer or a path, "
                    f"use `groups=[keras_opt.Group({name!r}, weight_decay=0.0)]`."
                )
        is_trainable = any(getattr(x, "trainable", True) for x in self._excluded.values())
        if is_trainable and all(map(self._decays, variables)):
            raise ValueError(
                "`exclude_from_weight_decay` has none of the optimizer's variables in its "
                "`var_list`. Pass those of the model that it trains."
            )

    def _check_groups(self, variables: Sequence[Variable]) -> None:
        selecting, acting = set[int](), set[int]()
        for membership in set(self.selected(variables)):
            options = self.options(membership).items()
            selecting.update(membership.groups)
            acting.update(k for k in membership.groups if _agree(self.groups[k], options))
        for k in sorted(set(range(len(self.groups))) - acting):
            select = self.groups[k].select
            if k in selecting and not select.is_for_biases:
                raise ValueError(
                    f"`groups[{k}]` can never apply: earlier groups set its options for all its "
                    "variables. Move it up."
                )
            if k not in selecting and select.expects_variables():
                raise no_match(f"groups[{k}]", select, variables)

    def correct(self, positions: Sequence[int | None]) -> None:
        """Reassigns the config's outcomes, now that a file gives each variable's saved index."""
        anew, by_path = self.selected(self.variables), self._saved_for(self.variables)
        built = list(self.memberships)
        for i, (variable, k) in enumerate(zip(self.variables, positions, strict=False)):
            if k is not None and k < len(self.saved) and self.saved[k].shape == [*variable.shape]:
                self.memberships[i] = self._as_saved(self.saved[k], variable)
            elif not by_path[i]:
                self.memberships[i] = anew[i]
            if isinstance(layout := built[i].variant, Layout):  # its slots are made for that one
                self.memberships[i] = self.memberships[i]._replace(variant=layout)
        self.saved = []

    def regroup(self, groups: Sequence[Group]) -> None:
        """Takes new groups. Variables stay in theirs if only the options have changed."""
        has_same_members = [x.select for x in groups] == [x.select for x in self.groups]
        self.groups = groups
        if not has_same_members:
            self.saved, pairs = (
                [],
                zip(self.memberships, self.selected(self.variables), strict=True),
            )
            self.memberships = [old._replace(groups=new.groups) for old, new in pairs]
            if self.variables:
                self._check_patterns(self.variables, self.memberships)

    def get_config(self, is_built: bool, expected: Sequence[Variable]) -> Config:
        """`expected` are the variables of its model, if it has one and is not built."""
        variables, memberships = self.variables, self.memberships
        if not (is_built or self.saved):
            if not expected and any(group.select.needs_variables() for group in self.groups):
                raise ValueError(
                    "A Group of a function, or of a layer that is not built, can be saved only "
                    "with the variables. Call `optimizer.build(model.trainable_variables)` first."
                )
            # A config can hold neither variables nor layers, so it holds what they come to.
            named = [x for x in self._excluded.values() if hasattr(x, "path")]
            named += [v for x in self.layers_to_read() for v in x.trainable_weights]
            variables = expected or [*{id(variable): variable for variable in named}.values()]
            memberships = self.selected(variables) if self._excluded or named else []
        config: Config = {"groups": [group_config(x, variables) for x in self.groups] or None}
        pairs = zip(variables, memberships, strict=False)
        outcomes = [_Outcome([*v.shape], v.path, m) for v, m in pairs] or self.saved
        is_special = (self.groups or each.membership != Membership() for each in outcomes)
        if self._excluded_names or any(is_special):
            config["matched"] = {
                "excluded_names": list(self._excluded_names),
                "shapes": [each.shape for each in outcomes] or None,
                "outcomes": [_as_list(each.membership) for each in outcomes],
                "patterns": [[*group.select.patterns] for group in self.groups],
            }
            if any(each.path for each in outcomes):
                config["matched"]["paths"] = [each.path for each in outcomes]
        return config

    def load_config(self, matched: Config) -> None:
        self._excluded_names = list(matched["excluded_names"])
        patterns = [[x] if isinstance(x, str) else [*x] for x in matched["patterns"]]
        # Someone may have edited the config's groups.
        if matched["shapes"] and patterns == [[*x.select.patterns] for x in self.groups]:
            paths = matched.get("paths") or [None] * len(matched["shapes"])
            rows = zip(matched["shapes"], paths, matched["outcomes"], strict=True)
            self.saved = [_Outcome([*shape], path, _from_list(m, shape)) for shape, path, m in rows]


def _agree(group: Group, options: Iterable[tuple[str, object]]) -> bool:
    """Whether any of the group's options has its way."""
    return any(name in group.options and group.options[name] == x for name, x in options)


def _as_list(membership: Membership) -> list[object]:
    """The config form of a membership. Its groups are None, a single index, or a list."""
    groups, decays, variant = membership
    plain = json.loads(json.dumps(variant))  # lists in place of tuples
    return [[*groups] if len(groups) > 1 else next(iter(groups), None), decays, plain]


def _from_list(saved: Sequence[Any], shape: list[int]) -> Membership:
    groups, decays, variant = saved
    listed = () if groups is None else (groups,) if isinstance(groups, int) else tuple(groups)
    is_layout = isinstance(variant, list | tuple)
    return Membership(listed, decays, Layout.from_saved(variant, shape) if is_layout else variant)
