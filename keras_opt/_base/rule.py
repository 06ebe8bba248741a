"""The base of the dense rules. A subclass declares its arguments, its `slots` and its `update`."""

from collections.abc import Mapping

from keras_opt._base.arguments import Check, Place, argument
from keras_opt._base.base_rule import BaseRule, Storage
from keras_opt._kernels import ops
from keras_opt._kernels.slots import Slot
from keras_opt._kernels.trace import SlotValues, StepInfo, Trace, trace
from keras_opt._kernels.values import Value
from keras_opt._types import LearningRate

# All that a rule's file needs.
__all__ = ["LearningRate", "Rule", "Slot", "SlotValues", "StepInfo", "Value", "argument", "ops"]

_STATE_DTYPES = ("float32", "bfloat16", "int8")

# A file's entries are named <slot>_<i>, and these names are taken.
_RESERVED_NAMES = ("master", "ema", "sum", "touches", "peak", "parked")


class Rule(BaseRule):
    """A rule that moves each element by a formula of that element's weight, gradient and slots.

    `update` is traced, and every path runs that trace.
    """

    _is_row_wise = False

    weight_decay: float = argument(0.0, place=Place.LAST)
    state_dtype: str = argument("float32", _STATE_DTYPES, fixed=True, place=Place.LAST)
    master_weights: bool = argument(True, fixed=True, place=Place.LAST)

    # What subclasses supply. They may read their arguments from `self`, and branch on them.

    def slots(self, shape: tuple[int, ...]) -> Mapping[str, Slot]:
        """The state to keep for a variable of this shape, by name."""
        return {}

    def update(self, w: Value, g: Value, s: SlotValues, h: StepInfo) -> Value:
        """The new weights from the weights `w` and their gradient `g`. It assigns to the slots."""
        raise NotImplementedError

    def _check_arguments(self) -> None:
        """Raises if the rule's own arguments do not go together."""

    # What the base makes of that.

    def _set_up(self) -> None:
        self._check_each_group()

    def _use_new_arguments(self) -> None:
        self._check_each_group()
        BaseRule._use_new_arguments(self)

    def _check_each_group(self) -> None:
        """Raises what tracing would, so that a refused build leaves no state behind."""
        groups = self._matcher.groups
        rules = [self, *map(self._for_group, range(len(groups)))]
        for rule in rules:
            rule._check_arguments()
            rule._formula((), has_decay=True)
        inheriting = [self]
        for k, (group, rule) in enumerate(zip(groups, rules[1:], strict=True)):
            if "state_dtype" in group:
                _check_state_dtype(f"groups[{k}]['state_dtype']", [rule])
            else:
                inheriting.append(rule)
        _check_state_dtype("state_dtype", inheriting)

    def _group_options(self) -> dict[str, Check]:
        own = {
            name: declared.check
            for name, declared in self._arguments.items()
            if declared.place != Place.KEYWORDS and name != "learning_rate"
        }
        return own | BaseRule._group_options(self)

    def _storage(self, shape: tuple[int, ...]) -> Storage:
        return Storage(
            self.slots(shape),
            self.state_dtype,
            has_master=self.master_weights,
            rounds_stochastically=not self.master_weights,
        )

    def _formula(self, shape: tuple[int, ...], has_decay: bool) -> Trace:
        slots = self.slots(shape)
        for name in slots:
            if name in _RESERVED_NAMES or name.endswith("_tops"):
                raise ValueError(f"Saved files use the name '{name}'. Give that slot another.")
        return trace(self.update, slots, shape, has_decay)


def _check_state_dtype(name: str, rules: list[Rule]) -> None:
    """`rules` share this `state_dtype`, which must make a difference to one of them."""
    has_small_slot = any(slot.small for rule in rules for slot in rule.slots(()).values())
    if rules[0].state_dtype != "float32" and not has_small_slot:
        raise ValueError(
            f"With these arguments {rules[0]._kind} has no state that can be stored in fewer bits. "
            f"Received: {name}={rules[0].state_dtype!r}. Leave it out."
        )
