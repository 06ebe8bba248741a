"""Variable access and control flow for a step on JAX."""

import functools
import operator
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import keras
from jax import Array as Tensor
from jax.experimental.sparse import JAXSparse
from keras import Variable

from keras_opt import _keras
from keras_opt._backend.common import as_function, assign_all, keras_ops_with
from keras_opt._backend.protocols import Effect, Output, Tensors
from keras_opt._types import Flag


def _sum_along(x: Tensor, axes: tuple[int, ...], factors: list[Tensor]) -> Tensor:
    # If two sums read one product, XLA writes the product to memory, which takes five times as long
    # as both sums. The barrier gives the sum over the last axis its own product to fuse.
    if axes == (x.ndim - 1,) and [jnp.shape(each) for each in factors] == [x.shape] * 2:
        x = jnp.multiply(*jax.lax.optimization_barrier(factors))
    return jnp.sum(x, axes, keepdims=True)


def _unbatched_on_cpu(solve: Callable[[Tensor], object]) -> Callable[[Tensor], object]:
    """Makes a solver take the matrices of a batch one at a time on a CPU.

    jaxlib's LAPACK calls queue a batch on XLA's thread pool, and block a thread of that pool until
    it is done. Several such calls in one step can block every thread, and the step then hangs.
    """
    one_by_one = functools.partial(jax.lax.map, solve)
    return jax.jit(lambda batch: jax.lax.platform_dependent(batch, cpu=one_by_one, default=solve))


def _extreme(wins: Callable[[Tensor, Tensor], Tensor]) -> Callable[[Tensor, Tensor], Tensor]:
    """Keeps a NaN, which Triton's maximum and minimum drop inside a Pallas kernel."""
    return lambda a, b: jnp.where((a != a) | wins(a, b), a, b)


_maximum, _minimum = _extreme(operator.gt), _extreme(operator.lt)

ops = keras_ops_with(
    maximum=_maximum,
    minimum=_minimum,
    clip=lambda x, lowest, highest: _minimum(_maximum(x, lowest), highest),
    sum_along=_sum_along,
    diagonals=lambda x: jnp.diagonal(x, 0, -2, -1),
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


class JaxTensors(Tensors):
    ops = ops
    DIFFERENTIATES_STEPS = True

    def is_traced(self, tensor: Tensor) -> bool:
        return isinstance(tensor, jax.core.Tracer)

    def would_be_frozen(self, value: Tensor) -> bool:
        return not self.is_traced(value) and self.is_traced(jnp.zeros(()) + 0)

    def constant_from(self, read: Callable[[], object]) -> float | None:
        with jax.ensure_compile_time_eval():
            value = self.as_tensor(read())
        return value.item() if self.would_be_frozen(value) else None

    def discard_traces(self, traces: Sequence[Callable[[], object]]) -> bool:
        jax.clear_caches()
        return True

    def has_value(self, variable: Variable) -> bool:
        value = _keras.storage(getattr(variable, "local", variable))
        return isinstance(value, jax.Array) and not (self.is_traced(value) or value.is_deleted())

    def with_derivative_of(
        self,
        exact: Callable[[list[Tensor]], Output],
        function: Callable[[list[Tensor]], Output],
        operands: list[Tensor],
    ) -> Output:
        both = jax.custom_jvp(function)
        both.defjvp(lambda primals, tangents: jax.jvp(exact, primals, tangents))
        return both(operands)

    def layout_of_rows(self, layout: object) -> object:
        if isinstance(layout, jax.sharding.NamedSharding):
            return layout.update(spec=jax.sharding.PartitionSpec(*layout.spec[:1]))
        return super().layout_of_rows(layout)

    def aliases(self, variable: Variable) -> tuple[object, ...]:
        return ()

    def as_tensor(self, value: object) -> Tensor:
        if isinstance(value, JAXSparse):
            return value.todense()
        return jnp.asarray(value.value if isinstance(value, keras.Variable) else value)

    def constant(self, value: object, dtype: str, like: Tensor) -> Tensor:
        return jnp.asarray(value, dtype)

    def arange(self, count: int, like: Tensor) -> Tensor:
        return jnp.arange(count, dtype="int32")

    def copy(self, tensor: Tensor) -> Tensor:
        return jnp.array(tensor, copy=True)  # JAX's `fit` would donate a shared buffer

    def known(self, tensor: Tensor) -> Any:
        if not isinstance(tensor, jax.Array) or isinstance(tensor, jax.core.Tracer):
            return tensor
        return (tensor if tensor.is_fully_addressable else tensor.addressable_data(0)).tolist()

    def read(self, variable: Variable) -> Tensor:
        if _keras.storage(variable) is None and not _keras.stateless_scope():
            raise RuntimeError(
                f"'{variable.path}' holds no value. On JAX, `fit` keeps the values outside the "
                "variables during an epoch. In a callback, reach the variable through "
                "`self.model`: reading that attribute copies the values back."
            )
        return variable.value

    def write(self, variable: Variable, value: object) -> None:
        # Two variables must not share a buffer: `fit` would donate it twice.
        is_buffer = isinstance(value, jax.Array) and not isinstance(value, jax.core.Tracer)
        variable.assign(self.copy(value) if is_buffer else value)

    def fetch(self, variable: Variable) -> Any:
        value = self.known(self.read(variable))
        return None if isinstance(value, jax.core.Tracer) else value

    def assign(self, variable: Variable, value: object) -> None:
        self.write(variable, value)

    def when(self, flag: Flag, variables: Sequence[Variable], action: Effect) -> None:
        if isinstance(flag, bool):
            return super().when(flag, variables, action)
        act = as_function(variables, action)
        assign_all(variables, jax.lax.cond(flag, act, list, [v.value for v in variables]))

    def either_way(
        self, flag: Flag, compute: Callable[[], list[Tensor]], others: list[Tensor]
    ) -> list[Tensor]:
        if isinstance(flag, bool):
            return compute() if flag else others
        return jax.lax.cond(flag, compute, lambda: others)

    def identity(self, like: Tensor) -> Tensor:
        return jnp.eye(like.shape[-1], dtype=like.dtype)

    def has_fast_bfloat16(self, like: Tensor) -> bool:
        device = jax.devices()[0]
        capability = str(getattr(device, "compute_capability", "")).partition(".")[0]
        return device.platform == "tpu" or (capability.isdigit() and int(capability) >= 8)

    def is_on_cpu(self, variable: Variable) -> bool:
        return jax.default_backend() == "cpu"

    def may_branch_around_update(self, variable: Variable) -> bool:
        return True

    def update_when(self, flag: Flag, variables: Sequence[Variable], action: Effect) -> None:
        # A conditional on a CPU, and `where` elsewhere. XLA's CPU compiler copies the operands of a
        # `where`, and its GPU compiler copies what passes through a conditional. The platform is
        # known only when the step is lowered.
        if isinstance(flag, bool):
            return self.when(flag, variables, action)
        act = jax.jit(as_function(variables, action), inline=True)  # so that it is traced once
        results = jax.lax.platform_dependent(
            flag,
            [variable.value for variable in variables],
            cpu=lambda flag, old: jax.lax.cond(flag, act, list, old),
            default=lambda flag, old: [
                jnp.where(flag, *each) for each in zip(act(old), old, strict=True)
            ],
        )
        assign_all(variables, results)

    def fail_if(self, flag: Tensor, message: str, written: Sequence[Variable]) -> bool:
        return False  # an error from a compiled step would leave the donated weights deleted


tensors = JaxTensors()
