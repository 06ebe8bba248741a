"""The base of the dense rules. A subclass declares its arguments, its `slots` and its `update`."""

import dataclasses
from collections.abc import Callable, Mapping, Sequence
from typing import Any

from keras_opt._arguments.declarations import Place, argument, placed
from keras_opt._arguments.matching import Membership
from keras_opt._backend import data_parallel, tensors
from keras_opt._kernels.parameter import Parameter
from keras_opt._kernels.update import Formula
from keras_opt._optimizer.base_rule import PROBE_SHAPE, BaseRule, Case, Storage
from keras_opt._optimizer.optimizer import Optimizer
from keras_opt._state.averaging import Averages
from keras_opt._state.slots import checked_slots
from keras_opt._step import calls
from keras_opt._step.precompute import averages
from keras_opt._trace import ops
from keras_opt._trace.slots import Slot
from keras_opt._trace.trace import Graph, Trace
from keras_opt._trace.tracer import SlotValues, StepInfo, trace, trace_average
from keras_opt._trace.values import Decay, Shape, Value
from keras_opt._types import LearningRate, Tensor, Variable

# All that a rule's file needs.
__all__ = ["LearningRate", "Rule", "Slot", "SlotValues", "StepInfo", "Value", "argument", "ops"]

_STATE_DTYPES = ("float32", "bfloat16", "int8")
# Keys of configs and groups, which a rule's argument may not use as its name.
_TAKEN_NAMES = (
    "format_version",
    "any_combination",
    "matched",
    "match",
    "select",
    "learning_rate_scale",
)


class Rule(BaseRule):
    """The base of a dense rule of your own. Declare its arguments, its `slots` and its `update`.

    `update` is traced, and the trace is compiled into a kernel. Your rule can be wrapped, saved and
    resumed like the built-in ones. docs/writing-a-rule.md explains each part.

        w = update(w, g, s, h)

    >>> class SignSGD(ko.Rule):
    ...     def update(self, w, g, s, h):
    ...         return w - h.rate * (ko.ops.sign(g) + h.decay * w)
    >>> w = keras.Variable([1.0, 2.0])
    >>> SignSGD(0.25).apply([np.array([3.0, -3.0])], [w])
    >>> w.numpy().tolist()
    [0.75, 2.25]

    Args:
        learning_rate: A number, a schedule, or a callable of no arguments.
        weight_decay: The value that `update` gets as `h.decay`, unless a group or
            `exclude_from_weight_decay` overrides it for the variable.
        state_dtype: How the slots that are declared `small` are stored: "float32", "bfloat16" or
            "int8".
        master_weights: Whether to keep float32 master weights for 16-bit variables.
        **kwargs: `groups`, and Keras's own optimizer arguments.

    State:
        The slots that the `slots` method declares.
    """

    _is_row_wise = False

    weight_decay: float = placed(Place.LAST, argument(0.0))
    state_dtype: str = placed(Place.LAST, argument("float32", _STATE_DTYPES, fixed=True))
    master_weights: bool = placed(Place.LAST, argument(True, fixed=True))
    shard_state: bool = placed(Place.KEYWORDS, argument(False, fixed=True))

    # What subclasses supply. They may read their arguments from `self`, and branch on them.

    def slots(self, shape: Shape) -> Mapping[str, Slot]:
        """The state to keep for a variable of this shape, by name."""
        return {}

    def update(self, w: Value, g: Value, s: SlotValues, h: StepInfo) -> Value:
        """Returns the new weights, given weights `w` and gradient `g`. Assign new state to `s`."""
        raise NotImplementedError

    def average(self, w: Value, s: SlotValues) -> Value:
        """Optional. Returns the weights that `averaged()` swaps in, from `w` and the slots `s`."""
        raise NotImplementedError

    def _check_arguments(self) -> None:
        """Raises if the rule's own arguments conflict with one another."""

    # How the base class uses those methods.

    def __init_subclass__(cls, **kwargs: Any) -> None:
        super().__init_subclass__(**kwargs)
        for name in cls._arguments.keys() - Rule._arguments.keys():
            if name in _TAKEN_NAMES or name == "built" or name[0] == "_" or hasattr(Rule, name):
                raise TypeError(
                    f"{cls.__name__} declares the argument `{name}`, but that name is reserved by "
                    "the optimizer base class. Choose another name."
                )
        rate = cls._arguments["learning_rate"]
        if rate != super(cls, cls)._arguments["learning_rate"]:  # its range applies only to numbers
            cls._arguments["learning_rate"] = dataclasses.replace(
                rate, check=lambda name, x: x if callable(x) else rate.check(name, x)
            )
        bases = (base for base in cls.__mro__[1:] if issubclass(base, Rule) and base is not Rule)
        if "update" in vars(cls) and not any(map(_is_built_in, bases)):
            cls._kind = cls.__name__

    def _set_up(self) -> None:
        if type(self).update is Rule.update:
            raise TypeError(
                f"{type(self).__name__} has no formula. Subclass keras_opt.Rule, and define "
                "`update(self, w, g, s, h)` to return the new weights."
            )
        self._check_each_group()
        if type(self).average is not Rule.average:
            self._state.keep_average(self._average_values, when_replaced=self._restart_from_weights)

    def _change_arguments(self, assign: Callable[[Any], None], old: object, new: object) -> None:
        """Also recomputes a shown average, which may depend on the arguments.

        Otherwise the variables would no longer match it, and would look overwritten by the user.
        """
        average = self._state.average
        is_shown = average and average.is_shown()
        BaseRule._change_arguments(self, assign, old, new)
        if average and is_shown:
            average.show_anew()

    def _use_new_arguments(self) -> None:
        self._check_each_group()
        BaseRule._use_new_arguments(self)

    def _check_each_group(self) -> None:
        groups = self._matcher.groups
        rules = [self, *(self._as_seen_by(Membership((k,))) for k in range(len(groups)))]
        # Another group may set what a `Group` leaves unset, so Groups are checked only in the
        # combinations that variables have. A dict sets every option, so it is checked alone.
        alone = [rule for group, rule in zip(groups, rules[1:], strict=True) if "match" in group]
        for rule in (self, *alone, *map(self._as_seen_by, set(self._matcher.memberships))):
            rule._check_arguments()
        inheriting = [self]
        for k, (group, rule) in enumerate(zip(groups, rules[1:], strict=True)):
            if "state_dtype" in group:
                _check_state_dtype(f"groups[{k}]['state_dtype']", [rule])
            else:
                inheriting.append(rule)
        _check_state_dtype("state_dtype", inheriting)

    def _devices(self) -> Any:
        return data_parallel.devices() if self.shard_state else None

    def _storage(self, shape: Shape) -> Storage:
        return Storage(
            checked_slots(self.slots(shape)),
            self.state_dtype,
            has_master=self.master_weights,
            rounds_stochastically=not self.master_weights,
        )

    def _formula(self, shape: Shape, has_decay: bool | Decay) -> Trace:
        return trace(self.update, checked_slots(self.slots(shape)), shape, has_decay)

    def _formulas(self, cases: Sequence[Case]) -> list[Formula]:
        formulas = BaseRule._formulas(self, cases)
        graphs = [formula.graph if isinstance(formula, Trace) else None for formula in formulas]
        if len({len(graph.totals) if graph else 0 for graph in graphs}) > 1:
            raise ValueError(
                f"{self._kind} calls `ops.total` for some groups or shapes and not for others. "
                "Call it outside the `if`, and pass 0 for a variable that should add nothing."
            )
        if len({graph.shared for graph in graphs if graph and graph.shared}) > 1:
            raise ValueError(
                f"{self._kind} has slots that all variables share, but their formula differs "
                "between groups or shapes. Pass the arguments that this formula uses to the "
                "optimizer, and not to a group."
            )
        return formulas

    def _check_variables(self, variables: list[Variable], scaler: Optimizer | None) -> None:
        if self.built:
            return
        trained = [variable for variable in variables if not variable.overwrite_with_gradient]
        pairs = zip(self._memberships(trained), trained, strict=True)
        cases = {(membership, tuple(v.shape)): v for membership, v in pairs}
        self._devices()  # called only for the error that it may raise
        for membership, _ in cases:
            self._as_seen_by(membership)._check_arguments()
        for formula, variable in zip(self._formulas(list(cases)), cases.values(), strict=True):
            if isinstance(formula, Trace) and formula.graph:
                calls.check_shapes(formula.graph, variable)
        for case in cases if self._state.average else ():
            self._average_graph(*case)

    # The weights to evaluate with, for a rule that defines `average`.

    def _average_graph(self, membership: Membership, shape: Shape) -> Graph:
        rule = self._as_seen_by(membership)
        return trace_average(rule.average, rule.slots(shape), shape)

    def _average_values(self) -> Averages:
        assert self._state.average
        steps, weights = tensors.read(self._state["steps"]), self._state.average.training_weights
        counts = tensors.fetch(self._state["steps"])
        values: list[Tensor | None] = [None] * len(counts)
        for case, parameters in self._alike().items():
            if started := [parameter for parameter in parameters if counts[parameter.index]]:
                found = averages(self._average_graph(*case), started, steps, weights)
                for parameter, value in zip(started, found, strict=True):
                    values[parameter.index] = value
        return values

    def _start_afresh(self, parameters: Sequence[Parameter]) -> None:
        BaseRule._start_afresh(self, parameters)
        self._restart_from_weights(parameters)

    def _restart_from_weights(self, parameters: Sequence[Parameter]) -> None:
        for parameter in parameters:
            for slot in _copies_of_weights(parameter):
                tensors.assign(slot, parameter.current())

    def _forget_old_weights(self, kept: dict[int, Tensor]) -> None:
        for parameter in (p for p in self._state.parameters if id(p.variable) in kept):
            for slot in _copies_of_weights(parameter):
                tensors.assign(slot, kept[id(parameter.variable)])


def _copies_of_weights(parameter: Parameter) -> list[Variable]:
    return [stored.values for stored in parameter.slots if stored.slot.start == "weights"]


def _is_built_in(cls: type) -> bool:
    return cls.__module__.partition(".")[0] == "keras_opt"


def _check_state_dtype(name: str, rules: list[Rule]) -> None:
    """Raises if the `state_dtype` that `rules` share has no effect on any of them."""
    slots = (slot for rule in rules for slot in rule._storage(PROBE_SHAPE).slots.values())
    if rules[0].state_dtype != "float32" and not any(slot.small for slot in slots):
        raise ValueError(
            f"With these arguments {rules[0]._kind} has no state that can be stored in fewer bits. "
            f"Received: {name}={rules[0].state_dtype!r}. Leave it out."
        )
