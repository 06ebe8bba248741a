"""Builds an optimizer's constructor, checks and config from the arguments that it declares."""

from collections.abc import Callable
from typing import Any, ClassVar, Self, TypeVar

import keras

from keras_opt import _checks, _keras
from keras_opt._arguments.declarations import Argument, constructor, take_declarations
from keras_opt._arguments.groups import check_count
from keras_opt._arguments.schedules import serialized
from keras_opt._optimizer.nesting import Nesting
from keras_opt._saving.format import FORMAT_VERSION, check_version
from keras_opt._state.state import State
from keras_opt._types import Config

# Keras's methods are called on this class and not through `super()`, which could reach
# LossScaleOptimizer. A wrapper has that base only so that `compile` does not scale the loss again.
KerasBase: Any = keras.optimizers.Optimizer

MOST_WRAPPERS = 32  # around one another
BUILT_IN: dict[str, type["Configurable"]] = {}  # the package's own optimizers, by kind

_BEFORE_FORMAT_3 = {"use_average": False, "skip_nonfinite": False, "stochastic_rounding": False}

_Class = TypeVar("_Class", bound=type["Configurable"])


def saved_as(kind: str) -> Callable[[_Class], _Class]:
    """Declares one of the package's optimizers. Files name it by `kind`, wherever it moves."""

    def declare(cls: _Class) -> _Class:
        cls._kind, BUILT_IN[kind] = kind, cls
        return keras.saving.register_keras_serializable("keras_opt", kind)(cls)

    return declare


class Configurable(KerasBase):
    _arguments: ClassVar[dict[str, Argument]] = {}
    _kind: ClassVar[str] = ""  # a user's subclass inherits it

    def __init_subclass__(cls, **kwargs: object) -> None:
        super().__init_subclass__(**kwargs)
        inherited, cls._arguments = cls._arguments, take_declarations(cls, cls._arguments)
        if cls._arguments != inherited and "__init__" not in vars(cls):
            cls.__init__ = constructor(Configurable.__init__, cls._arguments)  # type: ignore[method-assign]

    def __init__(self, *_: Any, **given: Any) -> None:
        """Called by each subclass's generated `__init__`, with all arguments by name."""
        kind, given = self._kind or type(self).__name__, self._known_arguments(given)
        values = {
            name: declared.check(name, given.get(name, declared.default))
            for name, declared in self._arguments.items()
        }
        if hooks := _keras.overridden_hooks(type(self)):
            raise TypeError(
                f"{type(self).__name__} overrides `{hooks[0]}`, which a keras_opt optimizer never "
                "calls: its whole step is one kernel. To change a rule's formula, override its "
                "`update`. To change the gradients, override `apply` of the outermost optimizer. "
                "To keep the code as it is, subclass the class in `keras.optimizers`."
            )
        # Passing a callable stops Keras from creating a learning rate variable.
        KerasBase.__init__(self, learning_rate=_no_rate, name=values.pop("name"))
        self._state = State(self, kind)
        self._take_arguments(values)
        self._check_combination()
        self._declare_state()
        Nesting(self).check_release()
        self._is_constructed = True

    # What subclasses supply.

    def _known_arguments(self, given: dict[str, Any]) -> dict[str, Any]:
        """The constructor's arguments. Raises for one that is not declared."""
        unknown = {key: value for key, value in given.items() if key not in self._arguments}
        advice = "Leave it out."
        if "learning_rate" not in self._arguments:
            advice = (
                "The learning rate, clipping, decay and accumulation are arguments of the "
                "optimizer inside it."
            )
        _checks.no_others(self._kind or type(self).__name__, unknown, self._arguments, advice)
        return given

    def _take_arguments(self, values: dict[str, Any]) -> None:
        """Stores checked arguments: all of them in the constructor, and later one at a time."""
        for name, value in values.items():
            KerasBase.__setattr__(self, name, value)

    def _check_combination(self) -> None:
        """Raises if arguments that are each valid conflict with one another."""

    def _declare_state(self) -> None:
        """Tells `_state` of its copies, its average, and the numbers that precede the build."""

    # Setting an argument later.

    def __setattr__(self, name: str, value: object) -> None:
        is_public = "_is_constructed" in vars(self) and not name.startswith("_")
        # A property, such as `learning_rate`, does its own checking.
        if not is_public or name in ("name", "built") or hasattr(type(self), name):
            KerasBase.__setattr__(self, name, value)
        elif declared := self._arguments.get(name):
            self._set_argument(name, declared.check(name, value))
        else:
            states = Nesting(self).states
            settings = {name for state in states for name in state.optimizer._arguments}  # type: ignore[attr-defined]
            if self._is_built_in() and (meant := _checks.our_names_for(name, settings)):
                raise AttributeError(f"There is no setting `{name}`. Set {' and '.join(meant)}.")
            KerasBase.__setattr__(self, name, value)

    def _is_built_in(self) -> bool:
        """Whether no subclass may have its own use for an attribute."""
        return type(self).__module__.startswith("keras_opt.")

    def _set_argument(self, name: str, new: object) -> None:
        if new == (old := getattr(self, name)):
            return
        if self._arguments[name].is_fixed and self.built:
            raise cannot_change(f"`{name}`")
        self._state.compiled.discard(name)
        try:
            self._take_arguments({name: new})
            Nesting(self).replan()
        except Exception:
            self._take_arguments({name: old})
            Nesting(self).replan()
            raise

    # The config.

    def get_config(self) -> Config:
        self._check_combination()
        names = (name for name in self._arguments if name != "learning_rate")
        own = {name: serialized(getattr(self, name)) for name in names}
        return {"format_version": FORMAT_VERSION, **own}

    @classmethod
    def from_config(cls, config: Config, custom_objects: Any = None) -> Self:
        return cls(**cls._arguments_in(config, custom_objects))

    @classmethod
    def _arguments_in(cls, config: Config, custom_objects: Any) -> Config:
        """A run keeps the defaults that it was saved with."""
        is_old = config.get("format_version", FORMAT_VERSION) < 3
        old = {name: x for name, x in _BEFORE_FORMAT_3.items() if is_old and name in cls._arguments}
        return old | _arguments_in(config, custom_objects)


def _arguments_in(config: Config, custom_objects: Any) -> Config:
    """A constructor's arguments, from a config of any format."""
    config = dict(config)
    check_version(config.pop("format_version", FORMAT_VERSION), "config")
    check_count(config.get("groups"))
    check_depth(_depth(config))
    if config.pop("any_combination", False):  # release 0.1 saved conflicts. These had no effect
        if not config.get("use_ema", True):
            config["ema_overwrite_frequency"] = None
        if config.get("clipnorm") and config.get("global_clipnorm"):
            config["clipnorm"] = None
        if "max_average_window" in config:
            config["max_average_window"] = config["min_average_window"]
        if "init_scale" in config:
            config["init_scale"] = config["min_loss_scale"]
    return {name: _with_objects(value, custom_objects) for name, value in config.items()}


def check_depth(wrappers: int) -> None:
    if wrappers > MOST_WRAPPERS:
        raise ValueError(f"An optimizer can be inside at most {MOST_WRAPPERS} wrappers. Use fewer.")


def _depth(config: Config) -> int:
    """How deep optimizers are nested in `config`. It stops counting past the limit."""
    level, depth = [config], -1
    while level and depth <= MOST_WRAPPERS:
        held = (each.get(name) for each in level for name in ("inner_optimizer", "dense", "sparse"))
        by_table = (
            [x.get("optimizer") for x in each] if isinstance(each, list) else [each]
            for each in held
        )
        level = [
            x["config"] for each in by_table for x in each if isinstance(x, dict) and "config" in x
        ]
        depth += 1
    return depth


def _with_objects(value: Any, custom_objects: Any) -> Any:
    """Returns `value` with every serialized Keras object in it deserialized."""
    if isinstance(value, dict) and "class_name" in value:
        return keras.saving.deserialize_keras_object(value, custom_objects)
    if isinstance(value, dict):
        return {key: _with_objects(each, custom_objects) for key, each in value.items()}
    return [_with_objects(x, custom_objects) for x in value] if isinstance(value, list) else value


def cannot_change(what: str) -> ValueError:
    return ValueError(
        f"{what} cannot change once the optimizer is built. Make a new optimizer, and keep the "
        "state with `keras_opt.carry_state`."
    )


def _no_rate() -> float:
    raise AttributeError("This optimizer has no learning rate of its own.")
