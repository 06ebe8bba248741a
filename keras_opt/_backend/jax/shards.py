"""Runs work on each device's shard of a variable that a Keras layout splits over a mesh.

XLA cannot partition a native call, so it would gather all operands on every device. Inside
`shard_map` the call sees one shard, and treats it as the whole variable.
"""

from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array as Tensor
from jax.sharding import NamedSharding, PartitionSpec
from keras import Variable

from keras_opt import _keras
from keras_opt._backend.common import assign_all, wrapped_to_int32
from keras_opt._backend.sparse_rows import Gradient, Rows

_WHOLE = PartitionSpec()


def _sharding(variable: Variable) -> Any:
    layout = _keras.layout_of(variable)
    sharding = getattr(layout, "backend_layout", layout)
    return sharding if isinstance(sharding, NamedSharding) else None


def _spec(variable: Variable) -> PartitionSpec:
    sharding = _sharding(variable)
    return _WHOLE if sharding is None else sharding.spec


def _mesh_axes(entry: str | Sequence[str] | None) -> tuple[str, ...]:
    """An entry of a spec is None, a name or several names."""
    return (entry,) if isinstance(entry, str) else tuple(entry or ())


def split_axes(variable: Variable) -> tuple[int, ...]:
    """The axes of `variable` of which a device holds only a part."""
    sharding, shape = _sharding(variable), tuple(variable.shape)
    if sharding is None:
        return ()
    return tuple(i for i, size in enumerate(sharding.shard_shape(shape)) if size != shape[i])


def on_every_device(rows: Rows, table: Variable) -> Rows:
    """Replicates `rows` on every device. Otherwise XLA may sum a table-sized array per device."""
    sharding = _sharding(table)
    if sharding is None:
        return rows
    whole = NamedSharding(sharding.mesh, _WHOLE)
    return rows.map(lambda each: jax.lax.with_sharding_constraint(each, whole))


def sum_rows(table: Variable, ids: Tensor, values: Tensor) -> Tensor:
    """Adds `values` up by id, each device making only its shard. Ids past the end are dropped."""
    sharding = _sharding(table)
    sharding = sharding.update(spec=PartitionSpec(*sharding.spec[: values.ndim]))
    zeros = jnp.zeros((table.shape[0], *values.shape[1:]), values.dtype)
    sums = jax.lax.with_sharding_constraint(zeros, sharding).at[ids].add(values, mode="drop")
    return jax.lax.with_sharding_constraint(sums, sharding)


def sum_over_shards(variable: Variable, gradient: Any, of: Callable[[Gradient], Tensor]) -> Tensor:
    """The sum of `of(shard)` over the distinct shards of a dense gradient, or of aligned rows."""
    sharding = _sharding(variable)
    axes = tuple(name for entry in sharding.spec for name in _mesh_axes(entry))
    is_rows = isinstance(gradient, Rows)

    def on_shard(*own: Tensor) -> Tensor:
        return jax.lax.psum(of(Rows(own[0], own[1], is_aligned=True) if is_rows else own[0]), axes)

    specs = (PartitionSpec(sharding.spec[0]), sharding.spec) if is_rows else sharding.spec
    return jax.shard_map(
        on_shard, mesh=sharding.mesh, in_specs=specs, out_specs=_WHOLE, check_vma=False
    )(*(gradient[:2] if is_rows else [gradient]))


def update_each(
    state: Sequence[Variable], gradient: Any, update: Callable[[Gradient, Tensor], None]
) -> None:
    """Calls `update` on each shard, while the variables in `state` hold only that shard.

    `state[0]` must be the weights. `update` receives the shard's gradient and its offset in the
    variable. The offset is meaningful only for a variable that is split by rows.
    """
    sharding = _sharding(state[0])
    specs = [_spec(variable) for variable in state]
    is_rows = isinstance(gradient, Rows)
    given, given_specs = gradient, None if gradient is None else sharding.spec
    if is_rows:
        given = gradient[:4]
        given_specs = PartitionSpec(sharding.spec[0]) if gradient.is_aligned else _WHOLE

    def on_shard(values: list[Tensor], own: Tensor) -> list[Tensor]:
        if is_rows:
            own = Rows(*own)._replace(is_aligned=gradient.is_aligned)
        if is_rows and not own.is_aligned:
            own = own._replace(ids=_within_shard(own.ids, len(values[0]), sharding.spec[0]))
        with _keras.nested_stateless_scope():
            for variable, value in zip(state, values, strict=True):
                _keras.assign_any_shape(variable, value)
            axes = _mesh_axes(sharding.spec[0])
            rank = jax.lax.axis_index(axes) if axes else jnp.int32(0)
            update(own, rank * wrapped_to_int32(values[0].size))
            return [variable.value for variable in state]

    results = jax.shard_map(
        on_shard,
        mesh=sharding.mesh,
        in_specs=(specs, given_specs),
        out_specs=specs,
        check_vma=False,
    )([variable.value for variable in state], given)
    assign_all(state, results)


def _within_shard(ids: Tensor, rows: int, entry: str | Sequence[str] | None) -> Tensor:
    """Makes `ids` relative to this shard. Other shards' ids move past the end, to be dropped."""
    ids = ids - jax.lax.axis_index(_mesh_axes(entry)).astype(ids.dtype) * rows
    return jnp.where((ids >= 0) & (ids < rows), ids, rows)
