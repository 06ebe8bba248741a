"""Variable access and control flow for a step on JAX."""

import contextlib
import functools
from collections.abc import Callable, Sequence
from typing import Any, TypeVar

import jax
import jax.numpy as jnp
import keras
from jax import Array as Tensor
from jax.experimental.sparse import JAXSparse
from keras import Variable

from keras_opt import _keras
from keras_opt._backend.common import first_axis_of, keras_ops_with

_Function = TypeVar("_Function", bound=Callable[..., Any])

# Whether a compiled step is traced again when an attribute that it has read changes.
RETRACES_BY_ITSELF = False
# Whether a user can take the derivative of a step. Only then is there `with_derivative_of`.
DIFFERENTIATES_STEPS = True
# Keras's names for common dtypes: a shortcut past `standardize_dtype` for an eager `fit`.
DTYPE_NAMES: dict[Any, str] = {}


def _sum_along(x: Tensor, axes: tuple[int, ...], factors: list[Tensor]) -> Tensor:
    # If two sums read one product, XLA writes the product to memory, which takes five times as long
    # as both sums. The barrier gives the sum over the last axis its own product to fuse.
    if axes == (x.ndim - 1,) and [jnp.shape(each) for each in factors] == [x.shape] * 2:
        x = jnp.multiply(*jax.lax.optimization_barrier(factors))
    return jnp.sum(x, axes, keepdims=True)


def _unbatched_on_cpu(solve: Callable[[Tensor], Any]) -> Callable[[Tensor], Any]:
    """Makes a solver take the matrices of a batch one at a time on a CPU.

    jaxlib's LAPACK calls queue a batch on XLA's thread pool, and block a thread of that pool until
    it is done. Several such calls in one step can block every thread, and the step then hangs.
    """
    one_by_one = functools.partial(jax.lax.map, solve)
    return jax.jit(lambda batch: jax.lax.platform_dependent(batch, cpu=one_by_one, default=solve))


ops: Any = keras_ops_with(
    sum_along=_sum_along,
    size=lambda x: x.size,
    # These narrow float64 unless Keras's own x64 mode is on as well as JAX's.
    sqrt=jnp.sqrt,
    exp=jnp.exp,
    expm1=jnp.expm1,
    log=jnp.log,
    stack=jnp.stack,
    eigh=_unbatched_on_cpu(jnp.linalg.eigh),
    qr=_unbatched_on_cpu(jnp.linalg.qr),
    sum_of_squares=lambda x: jnp.sum(x * x),
)


def step_function(function: _Function) -> _Function:
    """Decorates an entry point, to keep autograd and source rewriting out of it."""
    return function


def uncompiled(function: _Function) -> _Function:
    """Decorates a function to keep compilers that read Python's source out of it."""
    return function


def is_traced(tensor: Tensor) -> bool:
    """Whether it is part of a step that will run later, and so has no value yet."""
    return isinstance(tensor, jax.core.Tracer)


def is_compiling() -> bool:
    """Whether a compiler is reading the Python code itself, so that there is no call stack."""
    return False


def would_be_frozen(value: Tensor) -> bool:
    """Whether the current trace would capture `value` as a constant."""
    return not is_traced(value) and is_traced(jnp.zeros(()) + 0)


def with_derivative_of(
    exact: Callable[[list[Tensor]], Any],
    function: Callable[[list[Tensor]], Any],
    operands: list[Tensor],
) -> Any:
    """Calls `function`, but differentiates `exact`, which must compute the same values."""
    both = jax.custom_jvp(function)
    both.defjvp(lambda primals, tangents: jax.jvp(exact, primals, tangents))
    return both(operands)


def creating_state(like: Variable | None) -> contextlib.AbstractContextManager[Any]:
    """State made in this context outlives any trace, and lives on the device of `like`."""
    return contextlib.nullcontext()


def layout_of_rows(layout: Any) -> Any:
    """The layout of a vector that is split as the first axis of `layout` is."""
    if isinstance(layout, jax.sharding.NamedSharding):
        return layout.update(spec=jax.sharding.PartitionSpec(*layout.spec[:1]))
    return first_axis_of(layout)


def after(tensors: Sequence[Tensor]) -> contextlib.AbstractContextManager[Any]:
    """A context whose ops do not run if computing `tensors` fails. A no-op on JAX."""
    return contextlib.nullcontext()


def as_variable(variable: Any) -> Variable | None:
    """Wraps a framework variable as a Keras variable sharing its value, or returns None."""
    return None


def aliases(variable: Variable) -> tuple[Any, ...]:
    """The framework objects that identify `variable` throughout its life. JAX has none."""
    return ()


def as_tensor(value: Any) -> Tensor:
    """Converts without narrowing the type more than the framework must."""
    if isinstance(value, JAXSparse):
        return value.todense()
    return jnp.asarray(value.value if isinstance(value, keras.Variable) else value)


def is_plain_tensor(value: Any) -> bool:
    """A fast check for a dense tensor. False only means that the full check is needed."""
    return False


def is_plain_gradient(gradient: Any, shape: tuple[int, ...]) -> bool:
    """A fast check for a dense float gradient of `shape`. False means: run the full check."""
    return False


def with_shape(tensor: Tensor, shape: tuple[int, ...]) -> Tensor:
    """Adds a run-time shape check if the traced shape is incomplete. A no-op on JAX."""
    return tensor


def constant(value: Any, dtype: str, like: Tensor) -> Tensor:
    """A number or a list of them, on the device of `like`."""
    return jnp.asarray(value, dtype)


def arange(count: int, like: Tensor) -> Tensor:
    """0, 1, ... in int32, on the device of `like`."""
    return jnp.arange(count, dtype="int32")


def copy(tensor: Tensor) -> Tensor:
    """A copy that no later step can change. JAX's `fit` would donate a shared buffer."""
    return jnp.array(tensor, copy=True)


def known(tensor: Tensor) -> Any:
    """The value as Python numbers where reading it is free, else the tensor."""
    if isinstance(tensor, jax.Array) and not isinstance(tensor, jax.core.Tracer):
        return (
            tensor.tolist() if tensor.is_fully_addressable else tensor.addressable_data(0).tolist()
        )
    return tensor


def read(variable: Variable) -> Tensor:
    if _keras.storage(variable) is None and not _keras.stateless_scope():
        raise RuntimeError(
            f"'{variable.path}' holds no value. On JAX, `fit` keeps the values outside the "
            "variables during an epoch. In a callback, reach the variable through `self.model`: "
            "reading that attribute copies the values back."
        )
    return variable.value


def write(variable: Variable, value: Any) -> None:
    # Two variables must not share a buffer: `fit` would donate it twice.
    is_buffer = isinstance(value, jax.Array) and not isinstance(value, jax.core.Tracer)
    variable.assign(copy(value) if is_buffer else value)


def check_writable(variable: Variable) -> None:
    """Raises if this step must not write `variable`."""


def fetch(variable: Variable) -> Any:
    """The value as Python numbers, waiting for it if need be; None while a step is traced."""
    value = known(read(variable))
    return None if isinstance(value, jax.core.Tracer) else value


def poll(variable: Variable) -> Any:
    """A recent value of `variable`, read without waiting for the device, or None."""
    return None


def assign(variable: Variable, value: Any) -> None:
    """Writes from outside a step: to every replica, and never sharing a buffer."""
    write(variable, value)


def when(flag: Any, variables: Sequence[Variable], action: Callable[[], None]) -> None:
    """Runs `action` if `flag` is true. It must write no variable outside `variables`."""
    if isinstance(flag, bool):
        if flag:
            action()
        return

    act = _as_function(variables, action)
    _assign_all(variables, jax.lax.cond(flag, act, list, [v.value for v in variables]))


def either_way(
    flag: Any, compute: Callable[[], list[Tensor]], others: list[Tensor]
) -> list[Tensor]:
    """Returns `compute()` if `flag` is true. Otherwise skips it and returns `others`."""
    if isinstance(flag, bool):
        return compute() if flag else others
    return jax.lax.cond(flag, compute, lambda: others)


def on_device_of(variable: Variable) -> contextlib.AbstractContextManager[Any]:
    """In this context keras.ops leaves tensors on the device of `variable`."""
    return contextlib.nullcontext()


def identity(like: Tensor) -> Tensor:
    """An identity matrix with the size and dtype of the square matrices in `like`."""
    return jnp.eye(like.shape[-1], dtype=like.dtype)


def has_fast_bfloat16(like: Tensor) -> bool:
    """Whether the device multiplies matrices faster in bfloat16 than in float32."""
    device = jax.devices()[0]
    capability = str(getattr(device, "compute_capability", "")).partition(".")[0]
    return device.platform == "tpu" or (capability.isdigit() and int(capability) >= 8)


def is_on_cpu(variable: Variable) -> bool:
    return jax.default_backend() == "cpu"


def may_branch_around_update(variable: Variable) -> bool:
    """Whether `update_when` is better for `variable` than a `where` on each result."""
    return True


def update_when(flag: Any, variables: Sequence[Variable], action: Callable[[], None]) -> None:
    """Like `when`, for an action that is rarely skipped and is safe to run and then discard.

    It uses a conditional on a CPU and `where` elsewhere. XLA's CPU compiler copies the operands of
    a `where`, and its GPU compiler copies what passes through a conditional. The platform is known
    only when the step is lowered.
    """
    if isinstance(flag, bool):
        return when(flag, variables, action)
    act = jax.jit(_as_function(variables, action), inline=True)  # so that it is traced once
    results = jax.lax.platform_dependent(
        flag,
        [variable.value for variable in variables],
        cpu=lambda flag, old: jax.lax.cond(flag, act, list, old),
        default=lambda flag, old: [
            jnp.where(flag, *each) for each in zip(act(old), old, strict=True)
        ],
    )
    _assign_all(variables, results)


def _as_function(
    variables: Sequence[Variable], action: Callable[[], None]
) -> Callable[[list[Tensor]], list[Tensor]]:
    def act(values: list[Tensor]) -> list[Tensor]:
        # A branch that assigned to the real variables would leak its tracers.
        with _keras.nested_stateless_scope():
            _assign_all(variables, values)
            action()
            return [variable.value for variable in variables]

    return act


def _assign_all(variables: Sequence[Variable], values: Sequence[Tensor]) -> None:
    for variable, value in zip(variables, values, strict=True):
        variable.assign(value)


def fail_if(flag: Tensor, message: str, written: Sequence[Variable]) -> bool:
    """Makes a compiled step fail if `flag` is true, after `written` are stored.

    Returns whether the backend can do that. JAX cannot: an error from a compiled step would leave
    the donated weights deleted.
    """
    return False
