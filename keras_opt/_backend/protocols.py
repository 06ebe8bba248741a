"""What each backend offers. A method with a body is the default, for frameworks that need no more.

Each backend subclasses these, so mypy reports a method that is missing or has other types.
A framework's own decorator would hide a method's types from it.
"""

import contextlib
import pathlib
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any, ClassVar, Protocol, TypeAlias, TypeVar

import keras
import numpy as np

from keras_opt import _keras
from keras_opt._backend.id_errors import Check
from keras_opt._backend.paths import Encoded, Obstacle, Path, Result
from keras_opt._backend.sparse_rows import Found, Gradient, Ops, Rows, Usage
from keras_opt._build import compiler
from keras_opt._types import Flag, Scalar, Tensor, Variable

Effect: TypeAlias = Callable[[], None]  # code that assigns to variables
Context: TypeAlias = contextlib.AbstractContextManager[object]
Function = TypeVar("Function", bound=Callable[..., object])
Output = TypeVar("Output")
_Device = TypeVar("_Device")


class Tensors(Protocol):
    """Reading and writing variables, and control flow in a step."""

    ops: Ops
    # Whether a compiled step is traced again when an attribute that it has read changes.
    RETRACES_BY_ITSELF: bool = False
    DIFFERENTIATES_STEPS: bool = False  # whether a user can take the derivative of a step
    # Keras's names for common dtypes: a shortcut past `standardize_dtype` for an eager `fit`.
    DTYPE_NAMES: ClassVar[Mapping[object, str]] = {}

    def step_function(self, function: Function) -> Function:
        """Decorates an entry point, to keep autograd and source rewriting out of it."""
        return self.uncompiled(function)

    def uncompiled(self, function: Function) -> Function:
        """Decorates a function to keep compilers that read Python's source out of it."""
        return function

    def is_traced(self, tensor: Tensor) -> bool:
        """Whether it is part of a step that will run later, and so has no value yet."""

    def is_compiling(self) -> bool:
        """Whether a compiler is reading the Python code itself, so that there is no call stack."""
        return False

    def would_be_frozen(self, value: Tensor) -> bool:
        """Whether the current trace would capture `value` as a constant."""
        return False

    def constant_from(self, read: Callable[[], object]) -> float | None:
        """The number that `read` returns, if the step being traced would keep it for good."""
        return None

    def current_trace(self) -> Callable[[], object]:
        """A reference to the step that is being traced. It gives None once that cannot run."""
        return lambda: True

    def discard_traces(self, traces: Sequence[Callable[[], object]]) -> bool:
        """Makes sure that none of `traces` runs again. False if it cannot."""
        return True

    def has_value(self, variable: Variable) -> bool:
        """False if a step was given the variable's buffer to overwrite."""
        return True

    def with_derivative_of(
        self,
        exact: Callable[[list[Tensor]], Output],
        function: Callable[[list[Tensor]], Output],
        operands: list[Tensor],
    ) -> Output:
        """Calls `function`, but differentiates `exact`, which must compute the same values."""
        return function(operands)

    def creating_state(self, like: Variable | None) -> Context:
        """State made in this context outlives any trace, and lives on the device of `like`."""
        return contextlib.nullcontext()

    def layout_of_rows(self, layout: object) -> object:
        """The layout of a vector that is split as the first axis of `layout` is."""
        if not isinstance(layout, keras.distribution.TensorLayout):
            return None
        return keras.distribution.TensorLayout(layout.axes[:1] or [None], layout.device_mesh)

    def after(self, tensors: Sequence[Tensor]) -> Context:
        """A context whose ops do not run if computing `tensors` fails."""
        return contextlib.nullcontext()

    def as_variable(self, variable: object) -> Variable | None:
        """Wraps a framework variable as a Keras variable sharing its value, or returns None."""
        return None

    def aliases(self, variable: Variable) -> tuple[object, ...]:
        """The framework objects that identify `variable` throughout its life."""
        return (_keras.storage(variable),)

    def as_tensor(self, value: object) -> Tensor:
        """Converts without narrowing the type more than the framework must."""

    def is_plain_tensor(self, value: object) -> bool:
        """A fast check for a dense tensor. False only means that the full check is needed."""
        return False

    def is_plain_gradient(self, gradient: object, shape: tuple[int, ...]) -> bool:
        """A fast check for a dense float gradient of `shape`. False means: run the full check."""
        return False

    def with_shape(self, tensor: Tensor, shape: tuple[int, ...]) -> Tensor:
        """Adds a run-time shape check if the traced shape is incomplete."""
        return tensor

    def constant(self, value: object, dtype: str, like: Tensor) -> Tensor:
        """A number or a list of them, on the device of `like`."""

    def arange(self, count: int, like: Tensor) -> Tensor:
        """0, 1, ... in int32, on the device of `like`."""

    def copy(self, tensor: Tensor) -> Tensor:
        """A copy that no later step can change."""

    def known(self, tensor: Scalar) -> Any:
        """The value as Python numbers where reading it is free, else the tensor."""

    def read(self, variable: Variable) -> Tensor:
        """The value that a step sees: that of its replica, or of a stateless call."""

    def write(self, variable: Variable, value: object) -> None:
        """Writes from inside a step."""

    def check_writable(self, variable: Variable) -> None:
        """Raises if this step must not write `variable`."""
        return

    def fetch(self, variable: Variable) -> Any:
        """The value as Python numbers, waiting for it if need be; None while a step is traced."""

    def poll(self, variable: Variable) -> Any:
        """A recent value of `variable`, read without waiting for the device, or None."""
        return None

    def assign(self, variable: Variable, value: object) -> None:
        """Writes from outside a step: to every replica, and never sharing a buffer."""
        variable.assign(value)

    def when(self, flag: Flag, variables: Sequence[Variable], action: Effect) -> None:
        """Runs `action` if `flag` is true. It must write no variable outside `variables`."""
        if flag:
            action()

    def either_way(
        self, flag: Flag, compute: Callable[[], list[Tensor]], others: list[Tensor]
    ) -> list[Tensor]:
        """Returns `compute()` if `flag` is true. Otherwise skips it and returns `others`."""
        return compute() if flag else others  # waiting for a GPU's flag is cheaper than `compute`

    def waits_to_branch(self, flag: Tensor) -> bool:
        """Whether `either_way` on `flag` makes Python wait for a device."""
        return False

    def on_device_of(self, variable: Variable) -> Context:
        """In this context keras.ops leaves tensors on the device of `variable`."""
        return contextlib.nullcontext()

    def identity(self, like: Tensor) -> Tensor:
        """An identity matrix with the size and dtype of the square matrices in `like`."""

    def has_fast_bfloat16(self, like: Tensor) -> bool:
        """Whether the device multiplies matrices faster in bfloat16 than in float32."""

    def is_on_cpu(self, variable: Variable) -> bool: ...

    def may_branch_around_update(self, variable: Variable) -> bool:
        """Whether `update_when` is better for `variable` than a `where` on each result."""

    def update_when(self, flag: Flag, variables: Sequence[Variable], action: Effect) -> None:
        """Like `when`, for an action that is rarely skipped and safe to run and then discard."""
        self.when(flag, variables, action)

    def fail_if(self, flag: Flag, message: str, written: Sequence[Variable]) -> bool:
        """Makes a compiled step fail on `flag`, once `written` are stored. False if it cannot."""


class Sparse(Protocol):
    """Lookups and sparse gradients."""

    def note_new_table(self) -> None:
        """Called for each new table, so that a process with no table needs no global hook."""
        return

    def is_finding_shapes(self, ids: Tensor) -> bool:
        """Whether Keras is known to run the model only to learn the shapes of its results."""
        return False

    def is_exporting(self, ids: Tensor) -> bool:
        """Whether this lookup will run where keras_opt is absent."""

    def may_use_kernel(self, tables: Sequence[Variable]) -> bool:
        """Whether a lookup in `tables` may be a native call."""
        return True

    def needs_gradient(self, weights: Tensor) -> bool:
        """Whether the gradient with respect to `weights` may be needed."""

    def records_gradient(self, table: Variable) -> bool: ...

    def can_attach(self, tables: Sequence[Variable]) -> bool:
        """Whether `attach_gradient` works on `tables` in the current trace."""
        return True

    def attach_gradient(
        self, outputs: list[Tensor], tables: Sequence[Variable], usages: Sequence[Usage]
    ) -> list[Tensor]:
        """Gives `outputs` a backward pass that sends their gradient to `tables` as rows."""

    def as_bags(self, value: object) -> tuple[Tensor, Tensor] | None:
        """The values and lengths of one of the framework's sparse or ragged tensors."""

    def is_sparse(self, value: object) -> bool:
        """Whether it is one of the framework's sparse or ragged tensors."""

    def padded(self, gradient: Gradient) -> Gradient:
        """Pads the rows where each new count of them would compile a kernel."""
        return gradient

    def find_rows(self, gradient: object) -> Found | None:
        """The rows of a sparse gradient, or None if the gradient is dense."""

    def sparse_for_stock(self, rows: Rows, shape: tuple[int, ...]) -> Tensor | None:
        """`rows` as stock optimizers take them, or None if they need a dense gradient."""
        return None

    def checked_ids(self, ids: Tensor, rows: int, table: str) -> Tensor:
        """Raises for an id out of range. A compiled step warns, and moves the id past the table."""

    def reported(
        self, problem: Tensor, checks: tuple[Check, ...], results: list[Tensor]
    ) -> list[Tensor]:
        """Raises if `problem` reports a failed check, or warns in a compiled step.

        The caller must use the returned results, or the compiler removes the report.
        """

    def warn_of_dropped_ids(self) -> None:
        """Reports what compiled steps could not report themselves."""

    def read_rows(self, variable: Variable, ids: Tensor) -> Tensor:
        """Gathers rows. An id past the end reads the last row."""

    def write_rows(self, variable: Variable, ids: Tensor, rows: Tensor) -> None:
        """Scatters rows. Ids past the end write nothing, and the others must be distinct."""


class Storage(Protocol):
    """Creates and edits variables outside a step, without a second copy in memory."""

    def filled(self, shape: tuple[int, ...], dtype: str, value: float) -> Tensor:
        """A small tensor of one value."""

    def first_rows(self, make: Callable[[int], Tensor], rows: int, usual: int) -> Tensor:
        """`make(rows)`. It may cut `make(usual)` short, so no row may depend on later ones."""
        return make(rows)

    def assembled(self, shape: tuple[int, ...], dtype: str, chunks: Iterable[Tensor]) -> Tensor:
        """Concatenates `chunks`, holding only one of them in memory at a time."""

    def overwrite_rows(self, variable: Variable, ids: np.ndarray, rows: Tensor) -> None:
        """Overwrites rows in place. The ids must be distinct and in range."""

    def move_beside(self, variable: Variable, like: Variable, initial_value: float) -> bool:
        """Moves a number to the device of `like`, if ops cannot mix the two. Says if it did."""
        return False

    def replace_value(self, variable: Variable, value: Tensor) -> None:
        """Gives the variable a value of another shape."""


class Native(Protocol[_Device]):
    """The binding to the kernels. `_Device` is the framework's own way to name a device."""

    VARIABLES_PER_CALL: int | None = None
    CALLS_PER_UPDATE: int = 1  # about so many, for a framework that frees gradients in between
    # Whether the framework keeps code for each distinct call that is made outside a trace.
    KEEPS_EAGER_CALLS: bool = True
    TRAINS_EAGERLY: bool = False  # so that each op of a step is a launch of its own

    def library(self) -> compiler.Library: ...

    def open_library(self, path: pathlib.Path) -> None: ...

    def build_ahead(self) -> None:
        """Builds and opens the libraries that would otherwise wait for their first use."""
        return

    def may_need_no_core(self) -> bool:
        """Whether some fused path may work without the C++ core."""
        return False

    def default_platform(self) -> str:
        """The kind of device that new variables go to."""

    def placement(self, variable: Variable) -> object:
        """A cheap key for the variable's placement, or None if it is not known now.

        When the key changes, the path may have to be chosen again.
        """

    def device_of(self, variables: Sequence[Variable]) -> _Device | Obstacle:
        """The device of a step on `variables`, or an `Obstacle` if no kernel can run it."""

    def paths(self, device: _Device) -> list[Path]:
        """The fused paths for `device`, in order of preference."""

    def on_device(self, device: _Device) -> Context:
        """New variables and tensors go to `device` in this context."""

    def stepper(
        self, device: _Device, step: Callable[..., None], state: list[Variable]
    ) -> Callable[..., None]:
        """Wraps `step`, which changes `state`, so that it runs as training does on `device`."""

    def measure(
        self, program: Encoded, inputs: list[Tensor], count: int, dtype: str, near: Variable
    ) -> Tensor: ...

    def update(
        self, rule: str, program: Encoded, state: list[Variable], inputs: list[Tensor]
    ) -> None: ...

    def look_up(
        self, program: Encoded, tables: list[Variable], inputs: list[Tensor], results: list[Result]
    ) -> list[Tensor]: ...

    def make(
        self, kernel: str, program: Encoded, inputs: list[Tensor], results: list[Result]
    ) -> list[Tensor]:
        """Runs a kernel that writes new tensors. Only a framework that trains eagerly needs it."""
        raise RuntimeError(f"The kernel '{kernel}' is not for a compiled step.")


class Devices(Protocol):
    """Devices that each hold one chunk of a flat tensor. A *share* is what a process sees of it."""

    WORKS_IN_PLACE: ClassVar[bool]

    @property
    def count(self) -> int: ...

    @property
    def layout(self) -> object:
        """The layout of a variable that holds a share."""

    def share_length(self, chunk_size: int) -> int: ...

    def share_of(self, flat: Tensor, chunk_size: int) -> Tensor: ...

    def gathered(self, shares: Sequence[Tensor]) -> Iterable[Tensor]:
        """Replicates each share on every device. The padding is not removed."""

    def total(self, share: Tensor) -> Tensor:
        """Sums the devices' chunks. Each chunk must have a first axis of length 1."""

    def run(self, body: Callable[..., list[Tensor]], *shares: object) -> list[Tensor]:
        """Calls `body` on each device, with the device's index and its chunks. Returns shares."""


class DataParallel(Protocol):
    """The devices that split each batch."""

    def devices(self) -> Devices | None:
        """The data-parallel devices, or None if batches are not split over several."""

    def from_all_processes(self, value: object) -> tuple[int, list[Any]] | None:
        """This process's rank and each one's value, if `fit` steps in several that have met."""
        return None

    def sum_over_replicas(
        self, gradients: list[Gradient], variables: list[Variable]
    ) -> list[Gradient]:
        """Returns the gradients of the global batch."""


class Stock(Protocol):
    """Steps a stock Keras optimizer inside one of our wrappers."""

    def apply(
        self,
        flag: Flag,
        optimizer: keras.Optimizer,
        gradients: list[Gradient],
        variables: list[Variable],
    ) -> None:
        """One call of a stock optimizer, if `flag` is set."""
