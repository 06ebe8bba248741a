"""Builds an optimizer's constructor, checks and config from the arguments that it declares."""

import contextvars
import dataclasses
import functools
import warnings
from collections.abc import Callable
from typing import Any, ClassVar, Self

import keras

from keras_opt import _checks, _keras
from keras_opt._arguments.declarations import (
    Argument,
    signature_of,
    take_declarations,
    with_signature,
)
from keras_opt._arguments.schedules import OrSchedule, serialized
from keras_opt._saving.format import FORMAT_VERSION, check_version
from keras_opt._types import Config

# Keras's methods are called on this class and not through `super()`, which could reach
# LossScaleOptimizer. A wrapper has that base only so that `compile` does not scale the loss again.
KerasBase: Any = keras.optimizers.Optimizer

# Set while loading a config marked "any_combination": its arguments were changed one at a time
# after construction, to a combination that the constructor would refuse.
_takes_any_combination = contextvars.ContextVar("takes_any_combination", default=False)


class Configurable(KerasBase):
    _arguments: ClassVar[dict[str, Argument]] = {}
    _kind: ClassVar[str] = ""  # names the class in saved files; a user's subclass inherits it
    _advice_on_unknown_arguments: ClassVar[str] = "Leave it out."
    _is_in_compiled_step = False  # whether a compiled step holds its arguments as constants

    def __init_subclass__(cls, **kwargs: object) -> None:
        super().__init_subclass__(**kwargs)
        inherited, cls._arguments = cls._arguments, take_declarations(cls, cls._arguments)
        for name, declared in cls._arguments.items():
            if cls._takes_a_schedule(name) and not isinstance(declared.check, OrSchedule):
                cls._arguments[name] = dataclasses.replace(
                    declared, check=OrSchedule(declared.check)
                )
        is_mere_base = cls.__module__.startswith("keras_opt._optimizer")
        if not is_mere_base and (cls.__module__.startswith("keras_opt.") or not cls._kind):
            cls._kind = cls.__name__
        if cls._arguments != inherited and "__init__" not in vars(cls):
            init = with_signature(Configurable.__init__, signature_of(cls._arguments))
            cls.__init__ = init  # type: ignore[method-assign]

    def __init__(self, *_: Any, **given: Any) -> None:
        """Called by each subclass's generated `__init__`, with all arguments by name."""
        unknown = {key: value for key, value in given.items() if key not in self._arguments}
        _checks.no_others(self._kind, unknown, self._arguments, self._advice_on_unknown_arguments)
        values = {
            name: declared.check(name, given.get(name, declared.default))
            for name, declared in self._arguments.items()
        }
        # Passing a callable stops Keras from creating a learning rate variable.
        KerasBase.__init__(self, learning_rate=_no_rate, name=values.pop("name"))
        self._take_arguments(values)
        if not _takes_any_combination.get():
            self._check_combination()
        self._set_up()
        if hooks := _keras.overridden_hooks(type(self)):
            warnings.warn(
                f"{type(self).__name__} overrides `{hooks[0]}`, which a keras_opt optimizer never "
                "calls: its whole step is one kernel. To change a rule's formula, override its "
                "`update`. To change the gradients, override `apply` of the outermost optimizer.",
                stacklevel=3,
            )
        self._is_constructed = True

    # What subclasses supply.

    @classmethod
    def _takes_a_schedule(cls, argument: str) -> bool:
        return False

    def _take_arguments(self, values: dict[str, Any]) -> None:
        for name, value in values.items():
            setattr(self, name, value)

    def _check_combination(self) -> None:
        """Raises if arguments that are each valid conflict with one another."""

    def _set_up(self) -> None:
        """The rest of the constructor."""

    def _use_new_arguments(self) -> None:
        """Makes later steps use the current arguments, or raises if that is not possible."""

    # Setting an argument later.

    def __setattr__(self, name: str, value: object) -> None:
        is_public = "_is_constructed" in vars(self) and not name.startswith("_")
        # A property, such as `learning_rate`, does its own checking.
        if not is_public or name in ("name", "built") or hasattr(type(self), name):
            KerasBase.__setattr__(self, name, value)
        elif name in self._arguments:
            self._set_argument(name, value)
        else:
            self._set_other(name, value)

    def _setting_names(self) -> set[str]:
        return set(self._arguments)

    def _set_other(self, name: str, value: object) -> None:
        """Sets an attribute that is not one of this optimizer's arguments."""
        meant = _checks.our_names_for(name, self._setting_names())
        if meant and type(self).__module__ == "keras_opt":  # a subclass may have its own use for it
            warnings.warn(
                f"Setting `{name}` has no effect. Set {' and '.join(meant)}.", stacklevel=3
            )
        KerasBase.__setattr__(self, name, value)

    def _set_argument(self, name: str, value: object) -> None:
        declared = self._arguments[name]
        old, new = getattr(self, name), declared.check(name, value)
        if new == old:
            return
        if declared.is_fixed and self.built:
            warn_that_it_is_fixed(name, old)
            return
        self._change_arguments(functools.partial(KerasBase.__setattr__, self, name), old, new)
        # Only warn: the caller may be about to set another argument that resolves the conflict.
        if problem := self._bad_combination():
            warnings.warn(f"`{name}` is set, but conflicts: {problem}", stacklevel=3)
        self._warn_if_compiled(name)

    def _change_arguments(self, assign: Callable[[Any], None], old: object, new: object) -> None:
        assign(new)
        try:
            self._use_new_arguments()
        except Exception:
            assign(old)
            self._use_new_arguments()
            raise

    def _bad_combination(self) -> str | None:
        try:
            self._check_combination()
        except ValueError as error:
            return str(error)
        return None

    def _warn_if_compiled(self, name: str) -> None:
        if self._is_in_compiled_step:
            warnings.warn(
                f"A step that is already compiled keeps the old `{name}`: only a numeric "
                "`learning_rate` can change in a compiled step. With `fit`, call "
                "`model.make_train_function(force=True)`. In your own loop, compile the step "
                "again.",
                stacklevel=4,
            )

    # The config.

    def get_config(self) -> Config:
        marks = {"any_combination": True} if self._bad_combination() else {}
        return {"format_version": FORMAT_VERSION, **self._own_config(), **marks}

    def _own_config(self) -> Config:
        return {name: serialized(getattr(self, name)) for name in self._arguments}

    @classmethod
    def from_config(cls, config: Config, custom_objects: Any = None) -> Self:
        config = dict(config)
        check_version(config.pop("format_version", FORMAT_VERSION), "config")
        config = {name: _with_objects(value, custom_objects) for name, value in config.items()}
        before = _takes_any_combination.set(config.pop("any_combination", False))
        try:
            return cls._from_own_config(config)
        finally:
            _takes_any_combination.reset(before)

    @classmethod
    def _from_own_config(cls, config: Config) -> Self:
        return cls(**config)


def _with_objects(value: Any, custom_objects: Any) -> Any:
    """Returns `value` with every serialized Keras object in it deserialized."""
    if isinstance(value, dict) and "class_name" in value:
        return keras.saving.deserialize_keras_object(value, custom_objects)
    if isinstance(value, dict):
        return {key: _with_objects(each, custom_objects) for key, each in value.items()}
    return [_with_objects(x, custom_objects) for x in value] if isinstance(value, list) else value


def warn_that_it_is_fixed(name: str, value: object) -> None:
    warnings.warn(
        f"`{name}` cannot change once the optimizer is built, and stays {value!r}. Make a new "
        "optimizer, and keep the state with `keras_opt.carry_state`.",
        stacklevel=4,
    )


def _no_rate() -> float:
    raise AttributeError("This optimizer has no learning rate of its own.")
