"""An optimizer that is constructed, checked and serialized by the arguments that it declares."""

import warnings
from typing import Any, ClassVar, Self

import keras

from keras_opt import _checks
from keras_opt._base.arguments import Argument, signature_of, take_declarations, with_signature
from keras_opt._base.saving import FORMAT_VERSION, check_version
from keras_opt._types import Config

# Keras's methods are called by name and not through `super()`. A wrapper may also have
# LossScaleOptimizer among its bases, only so that `compile` sees that the loss is scaled already.
KerasBase: Any = keras.optimizers.Optimizer


class Configurable(KerasBase):
    _arguments: ClassVar[dict[str, Argument]] = {}
    _kind: ClassVar[str] = ""  # names the class in saved files; a user's subclass inherits it
    _advice_on_unknown_arguments: ClassVar[str] = "Leave it out."

    def __init_subclass__(cls, **kwargs: object) -> None:
        super().__init_subclass__(**kwargs)
        if cls.__module__.startswith(__package__):
            cls._arguments = take_declarations(cls, cls._arguments)
            return
        if cls.__module__.startswith("keras_opt.") or not cls._kind:
            cls._kind = cls.__name__
        inherited, cls._arguments = cls._arguments, take_declarations(cls, cls._arguments)
        if cls._arguments != inherited and "__init__" not in vars(cls):
            init = with_signature(Configurable.__init__, signature_of(cls._arguments))
            cls.__init__ = init  # type: ignore[method-assign]

    def __init__(self, *_: Any, **given: Any) -> None:
        """Each subclass has a signature of its own, which passes all arguments on by name."""
        unknown = {key: value for key, value in given.items() if key not in self._arguments}
        _checks.no_others(self._kind, unknown, self._arguments, self._advice_on_unknown_arguments)
        values = {
            name: declared.check(name, given.get(name, declared.default))
            for name, declared in self._arguments.items()
        }
        # A callable makes Keras create no variable for the rate.
        KerasBase.__init__(self, learning_rate=_no_rate, name=values.pop("name"))
        self._take_arguments(values)
        self._check_combination()
        self._set_up()
        self._is_constructed = True

    # What subclasses supply.

    def _take_arguments(self, values: dict[str, Any]) -> None:
        for name, value in values.items():
            setattr(self, name, value)

    def _check_combination(self) -> None:
        """Raises if arguments that are each in range do not go together."""

    def _set_up(self) -> None:
        """The rest of the constructor."""

    def _use_new_arguments(self) -> None:
        """Makes later steps use the arguments as they are now, or raises if they cannot."""

    # Setting an argument later.

    def __setattr__(self, name: str, value: object) -> None:
        declared = self._arguments.get(name) if "_is_constructed" in vars(self) else None
        # A property, as `learning_rate` is, does its own checking.
        if declared is None or name == "name" or hasattr(type(self), name):
            KerasBase.__setattr__(self, name, value)
            return
        old, new = getattr(self, name), declared.check(name, value)
        if new == old:
            return
        if declared.is_fixed and self.built:
            warnings.warn(
                f"`{name}` cannot change once the optimizer is built, and stays {old!r}. Make a "
                "new optimizer, and keep the state with `keras_opt.carry_state`.",
                stacklevel=2,
            )
            return
        KerasBase.__setattr__(self, name, new)
        try:
            self._use_new_arguments()
        except Exception:
            KerasBase.__setattr__(self, name, old)
            self._use_new_arguments()
            raise

    # The config.

    def get_config(self) -> Config:
        return {"format_version": FORMAT_VERSION, **self._own_config()}

    def _own_config(self) -> Config:
        return {name: getattr(self, name) for name in self._arguments}

    @classmethod
    def from_config(cls, config: Config, custom_objects: Any = None) -> Self:
        config = dict(config)
        check_version(config.pop("format_version", FORMAT_VERSION), "config")
        for name, value in config.items():
            if isinstance(value, dict) and "class_name" in value:
                config[name] = keras.saving.deserialize_keras_object(value, custom_objects)
        return cls._from_own_config(config)

    @classmethod
    def _from_own_config(cls, config: Config) -> Self:
        return cls(**config)


def _no_rate() -> float:
    raise AttributeError("This optimizer has no learning rate of its own.")
