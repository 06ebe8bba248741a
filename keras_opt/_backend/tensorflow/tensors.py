"""Variable access and control flow for a step on TensorFlow."""

import contextlib
from collections.abc import Callable, Iterator, Sequence
from typing import Any, TypeVar

import keras
import numpy as np
import tensorflow as tf
from keras import Variable
from tensorflow import Tensor

from keras_opt import _keras
from keras_opt._backend.common import cpu_multiplies_bfloat16, keras_ops_with

_Function = TypeVar("_Function", bound=Callable[..., Any])

RETRACES_BY_ITSELF = False
DIFFERENTIATES_STEPS = False
DTYPE_NAMES: dict[Any, str] = {}

ops: Any = keras_ops_with(
    # One op and no temporary, since a graph does not fuse a product with a sum.
    sum_of_squares=lambda x: 2 * tf.nn.l2_loss(x),
    size=lambda x: x.shape.num_elements() if x.shape.is_fully_defined() else tf.size(x),
)


def is_under_xla() -> bool:
    return tf.__internal__.get_enclosing_xla_context() is not None


def step_function(function: _Function) -> _Function:
    return tf.autograph.experimental.do_not_convert(function)


def uncompiled(function: _Function) -> _Function:
    return tf.autograph.experimental.do_not_convert(function)


def is_traced(tensor: Tensor) -> bool:
    return not tf.executing_eagerly()


def is_compiling() -> bool:
    return False


def would_be_frozen(value: Tensor) -> bool:
    return False


@contextlib.contextmanager
def creating_state(like: Variable | None) -> Iterator[None]:
    value = None if like is None else _keras.storage(like)
    device = "" if value is None or tf.distribute.has_strategy() else value.device
    with tf.init_scope(), tf.device(device) if device else contextlib.nullcontext():
        yield


def layout_of_rows(layout: Any) -> Any:
    return None


def after(tensors: Sequence[Tensor]) -> contextlib.AbstractContextManager[Any]:
    return tf.control_dependencies([tf.group(*tensors)] if tensors else [])


def as_variable(variable: Any) -> Variable | None:
    if not isinstance(variable, tf.Variable):
        return None
    name = variable.name.rpartition("/")[2].partition(":")[0]
    wrapped = keras.Variable(variable, dtype=variable.dtype.name, name=name)
    wrapped.constraint = variable.constraint
    return wrapped


def aliases(variable: Variable) -> tuple[Any, ...]:
    return (_keras.storage(variable),)


def as_tensor(value: Any) -> Tensor:
    if isinstance(value, tf.SparseTensor):
        return tf.sparse.to_dense(value)
    return tf.convert_to_tensor(np.array(value) if isinstance(value, list | float) else value)


def is_plain_tensor(value: Any) -> bool:
    return False


def is_plain_gradient(gradient: Any, shape: tuple[int, ...]) -> bool:
    return (
        isinstance(gradient, tf.Tensor) and gradient.dtype.is_floating and gradient.shape == shape
    )


def with_shape(tensor: Tensor, shape: tuple[int, ...]) -> Tensor:
    return tensor if tensor.shape == shape else tf.ensure_shape(tensor, shape)


def constant(value: Any, dtype: str, like: Tensor) -> Tensor:
    return tf.constant(np.array(value, dtype))


def arange(count: int, like: Tensor) -> Tensor:
    return tf.range(count)


def copy(tensor: Tensor) -> Tensor:
    return tf.identity(tensor)  # tensors never change; a variable copies before it writes


def _is_on_host(tensor: Tensor) -> bool:
    return ":CPU:" in tensor.backing_device


def known(tensor: Tensor) -> Any:
    if isinstance(tensor, tf.Tensor) and tf.executing_eagerly() and _is_on_host(tensor):
        return tensor.numpy().tolist()
    return tensor


def local(variable: Variable) -> Any:
    """The `tf.Variable` behind `variable`. In a replica context, that replica's copy."""
    value = _keras.storage(variable)
    if isinstance(value, tf.distribute.DistributedValues) and tf.distribute.has_strategy():
        return value if tf.distribute.in_cross_replica_context() else value._get()
    return value


def read(variable: Variable) -> Tensor:
    return tf.convert_to_tensor(variable.value if _keras.stateless_scope() else local(variable))


def write(variable: Variable, value: Any) -> None:
    if not tf.is_tensor(value):
        value = constant(value, variable.dtype, None)
    if _keras.stateless_scope():
        variable.assign(value)
    else:
        local(variable).assign(tf.cast(value, variable.dtype), read_value=False)


def check_writable(variable: Variable) -> None:
    if (
        not _keras.stateless_scope()
        and tf.distribute.has_strategy()
        and tf.distribute.get_strategy().num_replicas_in_sync > 1
        and not isinstance(_keras.storage(variable), tf.distribute.DistributedValues)
    ):
        raise ValueError(
            f"'{variable.path}' has no copy on each replica, so all of them would update the same "
            "one. Make and build the optimizer inside the `scope()` of a mirrored strategy."
        )


def fetch(variable: Variable) -> Any:
    return read(variable).numpy().tolist() if tf.executing_eagerly() else None


def poll(variable: Variable) -> Any:
    return None


def assign(variable: Variable, value: Any) -> None:
    stored = _keras.storage(variable)
    if tf.executing_eagerly() and local(variable) is not stored:
        # In a replica context, `assign` would switch to the next replica in the middle of a build.
        for copy in stored.values:
            copy.assign(tf.cast(value, variable.dtype))
    else:
        variable.assign(value)


def when(flag: Any, variables: Sequence[Variable], action: Callable[[], None]) -> None:
    if isinstance(flag, bool):
        if flag:
            action()
    elif not _keras.stateless_scope():
        tf.cond(flag, action, lambda: None)
    else:

        def act() -> list[Tensor]:
            with _keras.nested_stateless_scope():
                action()
                return [read(variable) for variable in variables]

        results = tf.cond(
            flag, act, lambda: [read(variable) for variable in variables], strict=True
        )
        for variable, result in zip(variables, results, strict=True):
            variable.assign(result)


def either_way(
    flag: Any, compute: Callable[[], list[Tensor]], others: list[Tensor]
) -> list[Tensor]:
    if isinstance(flag, bool):
        return compute() if flag else others
    return tf.nest.flatten(tf.cond(flag, compute, lambda: others))  # `cond` unpacks a list of one


def on_device_of(variable: Variable) -> contextlib.AbstractContextManager[Any]:
    return contextlib.nullcontext()


def identity(like: Tensor) -> Tensor:
    return tf.eye(like.shape[-1], dtype=like.dtype)


def has_fast_bfloat16(like: Tensor) -> bool:
    if not (gpus := tf.config.get_visible_devices("GPU")):
        return cpu_multiplies_bfloat16() and not is_under_xla()  # XLA would upcast to float32
    details = map(tf.config.experimental.get_device_details, gpus)
    return any(each.get("compute_capability", (0,))[0] >= 8 for each in details)


def is_on_cpu(variable: Variable) -> bool:
    return "GPU" not in getattr(local(variable), "device", "")


def may_branch_around_update(variable: Variable) -> bool:
    # On a GPU a conditional waits for the device, and under XLA it also copies the state.
    return is_on_cpu(variable)


update_when = when


def fail_if(flag: Tensor, message: str, written: Sequence[Variable]) -> bool:
    if is_under_xla():
        return False  # XLA drops assertions
    with after([read(variable) for variable in written]):
        tf.debugging.Assert(~flag, [message])
    return True
