"""Declared arguments. A class's signature, its checks and its config all come from them.

class Lion(Rule):
    beta_1: float = argument(0.9, "[0, 1)")
"""

import dataclasses
import functools
import inspect
import numbers
import re
from collections.abc import Callable, Mapping
from typing import Any

import keras

from keras_opt import _checks
from keras_opt._arguments.schedules import Check, OrSchedule
from keras_opt._types import KerasOptimizer

REQUIRED = inspect.Parameter.empty


@dataclasses.dataclass(frozen=True)
class Argument:
    default: object
    check: Check
    is_fixed: bool = False  # whether it cannot change once the optimizer is built
    is_keyword_only: bool = False  # as are those that a base class adds to every subclass
    is_in_kwargs: bool = False  # as are Keras's own, which signatures leave out
    is_trailing: bool = False  # whether it follows a subclass's own, as Keras's do in its classes
    # Whether it uses the check of a base class's argument of the same name, if there is one.
    inherits_check: bool = False


def argument(
    default: object, allowed: str | tuple[str, ...] | Check | None = None, *, fixed: bool = False
) -> Any:
    """Declares an argument of a `Rule`. It becomes an attribute that is checked whenever it is set.

    The constructor's signature and the config come from the declarations, in their order. A float
    argument also takes a `LearningRateSchedule`, unless it is `fixed`.

    >>> class Decaying(ko.Rule):
    ...     keep: float = ko.argument(0.5, "[0, 1)")
    ...
    ...     def update(self, w, g, s, h):
    ...         return self.keep * w - h.rate * g
    >>> Decaying(0.1, keep=0.9).get_config()["keep"]
    0.9

    Args:
        default: The default value, which also sets the type: bool, int or float. None means an
            optional float.
        allowed: An interval such as "[0, 1)", a tuple of choices, or a function `check(name,
            value)` that returns the value to store. If left out, the argument accepts what a base
            class's argument of the same name accepts. If there is none, it accepts any finite
            number, but a negative one only if the default is negative.
        fixed: If True, the argument cannot change once the optimizer is built.
    """
    check: Check
    if callable(allowed):
        check = allowed
    elif isinstance(allowed, tuple | list):
        check = functools.partial(_checks.choice, choices=tuple(allowed))
    elif isinstance(default, bool):
        check = _checks.flag
    elif isinstance(default, numbers.Real | None) and _is_interval(allowed or "[0, 1]"):
        usual = "(-inf, inf)" if default is not None and default < 0 else "[0, inf)"
        kind = _checks.integer if isinstance(default, numbers.Integral) else _checks.number
        check = functools.partial(kind, interval=allowed or usual)
        check = OrSchedule(check) if kind is _checks.number and not fixed else check
    else:
        raise TypeError(
            "Write `argument(0.9, '[0, 1)')` for a number, `argument('a', ('a', 'b'))` for a "
            "choice, or give a function that checks the value. "
            f"Received: default={default!r}, allowed={allowed!r}."
        )
    check = _or_none(check) if default is None else check
    return Argument(default, check, fixed, inherits_check=allowed is None)


def keyword_only(declared: Argument) -> Any:
    return dataclasses.replace(declared, is_keyword_only=True)


def in_kwargs(declared: Argument) -> Any:
    return dataclasses.replace(declared, is_keyword_only=True, is_in_kwargs=True)


def trailing(declared: Argument) -> Any:
    return dataclasses.replace(declared, is_trailing=True)


def number_in(interval: str) -> Check:
    """The check of a float argument that takes no schedule."""
    return functools.partial(_checks.number, interval=interval)


def _is_interval(text: object) -> bool:
    end = r"-?(inf|[\d.]+(e-?\d+)?)"
    return isinstance(text, str) and bool(re.fullmatch(rf"[\[(]{end}, *{end}[\])]", text))


def _or_none(check: Check) -> Check:
    return lambda name, value: None if value is None else check(name, value)


def inner_optimizer() -> Any:
    """Declares an optimizer that a wrapper holds."""
    return Argument(REQUIRED, optimizer_or_name, is_fixed=True)


TWINS: dict[str, Any] = {}  # our class for each of Keras's, by their common name


def optimizer_for(identifier: Any) -> Any:
    """As `keras.optimizers.get`, but an optimizer that it makes is a twin if there is one."""
    made = keras.optimizers.get(identifier)
    twin = None if made is identifier else twin_for(made)
    return twin.from_config(made.get_config()) if twin else made


def twin_for(stock: object) -> Any:
    """The class that stands in for an optimizer of Keras's own. A subclass of a user's has none."""
    return TWINS.get(type(stock).__name__) if type(stock).__module__.startswith("keras.") else None


def optimizer_or_name(name: str, value: object) -> KerasOptimizer:
    try:
        return is_optimizer(name, optimizer_for(value) if isinstance(value, str) else value)
    except ValueError:
        raise ValueError(
            f"`{name}` must be a Keras optimizer, such as keras_opt.FusedAdam(), or a name that "
            f'Keras knows, such as "adam". Received: {name}={value!r}.'
        ) from None


def is_optimizer(name: str, value: object) -> KerasOptimizer:
    if not isinstance(value, keras.optimizers.Optimizer):
        raise ValueError(
            f"`{name}` must be a Keras optimizer, such as keras_opt.FusedAdam(). "
            f"Received: {name}={value!r}."
        )
    return value


def take_declarations(cls: type, inherited: Mapping[str, Argument]) -> dict[str, Argument]:
    """Returns all arguments of `cls`, inherited ones included.

    It deletes the declarations from the class, where they would hide properties of the same name.
    """
    arguments = dict(inherited)
    for name, declared in list(vars(cls).items()):
        if name in arguments and isinstance(declared, numbers.Real | str):  # only a new default
            declared = dataclasses.replace(arguments[name], default=declared)
        if isinstance(declared, Argument):
            delattr(cls, name)
            if (base := arguments.get(name)) and declared.inherits_check:
                declared = dataclasses.replace(declared, check=base.check, is_fixed=base.is_fixed)
            if base and base.is_keyword_only and not declared.is_keyword_only:
                del arguments[name]  # it moves to where it is declared
            arguments[name] = declared
    return arguments


def constructor(
    init: Callable[..., None], arguments: Mapping[str, Argument]
) -> Callable[..., None]:
    """An `__init__` with a signature for `arguments`, which hands them all to `init` by name."""
    Parameter = inspect.Parameter
    kinds = {False: Parameter.POSITIONAL_OR_KEYWORD, True: Parameter.KEYWORD_ONLY}
    ordered = sorted(arguments.items(), key=lambda x: (x[1].is_keyword_only, x[1].is_trailing))
    named = [
        Parameter(name, kinds[declared.is_keyword_only], default=declared.default)
        for name, declared in ordered
        if not declared.is_in_kwargs
    ]
    first = Parameter("self", Parameter.POSITIONAL_OR_KEYWORD)
    signature = inspect.Signature([first, *named, Parameter("kwargs", Parameter.VAR_KEYWORD)])

    def __init__(self: object, *args: object, **kwargs: object) -> None:
        try:
            given = signature.bind(self, *args, **kwargs).arguments
        except TypeError as error:
            raise TypeError(f"{type(self).__name__}(): {error}") from None
        del given["self"]
        others = given.pop("kwargs", {})
        init(self, **given, **others)

    __init__.__signature__ = signature  # type: ignore[attr-defined]
    return __init__
