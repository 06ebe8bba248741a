"""The base of the dense rules. A subclass declares its arguments, its `slots` and its `update`."""

import dataclasses
from collections.abc import Mapping
from typing import Any

from keras_opt._arguments.declarations import argument, in_kwargs, keyword_only
from keras_opt._arguments.matching import Membership
from keras_opt._backend import data_parallel, tensors
from keras_opt._optimizer.base_rule import PROBE_SHAPE, BaseRule, Storage
from keras_opt._optimizer.configurable import BUILT_IN
from keras_opt._state.averaging import Averages
from keras_opt._state.slots import checked_slots
from keras_opt._state.state import State
from keras_opt._step import calls
from keras_opt._step.precompute import averages
from keras_opt._trace.slots import Slot
from keras_opt._trace.trace import Graph, Trace
from keras_opt._trace.tracer import SlotValues, StepInfo, trace, trace_average
from keras_opt._trace.values import Decay, Shape, Source, Value
from keras_opt._types import Tensor, Variable

_STATE_DTYPES = ("float32", "bfloat16", "int8")
# Keys of configs and groups, which a rule's argument may not use as its name.
_TAKEN_NAMES = ("format_version", "matched", "match", "select", "learning_rate_scale", "built")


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

    weight_decay: float = keyword_only(argument(0.0))
    state_dtype: str = keyword_only(argument("float32", _STATE_DTYPES, fixed=True))
    master_weights: bool = keyword_only(argument(True, fixed=True))
    shard_state: bool = in_kwargs(argument(False, fixed=True))
    release_gradients: bool = in_kwargs(argument(False))
    accumulation_dtype: str = in_kwargs(argument("float32", _STATE_DTYPES[:2], fixed=True))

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
        if "average" in vars(cls) and "use_average" not in {*vars(cls), *cls._arguments}:
            cls.use_average = in_kwargs(argument(True))
        super().__init_subclass__(**kwargs)
        for name in cls._arguments.keys() - Rule._arguments.keys():
            if name in _TAKEN_NAMES or name[0] == "_" or hasattr(Rule, name):
                raise TypeError(
                    f"{cls.__name__} declares the argument `{name}`, but that name is reserved by "
                    "the optimizer base class. Choose another name."
                )
        rate = cls._arguments["learning_rate"]
        if rate != super(cls, cls)._arguments["learning_rate"]:  # its range applies only to numbers
            cls._arguments["learning_rate"] = dataclasses.replace(
                rate, check=lambda name, x: x if callable(x) else rate.check(name, x)
            )
        if "update" in vars(cls) and not issubclass(cls, tuple(BUILT_IN.values())):
            cls._kind = cls.__name__

    def _declare_state(self) -> None:
        if type(self).update is Rule.update:
            raise TypeError(
                f"{type(self).__name__} has no formula. Subclass keras_opt.Rule, and define "
                "`update(self, w, g, s, h)` to return the new weights."
            )
        if type(self).average is not Rule.average:
            self._state.keep_average(self._average_values)

    def _check_combination(self) -> None:
        BaseRule._check_combination(self)
        if self.accumulation_dtype != "float32" and not self.gradient_accumulation_steps:
            raise ValueError("`accumulation_dtype` needs `gradient_accumulation_steps`.")
        # Another group may set what one leaves unset, so only the variables' combinations count.
        for membership in {Membership(), *self._matcher.memberships}:
            self._as_seen_by(membership)._check_arguments()
        rules = [self._as_seen_by(Membership((k,))) for k in range(len(self._matcher.groups))]
        for k, rule in enumerate(rules):
            if "state_dtype" in rule._group:
                _check_state_dtype(f"groups[{k}]['state_dtype']", [rule])
        inheriting = [rule for rule in rules if "state_dtype" not in rule._group]
        _check_state_dtype("state_dtype", [self, *inheriting])
        if type(self).average is not Rule.average and self._schedules.indices:
            for rule in (self._as_seen_by(Membership()), *rules):
                rule._check_average_is_constant()

    def _check_average_is_constant(self) -> None:
        graph = trace_average(self.average, self.slots(PROBE_SHAPE), PROBE_SHAPE)
        read = {term.detail for term in graph.terms if term.op is Source.SCHEDULE}
        for name in self._arguments:
            if isinstance(value := vars(self).get(name), Decay) and value.detail in read:
                raise ValueError(
                    f"`{name}` must be a number, because the average is recovered from the weights "
                    "with it. Received: a schedule."
                )

    def _storage(self, shape: Shape) -> Storage:
        return Storage(
            checked_slots(self.slots(shape)),
            self.state_dtype,
            has_master=self.master_weights,
            rounds_stochastically=not self.master_weights,
        )

    def _formula(self, shape: Shape, has_decay: bool | Decay) -> Trace:
        return trace(self.update, checked_slots(self.slots(shape)), shape, has_decay)

    def _check_variables(self, variables: list[Variable], scaler: State | None) -> None:
        if self.built:
            return
        trained = [variable for variable in variables if not variable.overwrite_with_gradient]
        cases = dict(zip(self._cases(trained), trained, strict=True))
        if self.shard_state:
            data_parallel.devices()  # raises on a backend that cannot shard
        for case in cases:
            self._as_seen_by(case[0])._check_arguments()
            if self._state.average:
                self._average_graph(*case)
        for formula, variable in zip(self._formulas(list(cases)), cases.values(), strict=True):
            if isinstance(formula, Trace) and formula.graph:
                calls.check_shapes(formula.graph, variable)

    # The weights to evaluate with, for a rule that defines `average`.

    def _average_graph(self, membership: Membership, shape: Shape) -> Graph:
        rule = self._as_seen_by(membership)
        return trace_average(rule.average, rule.slots(shape), shape)

    def _average_values(self) -> Averages:
        state, values = self._state, dict[int, Tensor]()
        assert state.average
        steps, started = tensors.read(state["steps"]), set(map(id, state.started()))
        for case, alike in self._alike().items():
            if own := [parameter for parameter in alike if id(parameter) in started]:
                graph, weights = self._average_graph(*case), state.average.training_weights
                found = averages(graph, own, steps, weights)
                values.update(zip((id(p.variable) for p in own), found, strict=True))
        return values


def _check_state_dtype(name: str, rules: list[Rule]) -> None:
    """Raises if the `state_dtype` that `rules` share has no effect on any of them."""
    slots = (slot for rule in rules for slot in rule._storage(PROBE_SHAPE).slots.values())
    if rules[0].state_dtype != "float32" and not any(slot.small for slot in slots):
        raise ValueError(
            f"With these arguments {rules[0]._state.kind} has no state that can be stored in "
            f"fewer bits. Received: {name}={rules[0].state_dtype!r}. Leave it out."
        )
