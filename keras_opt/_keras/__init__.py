"""Every use of a private Keras name. When a new Keras breaks something, look here first."""

import contextlib
import copy
import functools
import inspect
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import keras
from keras.src.backend import compute_output_spec
from keras.src.backend.common.stateless_scope import get_stateless_scope
from keras.src.models.functional import Functional

from keras_opt._types import KerasOptimizer, Tensor, Variable

stateless_scope: Callable[[], Any] = get_stateless_scope

EXPORTED_BATCH_SIZE = "batch"  # the symbol for an open first axis, in an export from JAX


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


def is_observed(variable: Variable) -> bool:
    return isinstance(variable, ObservedVariable)


def pass_for_a_loss_scaler(optimizer: KerasOptimizer) -> None:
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
    twin = type(cls.__name__, (cls, keras.optimizers.LossScaleOptimizer), namespace)
    package, _, name = keras.saving.get_registered_name(cls).rpartition(">")
    if package:  # save the subclass under the original's name, and load it as the original
        for each in (twin, cls):
            keras.saving.register_keras_serializable(package, name)(each)
    return twin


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


def stand_in(variable: Any, value: Tensor) -> Variable:
    """An untracked shallow copy of `variable` that holds `value`, without copying the tensor."""
    own = copy.copy(variable)
    own._value, own._shape, own._ndim, own._layout = value, tuple(value.shape), value.ndim, None
    return own


def set_shape(variable: Any, shape: Sequence[int]) -> None:
    variable._shape = tuple(shape)


def initialize_anew(variable: Any, value: Tensor) -> None:
    """Replaces the framework object behind `variable` with a new one that holds `value`."""
    variable._initialize(value)


def stop_autocast(variable: Any) -> None:
    variable._autocast = False


def leave_inputs_alone(layer: keras.Layer) -> None:
    """Stops `__call__` from converting the inputs, for a layer that converts them itself."""
    layer._convert_input_args, layer._allow_non_tensor_positional_args = False, True


def note_new_call(layer: keras.Layer) -> None:
    """Refreshes Keras's cached signature of `call`, after the layer's class has changed."""
    layer._call_signature = inspect.signature(layer.call)


def is_graph(layer: keras.Layer) -> bool:
    """Whether `layer` is exactly a Functional or Sequential model, and not a subclass."""
    return type(layer) in (Functional, keras.Sequential)


def forget_compiled_steps(model: keras.Model) -> None:
    model.train_function = model.test_function = model.predict_function = None


def impersonate(master: Any, variable: Variable, optimizer: KerasOptimizer) -> None:
    """Makes a stock optimizer treat `master` like `variable`: same name, constraint and decay."""
    master._name, master._path = variable.name, variable.path
    master.constraint = variable.constraint
    for part in (optimizer, *getattr(optimizer, "optimizers", ())):
        excluded: set[Any] = getattr(part, "_exclude_from_weight_decay", set())
        if part._var_key(variable) in excluded:
            excluded.add(part._var_key(master))


def built_variables(optimizer: KerasOptimizer) -> list[Variable]:
    return list(optimizer._trainable_variables)


def mark_built(optimizer: KerasOptimizer, variables: Sequence[Variable]) -> None:
    # Bypass Keras's tracking, which would count the model's variables as the optimizer's own.
    object.__setattr__(optimizer, "_trainable_variables", list(variables))
    optimizer.built = True


def call_counter(optimizer: KerasOptimizer) -> Variable:
    """The variable that counts calls of `apply`. `iterations` counts only the updates."""
    return optimizer._iterations


def tracked_variables(optimizer: KerasOptimizer) -> list[Variable]:
    return list(optimizer._variables)


def rate_source(optimizer: KerasOptimizer) -> Any:
    """The variable, schedule or callable behind `learning_rate`."""
    return optimizer._learning_rate


def set_rate_source(optimizer: KerasOptimizer, source: Any) -> None:
    optimizer._learning_rate = source


def publish_ema(optimizer: KerasOptimizer, averages: Sequence[Variable | None]) -> None:
    """Puts `use_ema`'s averages where `SwapEMAWeights` looks for them."""
    object.__setattr__(optimizer, "_model_variables_moving_average", list(averages))


def forward_ema(wrapper: KerasOptimizer, inner: KerasOptimizer) -> None:
    """Exposes `inner`'s EMA on `wrapper`, since `SwapEMAWeights` looks only one level deep."""
    averages = getattr(inner, "_model_variables_moving_average", None)
    own, theirs = list(map(id, built_variables(wrapper))), list(map(id, built_variables(inner)))
    if averages is not None and set(own) == set(theirs):
        by_id = dict(zip(theirs, averages, strict=True))
        publish_ema(wrapper, [by_id[key] for key in own])


def serialized(optimizer: KerasOptimizer) -> dict[str, Any]:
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


def sync_state(model: keras.Model) -> None:
    """Copies values back into the variables, which JAX's trainer leaves empty during an epoch."""
    for name in ("state_sync", "jax_state_sync"):  # the second is Keras 3.15's
        if hasattr(model, name):
            getattr(model, name)()
            return


def sublayers(model: keras.Layer) -> list[keras.Layer]:
    return list(model._flatten_layers())


def statistics_of(model: keras.Layer) -> list[Variable]:
    """The moving means and variances of the batch normalization layers that are not frozen."""
    layers = (x for x in sublayers(model) if isinstance(x, keras.layers.BatchNormalization))
    return [
        v for x in layers if x.built and x.trainable for v in (x.moving_mean, x.moving_variance)
    ]


def divert_loading(optimizer: KerasOptimizer, receive: Callable[[Any], None] | None) -> None:
    """Replaces the optimizer's `load_own_variables` with `receive`. None restores it."""
    optimizer.__dict__.pop("load_own_variables", None)
    if receive:
        optimizer.__dict__["load_own_variables"] = receive


def stock_slots(optimizer: KerasOptimizer, attribute: str) -> dict[int, Variable]:
    """The slots in a stock optimizer's `attribute`, keyed by the id of the trained variable."""
    slots = getattr(optimizer, attribute, None) or ()
    pairs = zip(built_variables(optimizer), slots, strict=False)
    return {id(variable): slot for variable, slot in pairs if slot is not None}


def decays(optimizer: KerasOptimizer, variable: Variable) -> bool:
    """Whether `variable` is not excluded from the optimizer's weight decay. Works before build."""
    if optimizer._var_key(variable) in getattr(optimizer, "_exclude_from_weight_decay", ()):
        return False
    pattern = getattr(optimizer, "_exclude_from_weight_decay_pattern", None)
    return pattern is None or not pattern.search(variable.name)


def has_stepped(model: keras.Model) -> bool:
    """Whether Keras has trained this model since it was compiled or loaded."""
    return model.train_function is not None


def replace_optimizer(model: keras.Model, optimizer: KerasOptimizer) -> None:
    """Sets the model's optimizer without resetting metrics as `compile` does. Works in `fit`."""
    model.optimizer = model._compile_config.config["optimizer"] = optimizer
    if model.train_function is not None:
        model.make_train_function(force=True)


def accumulated_gradients(optimizer: KerasOptimizer) -> dict[int, Variable]:
    """A stock optimizer's gradient accumulators, keyed by the id of the trained variable."""
    return stock_slots(optimizer, "_accumulated_gradients")


def overridden_hooks(cls: type) -> list[str]:
    """The methods called by Keras's `apply` that a subclass from outside Keras overrides."""
    base = keras.optimizers.Optimizer
    hooks = ("update_step", "_clip_gradients", "_apply_weight_decay", "_backend_update_step")
    own = [c for c in cls.__mro__ if issubclass(c, base) and not c.__module__.startswith("keras.")]
    return [
        hook for hook in (*hooks, "_backend_apply_gradients") if any(hook in vars(c) for c in own)
    ]


def around_saving(checkpoint: keras.callbacks.ModelCheckpoint, context: Callable[[], Any]) -> None:
    """Makes `checkpoint` write its files inside `context()`."""

    def save(*args: Any, **kwargs: Any) -> None:
        with context():
            type(checkpoint)._save_model(checkpoint, *args, **kwargs)

    checkpoint._save_model = save


@contextlib.contextmanager
def observing_moments(
    layer: keras.layers.BatchNormalization, observe: Callable[..., None]
) -> Iterator[None]:
    """Calls observe(inputs, mask, mean, variance) for each batch that `layer` normalizes."""
    moments = layer._moments

    def observed(inputs: Tensor, mask: Tensor) -> tuple[Tensor, Tensor]:
        mean, variance = moments(inputs, mask)
        observe(inputs, mask, mean, variance)
        return mean, variance

    object.__setattr__(layer, "_moments", observed)
    try:
        yield
    finally:
        object.__delattr__(layer, "_moments")
