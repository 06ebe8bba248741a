"""Variable access and control flow for a step on TensorFlow."""

import contextlib
import gc
import weakref
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import keras
import numpy as np
import tensorflow as tf
from keras import Variable
from tensorflow import Tensor

from keras_opt import _keras
from keras_opt._backend.common import (
    as_function,
    assign_all,
    cpu_multiplies_bfloat16,
    keras_ops_with,
)
from keras_opt._backend.protocols import Context, Effect, Function, Tensors
from keras_opt._types import Flag

ops = keras_ops_with(
    # One op and no temporary, since a graph does not fuse a product with a sum.
    product=tf.matmul,
    diagonals=tf.linalg.diag_part,
    sum_of_squares=lambda x: 2 * tf.nn.l2_loss(x),
    size=lambda x: x.shape.num_elements() if x.shape.is_fully_defined() else tf.size(x),
)


def is_under_xla() -> bool:
    return tf.__internal__.get_enclosing_xla_context() is not None


def local(variable: Variable) -> tf.Variable:
    """The `tf.Variable` behind `variable`. In a replica context, that replica's copy."""
    value = _keras.storage(variable)
    if isinstance(value, tf.distribute.DistributedValues) and tf.distribute.has_strategy():
        return value if tf.distribute.in_cross_replica_context() else value._get()
    return value


class TensorFlowTensors(Tensors):
    ops = ops

    def uncompiled(self, function: Function) -> Function:
        return tf.autograph.experimental.do_not_convert(function)

    def is_traced(self, tensor: Tensor) -> bool:
        return not tf.executing_eagerly()

    def current_trace(self) -> Callable[[], object]:
        graph = tf.compat.v1.get_default_graph()
        while graph.building_function and graph.outer_graph.building_function:
            graph = graph.outer_graph
        return weakref.ref(graph)

    def constant_from(self, read: Callable[[], object]) -> float | None:
        value = tf.get_static_value(self.as_tensor(read())) if tf.inside_function() else None
        return None if value is None else value.item()

    def discard_traces(self, traces: Sequence[Callable[[], object]]) -> bool:
        gc.collect()
        return not any(trace() for trace in traces)

    @contextlib.contextmanager
    def creating_state(self, like: Variable | None) -> Iterator[None]:
        value = None if like is None else _keras.storage(like)
        device = "" if value is None or tf.distribute.has_strategy() else value.device
        with tf.init_scope(), tf.device(device) if device else contextlib.nullcontext():
            yield

    def layout_of_rows(self, layout: object) -> object:
        return None

    def after(self, tensors: Sequence[Tensor]) -> Context:
        return tf.control_dependencies([tf.group(*tensors)] if tensors else [])

    def as_variable(self, variable: object) -> Variable | None:
        if not isinstance(variable, tf.Variable):
            return None
        name = variable.name.rpartition("/")[2].partition(":")[0]
        wrapped = keras.Variable(variable, dtype=variable.dtype.name, name=name)
        wrapped.constraint = variable.constraint
        return wrapped

    def as_tensor(self, value: object) -> Tensor:
        if isinstance(value, tf.SparseTensor):
            return tf.sparse.to_dense(value)
        return tf.convert_to_tensor(np.array(value) if isinstance(value, list | float) else value)

    def is_plain_gradient(self, gradient: Tensor, shape: tuple[int, ...]) -> bool:
        is_float = isinstance(gradient, tf.Tensor) and gradient.dtype.is_floating
        return is_float and gradient.shape == shape

    def with_shape(self, tensor: Tensor, shape: tuple[int, ...]) -> Tensor:
        return tensor if tensor.shape == shape else tf.ensure_shape(tensor, shape)

    def constant(self, value: object, dtype: str, like: Tensor) -> Tensor:
        return tf.constant(np.array(value, dtype))

    def arange(self, count: int, like: Tensor) -> Tensor:
        return tf.range(count)

    def copy(self, tensor: Tensor) -> Tensor:
        return tf.identity(tensor)  # tensors never change; a variable copies before it writes

    def known(self, tensor: Tensor) -> Any:
        is_eager = isinstance(tensor, tf.Tensor) and tf.executing_eagerly()
        return tensor.numpy().tolist() if is_eager and ":CPU:" in tensor.backing_device else tensor

    def read(self, variable: Variable) -> Tensor:
        return tf.convert_to_tensor(variable.value if _keras.stateless_scope() else local(variable))

    def write(self, variable: Variable, value: object) -> None:
        if not tf.is_tensor(value):
            value = self.constant(value, variable.dtype, None)
        if _keras.stateless_scope():
            variable.assign(value)
        else:
            local(variable).assign(tf.cast(value, variable.dtype), read_value=False)

    def check_writable(self, variable: Variable) -> None:
        if (
            not _keras.stateless_scope()
            and tf.distribute.has_strategy()
            and tf.distribute.get_strategy().num_replicas_in_sync > 1
            and not isinstance(_keras.storage(variable), tf.distribute.DistributedValues)
        ):
            raise ValueError(
                f"'{variable.path}' has no copy on each replica, so all of them would update the "
                "same one. Make and build the optimizer inside the `scope()` of a mirrored "
                "strategy."
            )

    def fetch(self, variable: Variable) -> Any:
        return self.read(variable).numpy().tolist() if tf.executing_eagerly() else None

    def assign(self, variable: Variable, value: object) -> None:
        stored = _keras.storage(variable)
        if tf.executing_eagerly() and local(variable) is not stored:
            # In a replica context, `assign` would switch to the next replica during a build.
            for copy in stored.values:
                copy.assign(tf.cast(value, variable.dtype))
        else:
            variable.assign(value)

    def when(self, flag: Flag, variables: Sequence[Variable], action: Effect) -> None:
        if isinstance(flag, bool):
            super().when(flag, variables, action)
        elif not _keras.stateless_scope():
            tf.cond(flag, action, lambda: None)
        else:
            old, act = [self.read(v) for v in variables], as_function(variables, action)
            assign_all(variables, tf.cond(flag, lambda: act(old), lambda: old, strict=True))

    def either_way(
        self, flag: Flag, compute: Callable[[], list[Tensor]], others: list[Tensor]
    ) -> list[Tensor]:
        if isinstance(flag, bool):
            return compute() if flag else others
        # `cond` unpacks a list of one.
        return tf.nest.flatten(tf.cond(flag, compute, lambda: others))

    def identity(self, like: Tensor) -> Tensor:
        return tf.eye(like.shape[-1], dtype=like.dtype)

    def has_fast_bfloat16(self, like: Tensor) -> bool:
        if not (gpus := tf.config.get_visible_devices("GPU")):
            return cpu_multiplies_bfloat16() and not is_under_xla()  # XLA would upcast to float32
        details = map(tf.config.experimental.get_device_details, gpus)
        return any(each.get("compute_capability", (0,))[0] >= 8 for each in details)

    def is_on_cpu(self, variable: Variable) -> bool:
        return "GPU" not in getattr(local(variable), "device", "")

    def may_branch_around_update(self, variable: Variable) -> bool:
        # On a GPU a conditional waits for the device, and under XLA it also copies the state.
        return self.is_on_cpu(variable)

    def fail_if(self, flag: Tensor, message: str, written: Sequence[Variable]) -> bool:
        if is_under_xla():
            return False  # XLA drops assertions
        with self.after([self.read(variable) for variable in written]):
            tf.debugging.Assert(~flag, [message])
        return True


tensors = TensorFlowTensors()
