"""The update pass, described so that every path can run it.

An `Update` is what stays the same from step to step, and `StepInputs` is what changes.
"""

import dataclasses
import enum
from collections.abc import Sequence
from typing import NamedTuple, Protocol, TypeAlias

from keras_opt._backend.common import Rows
from keras_opt._kernels.actions import Action
from keras_opt._kernels.formats import NARROW
from keras_opt._kernels.parameter import Parameter
from keras_opt._kernels.row_trace import RowTrace
from keras_opt._kernels.trace import Graph, Trace
from keras_opt._kernels.tracer import trace
from keras_opt._types import Flag, Scalar, Tensor, Variable

Formula: TypeAlias = Trace | RowTrace
Gradient: TypeAlias = Tensor | Rows | None

# The second row of a measurement is that of the gradient times this. It cannot overflow, so it is
# finite exactly when all elements are.
SHRINK = 2.0**-80

# For a pass in which only the wrappers act.
NO_RULE = trace(lambda w, g, s, h: w, {})


class GroupOptions(NamedTuple):
    """What groups and exclusions decide for a variable, apart from its formula."""

    rate_scale: float = 1.0
    decay: float = 0.0


class Copies(NamedTuple):
    """One wrapper's copies of the weights, and the kind of action that it takes on them."""

    action: type[Action]
    by_index: Sequence[tuple[Variable, ...]]


class MasterUse(enum.IntEnum):
    NONE = 0
    CHECKED = 1  # a variable that differs from its rounded master was written from outside
    TRUSTED = 2  # a stock optimizer has just moved the master


class NativeCall(NamedTuple):
    """The arguments of one call of the core that do not change with the step."""

    kernel: str
    program: list[float]
    state: list[Variable]
    gradient_indices: list[int]


@dataclasses.dataclass(eq=False)
class Update:
    """One formula for some variables, followed by the wrappers' actions from the inside out."""

    formula: Formula
    parameters: Sequence[Parameter]
    wrappers: Sequence[Copies] = ()
    groups: Sequence[GroupOptions] = (GroupOptions(),)
    masters: MasterUse = MasterUse.NONE
    clip_value: float | None = None
    rounds_stochastically: bool = False  # 16-bit variables with no master; else to nearest
    may_shrink: bool = False  # whether a factor can be negative: see `StepInputs`

    def __post_init__(self) -> None:
        # The native path keeps here its calls for the usual step, in which all gradients are dense.
        self.native_calls: list[NativeCall] | None = None

    def only(self, parameters: Sequence[Parameter]) -> "Update":
        return dataclasses.replace(self, parameters=parameters)

    @property
    def graph(self) -> Graph | None:
        return self.formula.graph if isinstance(self.formula, Trace) else None

    def sum_passes(self) -> list["Update"]:
        """The read-only passes that come before it."""
        passes = self.graph.sum_passes if self.graph else ()
        return [dataclasses.replace(self, formula=each.trace, wrappers=()) for each in passes]

    def copies_of(self, parameter: Parameter) -> list[Variable]:
        return [copy for wrapper in self.wrappers for copy in wrapper.by_index[parameter.index]]

    def state_of(self, parameter: Parameter) -> list[Variable]:
        """All that the pass may write for `parameter`, in the order in which the core takes it."""
        return [*parameter.weights, *parameter.slot_variables, *self.copies_of(parameter)]

    def rounds_weights_stochastically(self, parameter: Parameter) -> bool:
        return self.rounds_stochastically and parameter.dtype in NARROW and parameter.master is None

    def depends_on_position(self, parameter: Parameter) -> bool:
        """Rounding noise and 8-bit blocks depend on an element's place in the whole variable."""
        has_small_slots = any(slot.is_small for slot in parameter.slots)
        return has_small_slots or self.rounds_weights_stochastically(parameter)


@dataclasses.dataclass(frozen=True)
class StepInputs:
    """A variable with a count in `steps` is updated by its gradient, if it has one.

    With or without one, its master and its 16-bit value are then brought to agree.
    """

    gradients: Sequence[Gradient]  # by the parameter's index
    steps: Tensor  # each variable's count after this update, or 0 if it has no update
    dtype: str  # of the scalars
    rate: Scalar = 0.0
    # What gradients are multiplied by: one for each, or one for all. Clipping can need less than
    # float32 holds, so a negative factor means: times SHRINK, and then times its magnitude.
    factors: Scalar = 1.0
    actions: Sequence[Action] = ()  # one for each of the update's wrappers
    # If given, one flag decides for all: set, every gradient is applied; clear, nothing changes.
    is_update: Flag | None = None
    all_dense: bool = False  # whether each gradient is known to be a dense tensor
    # What the trace wants given: a row of each number, and by the parameter's index its tensors.
    given_numbers: Tensor | None = None
    given_tensors: Sequence[Sequence[Tensor]] = ()
    schedules: Sequence[Scalar] = ()  # the present values of the rule's scheduled arguments
    # If the variables are shards: for each, the position of its first element in the whole.
    offsets: Tensor | None = None


class Passes(Protocol):
    """What each path offers."""

    def prepare(self, updates: Sequence[Update]) -> None:
        """Does ahead of the first step whatever these updates would otherwise do in it."""

    def measure(
        self, parameters: Sequence[Parameter], gradients: Sequence[Gradient], dtype: str
    ) -> Tensor:
        """Two rows: each gradient's sum of squares, and that of the gradient times SHRINK."""

    def sums(self, update: Update, inputs: StepInputs) -> Tensor:
        """A row for each sum of the trace. It has 0 for a variable with no update."""

    def update(self, update: Update, inputs: StepInputs) -> None:
        """Changes the weights, slots and copies in place."""
