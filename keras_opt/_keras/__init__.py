"""Every use of a private Keras name. When a new Keras breaks something, look here first.

If Keras renames one, the user must get an error. A plain read fails by itself. A write goes through
`_overwrite`, and a name that Keras defines only at times is checked with `_require`.
"""

import contextlib
import copy
import functools
import inspect
from collections.abc import Callable, Iterator, Sequence
from types import FunctionType
from typing import Any

import keras
from keras.src.backend import compute_output_spec
from keras.src.backend.common.stateless_scope import get_stateless_scope
from keras.src.models.functional import Functional

from keras_opt._types import Config, KerasOptimizer, Store, Tensor, Variable

stateless_scope: Callable[[], keras.StatelessScope | None] = get_stateless_scope

EXPORTED_BATCH_SIZE = "batch"  # the symbol for an open first axis, in an export from JAX


def changed(what: str) -> RuntimeError:
    return RuntimeError(
        f"keras_opt relies on {what}, which Keras {keras.version()} does not have. Upgrade "
        "keras_opt, or install an earlier Keras."
    )


def _overwrite(owner: object, **values: object) -> None:
    """Sets attributes that Keras has set before, without Keras's tracking."""
    for name, value in values.items():
        if not hasattr(owner, name):
            raise changed(f"`{type(owner).__name__}.{name}`")
        object.__setattr__(owner, name, value)


def _require(function: FunctionType, *names: str) -> None:
    if missing := set(names) - set(function.__code__.co_names):
        raise changed(f"`{min(missing)}` in `{function.__qualname__}`")


# Variables.


def call_on_placeholders(function: Callable[[list[Tensor]], object], specs: list[Any]) -> None:
    """Runs `function` for its errors alone, on tensors that have shapes and types but no values."""
    compute_output_spec(function, specs)


@contextlib.contextmanager
def nested_stateless_scope() -> Iterator[None]:
    """A stateless scope that inherits the enclosing scope's values, which Keras's does not do."""
    scope = keras.StatelessScope(initialize_variables=False)
    if enclosing := stateless_scope():
        scope.state_mapping.update(enclosing.state_mapping)
    with scope:
        yield


def assign_any_shape(variable: Variable, value: Tensor) -> None:
    """Assigns without a shape check in a stateless scope, so that `value` can be one shard."""
    if scope := stateless_scope():
        scope.add_update((variable, value))
    else:
        variable.assign(value)


class ObservedVariable(keras.Variable):
    """An integer variable that calls `after_assign` with each value that is assigned to it.

    Keras has no other hook at the point where JAX's trainer writes its results back to the
    variables.
    """

    def __init__(self, name: str, after_assign: Callable[[Tensor], None]) -> None:
        super().__init__("zeros", shape=(), dtype="int", trainable=False, name=name)
        self._after_assign = after_assign

    def assign(self, value: Any) -> Tensor:
        stored = super().assign(value)
        self._after_assign(value)
        return stored


def storage(variable: Any) -> Any:
    """The framework object behind `variable`. `variable.value` is slower than a small update."""
    return variable._value


def storages(variables: Sequence[Any]) -> list[Any]:
    return [variable._value for variable in variables]


def constrained(variables: Sequence[Any]) -> list[int]:
    """The indices of the variables with a constraint. Not cached: one can be set at any time."""
    return [i for i, variable in enumerate(variables) if variable._constraint is not None]


def layout_of(variable: Any) -> Any:
    return variable._layout


def stand_in(variable: Variable, value: Tensor) -> Variable:
    """An untracked shallow copy of `variable` that holds `value`, without copying the tensor."""
    own = copy.copy(variable)
    vars(own).pop("assign", None)  # which would write to the original
    _overwrite(own, _value=value, _shape=tuple(value.shape), _ndim=value.ndim, _layout=None)
    return own


def set_shape(variable: Variable, shape: Sequence[int]) -> None:
    _overwrite(variable, _shape=tuple(shape))


def initialize_anew(variable: Any, value: Tensor) -> None:
    """Replaces the framework object behind `variable` with a new one that holds `value`."""
    variable._initialize(value)


def stop_autocast(variable: Variable) -> None:
    _overwrite(variable, _autocast=False)


# Layers and models.


def leave_inputs_alone(layer: keras.Layer) -> None:
    """Stops `__call__` from converting the inputs, for a layer that converts them itself."""
    _overwrite(layer, _convert_input_args=False, _allow_non_tensor_positional_args=True)


def note_new_call(layer: keras.Layer) -> None:
    """Refreshes Keras's cached signature of `call`, after the layer's class has changed."""
    _overwrite(layer, _call_signature=inspect.signature(layer.call))


def is_graph(layer: keras.Layer) -> bool:
    """Whether `layer` is exactly a Functional or Sequential model, and not a subclass."""
    return type(layer) in (Functional, keras.Sequential)


def forget_compiled_steps(model: keras.Model) -> None:
    _overwrite(model, train_function=None, test_function=None, predict_function=None)


def sync_state(model: keras.Layer) -> None:
    """Copies values back into the variables, which JAX's trainer leaves empty during an epoch."""
    callback = keras.callbacks.Callback()
    callback.set_model(model)
    _ = callback.model  # the public way to do it


def sublayers(model: keras.Layer) -> list[keras.Layer]:
    return list(model._flatten_layers())


def layers_directly_in(layer: keras.Layer) -> list[keras.Layer]:
    return list(layer._flatten_layers(include_self=False, recursive=False))


def outputs_of_graph(layer: keras.Layer) -> list[keras.KerasTensor]:
    """Empty unless `layer` is a Functional model, or a Sequential one that has a graph."""
    is_linked = isinstance(layer, Functional | keras.Sequential)
    return list(getattr(layer, "outputs", None) or ()) if is_linked else []


def source_of(tensor: keras.KerasTensor) -> tuple[keras.Operation, list[keras.KerasTensor]]:
    """The operation that made a graph's tensor, and its inputs in that call."""
    operation, call, _ = tensor._keras_history
    return operation, list(operation._inbound_nodes[call].input_tensors)


def is_model_input(value: object) -> bool:
    is_in_graph = isinstance(value, keras.KerasTensor) and hasattr(value, "_keras_history")
    return is_in_graph and isinstance(source_of(value)[0], keras.layers.InputLayer)


def statistics_of(model: keras.Layer) -> list[Variable]:
    """The moving means and variances of the batch normalization layers that are not frozen."""
    layers = (x for x in sublayers(model) if isinstance(x, keras.layers.BatchNormalization))
    return [
        v for x in layers if x.built and x.trainable for v in (x.moving_mean, x.moving_variance)
    ]


@contextlib.contextmanager
def around_saving(
    checkpoint: keras.callbacks.ModelCheckpoint,
    before: Callable[[], None],
    after: Callable[[], None],
) -> Iterator[None]:
    """In this context, `checkpoint` calls `before` and `after` around each save."""
    plain = checkpoint._save_model

    def save(*args: object, **kwargs: object) -> None:
        before()
        try:
            plain(*args, **kwargs)
        finally:
            after()

    checkpoint._save_model = save
    try:
        yield
    finally:
        checkpoint._save_model = plain


# Optimizers.


def pass_for_a_loss_scaler(optimizer: Any) -> None:
    """Makes `optimizer` an instance of LossScaleOptimizer, by changing its class to a subclass.

    Under `mixed_float16`, `compile` adds Keras's own scaler around any optimizer that is not one,
    and the loss would be scaled twice. The class must change per instance, because whether a
    wrapper has a scaler depends on the optimizers inside it.
    """
    if not isinstance(optimizer, keras.optimizers.LossScaleOptimizer):
        optimizer.__class__ = _with_loss_scaler_base(optimizer.__class__)


@functools.cache
def _with_loss_scaler_base(cls: Any) -> type:
    namespace = {"__module__": cls.__module__, "__doc__": cls.__doc__}
    # Pickle names a class by its module and name, which lead to the original.
    namespace["_unpickle_model"] = cls._unpickle_model
    subclass = type(cls.__name__, (cls, keras.optimizers.LossScaleOptimizer), namespace)
    package, _, name = keras.saving.get_registered_name(cls).rpartition(">")
    if package:  # save the subclass under the original's name, and load it as the original
        for each in (subclass, cls):
            keras.saving.register_keras_serializable(package, name)(each)
    return subclass


def held_by(optimizer: KerasOptimizer) -> list[KerasOptimizer]:
    """The optimizers directly inside a stock wrapper, such as LossScaleOptimizer."""
    inner = getattr(optimizer, "inner_optimizer", None)
    return [inner] if inner else list(getattr(optimizer, "optimizers", ()))


def impersonate(master: Variable, variable: Variable, optimizer: Any) -> None:
    """Makes a stock optimizer treat `master` like `variable`: same name, constraint and decay."""
    _overwrite(master, _name=variable.name, _path=variable.path)
    master.constraint = variable.constraint
    parts: list[Any] = [optimizer, *held_by(optimizer)]
    for part in parts:
        if not decays(part, variable):
            part._exclude_from_weight_decay.add(part._var_key(master))


def decays(optimizer: Any, variable: Variable) -> bool:
    """Whether `variable` is not excluded from a stock optimizer's decay. Works before the build."""
    names = "_exclude_from_weight_decay", "_exclude_from_weight_decay_pattern"
    _require(keras.optimizers.Optimizer.exclude_from_weight_decay, *names)
    keys, pattern = (getattr(optimizer, name, None) for name in names)
    is_named = pattern and pattern.search(variable.name)
    return not (is_named or optimizer._var_key(variable) in (keys or ()))


def built_variables(optimizer: Any) -> list[Variable]:
    return list(optimizer._trainable_variables)


def mark_built(optimizer: KerasOptimizer, variables: Sequence[Variable]) -> None:
    _overwrite(optimizer, _trainable_variables=list(variables), built=True)


def call_counter(optimizer: Any) -> Variable:
    """The variable that counts calls of `apply`. `iterations` counts only the updates."""
    return optimizer._iterations


def tracked_variables(optimizer: Any) -> list[Variable]:
    """Its own variables, without those of the optimizers inside it."""
    return list(optimizer._variables)


def set_tracked_variables(optimizer: Any, variables: Sequence[Variable]) -> None:
    """With a new list, since TensorFlow cannot checkpoint one that has lost an item."""
    _overwrite(optimizer, _variables=type(optimizer._variables)(list(variables)))
    stores = optimizer._tracker.config
    stores["variables"] = stores["variables"][0], optimizer._variables


def rate_source(optimizer: Any) -> Any:
    """The variable, schedule or callable behind `learning_rate`."""
    return optimizer._learning_rate


def set_rate_source(optimizer: KerasOptimizer, source: object) -> None:
    _overwrite(optimizer, _learning_rate=source)


EMA, SUMS = "_model_variables_moving_average", "_accumulated_gradients"  # for `stock_slots`


def stock_slots(optimizer: KerasOptimizer, attribute: str) -> dict[int, Variable]:
    """The slots in a built optimizer's `attribute`, keyed by the id of the trained variable."""
    if not hasattr(optimizer, attribute):
        raise changed(f"`{type(optimizer).__name__}.{attribute}`")
    variables, slots = built_variables(optimizer), getattr(optimizer, attribute)
    is_shared = isinstance(slots, keras.Variable)
    pairs = zip(variables, [slots] * len(variables) if is_shared else slots, strict=True)
    return {id(variable): slot for variable, slot in pairs if slot is not None}


def publish_ema(optimizer: KerasOptimizer, averages: dict[int, Variable]) -> None:
    """Puts `use_ema`'s averages where `SwapEMAWeights` looks. It raises if it looks elsewhere."""
    object.__setattr__(optimizer, EMA, [averages.get(id(v)) for v in built_variables(optimizer)])


def serialized(optimizer: KerasOptimizer) -> Config:
    """Serializes `optimizer` so that any backend can load it.

    On torch, Keras would name its torch-specific optimizer classes, which no other backend can run.
    """

    def portable(config: Any) -> Any:
        if isinstance(config, list):
            return [portable(item) for item in config]
        if not isinstance(config, dict):
            return config
        if str(config.get("module")).startswith("keras.src.backend.torch.optimizers"):
            config = {**config, "module": "keras.optimizers", "registered_name": None}
        return {key: portable(value) for key, value in config.items()}

    return portable(keras.saving.serialize_keras_object(optimizer))


def divert_loading(optimizer: KerasOptimizer, receive: Callable[[Store], None] | None) -> None:
    """Replaces the optimizer's `load_own_variables` with `receive`. None restores it."""
    vars(optimizer).pop("load_own_variables", None)
    if receive:
        vars(optimizer)["load_own_variables"] = receive


def overridden_hooks(cls: type) -> list[str]:
    """The methods of Keras's own step that `cls` overrides: `update_step`, and private ones."""
    base = keras.optimizers.Optimizer
    own = [c for c in cls.__mro__ if issubclass(c, base) and not c.__module__.startswith("keras.")]
    names = (name for each in own for name in vars(each) if not name.startswith("__"))
    hooks = (name for name in names if name == "update_step" or name.startswith("_"))
    return [name for name in hooks if isinstance(getattr(base, name, None), FunctionType)]
