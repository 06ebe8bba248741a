"""The description of an update pass, which every path takes as its input.

An `Update` holds what stays the same from step to step, and `StepInputs` holds what changes.
"""

import dataclasses
import enum
import functools
from collections.abc import Sequence
from typing import NamedTuple, Protocol, TypeAlias

from keras_opt._backend.sparse_rows import Gradient
from keras_opt._kernels.actions import Action
from keras_opt._kernels.formats import NARROW
from keras_opt._kernels.parameter import Parameter
from keras_opt._trace.row_trace import RowTrace
from keras_opt._trace.trace import Graph, Trace
from keras_opt._trace.tracer import trace
from keras_opt._types import Flag, Scalar, Tensor, Variable

Formula: TypeAlias = Trace | RowTrace

# `measure` also sums the squares of the gradient times this factor. That sum cannot overflow, so it
# is finite exactly when all elements are.
SHRINK = 2.0**-80

# For a pass in which only the wrappers act.
NO_RULE = trace(lambda w, g, s, h: w, {})


class GroupOptions(NamedTuple):
    """A variable's rate scale and weight decay, as set by groups and exclusions."""

    rate_scale: float = 1.0
    decay: float = 0.0


class Copies(NamedTuple):
    """One wrapper's copies of the weights, and the kind of action that it takes on them."""

    action: type[Action]
    by_index: Sequence[tuple[Variable, ...]]


class MasterUse(enum.IntEnum):
    NONE = 0
    CHECKED = 1  # use the master, except where the variable was assigned from outside
    TRUSTED = 2  # use the master as is: a stock optimizer has just updated it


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
    rounds_stochastically: bool = False  # applies to 16-bit variables with no master
    may_shrink: bool = False  # whether a factor can be negative: see `StepInputs`

    def __post_init__(self) -> None:
        # The native path keeps its calls here: those for dense gradients, and the last others with
        # their gradients' forms.
        self.native_calls: list[NativeCall] | None = None
        self.last_calls: tuple[object, list[NativeCall]] = None, []

    @property
    def indices(self) -> list[int]:
        return [parameter.index for parameter in self.parameters]

    def only(self, parameters: Sequence[Parameter]) -> "Update":
        return dataclasses.replace(self, parameters=parameters)

    @property
    def graph(self) -> Graph | None:
        return self.formula.graph if isinstance(self.formula, Trace) else None

    @functools.cached_property
    def sum_passes(self) -> list["Update"]:
        """The read-only passes that compute the sums which this update needs."""
        passes = self.graph.sum_passes if self.graph else ()
        return [dataclasses.replace(self, formula=each.trace, wrappers=()) for each in passes]

    @functools.cached_property
    def table_passes(self) -> list["Update"]:
        """The read-only passes for the graph's `table_passes`."""
        passes = self.graph.table_passes if self.graph else ()
        return [dataclasses.replace(self, formula=each.trace, wrappers=()) for each in passes]

    def copies_of(self, parameter: Parameter) -> list[Variable]:
        return [copy for wrapper in self.wrappers for copy in wrapper.by_index[parameter.index]]

    def state_of(self, parameter: Parameter) -> list[Variable]:
        """The variables that the pass may write for `parameter`, in the order the core expects."""
        return [*parameter.weights, *parameter.slot_variables, *self.copies_of(parameter)]

    def rounds_weights_stochastically(self, parameter: Parameter) -> bool:
        return self.rounds_stochastically and parameter.dtype in NARROW and parameter.master is None

    def depends_on_position(self, parameter: Parameter) -> bool:
        """Whether results depend on element positions, through rounding noise or 8-bit blocks."""
        has_small_slots = any(slot.is_small for slot in parameter.slots)
        return has_small_slots or self.rounds_weights_stochastically(parameter)


@dataclasses.dataclass(frozen=True)
class StepInputs:
    """The inputs of an update pass that change from step to step.

    A variable is updated if it has a gradient and its entry in `steps` is not 0. If the entry is
    not 0, its master and its 16-bit value are synchronized even without a gradient.
    """

    gradients: Sequence[Gradient]  # by the parameter's index
    steps: Tensor  # each variable's count after this update, or 0 if it has no update
    dtype: str  # of the scalars
    rate: Scalar = 0.0
    # The factors that scale the gradients: one per variable, or one for all. Clipping can need a
    # factor too small for float32, so a negative factor `f` stands for `SHRINK * -f`.
    factors: Scalar = 1.0
    actions: Sequence[Action] = ()  # one for each of the update's wrappers
    # An optional flag for all variables: if true every gradient is applied, else nothing changes.
    is_update: Flag | None = None
    all_dense: bool = False  # whether each gradient is known to be a dense tensor
    # Precomputed values: a row for each number, and tensors by parameter index.
    precomputed_numbers: Tensor | None = None
    precomputed_tensors: Sequence[Sequence[Tensor]] = ()
    schedules: Sequence[Scalar] = ()  # the present values of the rule's scheduled arguments
    # If the variables are shards: for each, the position of its first element in the whole.
    offsets: Tensor | None = None

    def precomputed_for(self, parameter: Parameter) -> Sequence[Tensor]:
        return self.precomputed_tensors[parameter.index] if self.precomputed_tensors else ()


class Passes(Protocol):
    """The interface that each path implements."""

    def prepare(self, updates: Sequence[Update]) -> None:
        """Compiles and encodes what these updates need, so that the first step does not."""

    def measure(
        self, parameters: Sequence[Parameter], gradients: Sequence[Gradient], dtype: str
    ) -> Tensor:
        """Two rows: each gradient's sum of squares, and that of the gradient times SHRINK."""

    def sums(self, update: Update, inputs: StepInputs) -> Tensor:
        """One row per sum of the trace, one column per variable. A variable not updated has 0."""

    def update(self, update: Update, inputs: StepInputs) -> None:
        """Changes the weights, slots and copies in place."""


class TabulatingPasses(Passes, Protocol):
    """What the core offers on a CPU. On other paths the framework's own kernels do this."""

    def tabulate(self, update: Update, inputs: StepInputs, matrix: tuple[int, ...]) -> Tensor:
        """A vector with the trace's one term for each variable in turn, or 0 for one not updated.

        If `matrix` is the shape of the last two axes, a variable has the term's sums along the last
        axis, and then those along the one before.
        """


def tabulated_size(parameter: Parameter, matrix: tuple[int, ...]) -> int:
    return sum(parameter.size // length for length in matrix) if matrix else parameter.size
