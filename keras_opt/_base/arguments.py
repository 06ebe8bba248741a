"""Declared arguments. A class's signature, its checks and its config all come from them.

class Lion(Rule):
    beta_1: float = argument(0.9, "[0, 1)")
"""

import dataclasses
import enum
import functools
import inspect
from collections.abc import Callable, Mapping
from typing import Any, TypeAlias

import keras

from keras_opt import _checks

Check: TypeAlias = Callable[[str, Any], object]  # from a name and a value to the value to keep

REQUIRED = inspect.Parameter.empty


class Place(enum.Enum):
    """Where an argument stands in the constructor's signature."""

    IN_ORDER = enum.auto()  # that of the declarations, those of a base class first
    LAST = enum.auto()  # after those, for what a base adds to every subclass
    KEYWORDS = enum.auto()  # inside **kwargs


@dataclasses.dataclass(frozen=True)
class Argument:
    default: object
    check: Check
    is_fixed: bool = False  # whether it is read only when the optimizer is made or built
    place: Place = Place.IN_ORDER
    inherits_check: bool = False  # from a base class's argument of the same name, if there is one


def argument(
    default: object,
    allowed: str | tuple[str, ...] | Check | None = None,
    *,
    fixed: bool = False,
    place: Place = Place.IN_ORDER,
) -> Any:
    """Declares an argument, which becomes an attribute that is checked whenever it is set.

    Args:
        default: It also gives the type: a flag, an integer, a real number, or with None a real
            number that may be left out.
        allowed: An interval such as "[0, 1)", a tuple of choices, or a function that checks. By
            default, what a base class allows under that name, or else "[0, inf)".
        fixed: Whether it can no longer change once the optimizer is built.
        place: Where it stands in the signature.
    """
    check: Check
    if callable(allowed):
        check = allowed
    elif isinstance(allowed, tuple):
        check = functools.partial(_checks.choice, choices=allowed)
    elif isinstance(default, bool):
        check = _checks.flag
    elif isinstance(default, int):
        check = functools.partial(_checks.integer, interval=allowed or "[0, inf)")
    else:
        check = functools.partial(_checks.number, interval=allowed or "[0, inf)")
    check = _or_none(check) if default is None else check
    return Argument(default, check, fixed, place, inherits_check=allowed is None)


def _or_none(check: Check) -> Check:
    return lambda name, value: None if value is None else check(name, value)


def inner_optimizer() -> Any:
    """Declares an optimizer that a wrapper holds."""
    return Argument(REQUIRED, is_optimizer, is_fixed=True)


def is_optimizer(name: str, value: object) -> object:
    if not isinstance(value, keras.optimizers.Optimizer):
        raise ValueError(
            f"`{name}` must be a Keras optimizer, such as keras_opt.FusedAdam(). "
            f"Received: {name}={value!r}."
        )
    return value


def take_declarations(cls: type, inherited: Mapping[str, Argument]) -> dict[str, Argument]:
    """All arguments of `cls`. Its own are taken off it, or they would hide properties."""
    arguments = dict(inherited)
    for name, declared in list(vars(cls).items()):
        if isinstance(declared, Argument):
            delattr(cls, name)
            if name in arguments and declared.inherits_check:
                base = arguments[name]
                declared = dataclasses.replace(base, default=declared.default, place=declared.place)
            if name in arguments and arguments[name].place != declared.place:
                del arguments[name]
            arguments[name] = declared
    return arguments


def signature_of(arguments: Mapping[str, Argument]) -> inspect.Signature:
    """That of `__init__`."""
    Parameter = inspect.Parameter
    named = [
        Parameter(name, Parameter.POSITIONAL_OR_KEYWORD, default=declared.default)
        for place in (Place.IN_ORDER, Place.LAST)
        for name, declared in arguments.items()
        if declared.place == place
    ]
    first = Parameter("self", Parameter.POSITIONAL_OR_KEYWORD)
    return inspect.Signature([first, *named, Parameter("kwargs", Parameter.VAR_KEYWORD)])


def with_signature(init: Callable[..., None], signature: inspect.Signature) -> Callable[..., None]:
    """An `__init__` with `signature`, which hands all its arguments to `init` by name."""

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
