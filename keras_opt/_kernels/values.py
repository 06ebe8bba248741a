"""The placeholders that a rule's `update` is called with. Their arithmetic records itself."""

import enum
import itertools
import numbers
from typing import NoReturn, TypeAlias


class Op(enum.IntEnum):
    """What a trace can compute, in the order of `Op` in custom_ops/core/operations.h."""

    ADD = 0
    SUBTRACT = enum.auto()
    MULTIPLY = enum.auto()
    DIVIDE = enum.auto()
    SQRT = enum.auto()
    ABS = enum.auto()
    SIGN = enum.auto()
    EXPM1 = enum.auto()
    MAXIMUM = enum.auto()
    MINIMUM = enum.auto()
    LESS = enum.auto()
    LESS_EQUAL = enum.auto()
    EQUAL = enum.auto()
    WHERE = enum.auto()
    BIAS_CORRECTION = enum.auto()


Operand: TypeAlias = "Value | float"

_serial_numbers = itertools.count()


class Node:
    """An input of a rule, a constant, or the result of an operation on earlier nodes."""

    def __init__(
        self,
        op: Op | None = None,
        *operands: "Node",
        constant: float | None = None,
        is_elementwise: bool = False,
    ) -> None:
        self.op, self.operands, self.constant = op, operands, constant
        # Else it is one number for the whole variable, computed once and not in the loop.
        self.is_elementwise: bool = is_elementwise or any(x.is_elementwise for x in operands)
        self.serial_number = next(_serial_numbers)

    def __bool__(self) -> bool:
        raise TypeError(
            "A rule cannot branch on a weight, a gradient, a slot, the rate or the count, because "
            "`update` runs only once, to be traced. Write `ops.where(condition, a, b)`."
        )


class Condition(Node):
    """The result of a comparison, for `ops.where`."""


class Value(Node):
    """A real number, or one for each element of the variable."""

    __array_ufunc__ = None  # so that a NumPy number on the left leaves the operation to us

    def __add__(self, other: Operand) -> "Value":
        return computed(Op.ADD, self, other)

    def __radd__(self, other: float) -> "Value":
        return computed(Op.ADD, other, self)

    def __sub__(self, other: Operand) -> "Value":
        return computed(Op.SUBTRACT, self, other)

    def __rsub__(self, other: float) -> "Value":
        return computed(Op.SUBTRACT, other, self)

    def __mul__(self, other: Operand) -> "Value":
        return computed(Op.MULTIPLY, self, other)

    def __rmul__(self, other: float) -> "Value":
        return computed(Op.MULTIPLY, other, self)

    def __truediv__(self, other: Operand) -> "Value":
        return computed(Op.DIVIDE, self, other)

    def __rtruediv__(self, other: float) -> "Value":
        return computed(Op.DIVIDE, other, self)

    def __neg__(self) -> "Value":
        return self * -1.0

    def __abs__(self) -> "Value":
        return computed(Op.ABS, self)

    def __pow__(self, exponent: int) -> "Value":
        if not isinstance(exponent, int) or exponent < 1:
            raise TypeError(
                f"The exponent in a rule must be a positive integer. Received: {exponent!r}."
            )
        return self if exponent == 1 else self ** (exponent - 1) * self

    def __lt__(self, other: Operand) -> Condition:
        return Condition(Op.LESS, self, as_value(other))

    def __le__(self, other: Operand) -> Condition:
        return Condition(Op.LESS_EQUAL, self, as_value(other))

    def __gt__(self, other: Operand) -> Condition:
        return as_value(other) < self

    def __ge__(self, other: Operand) -> Condition:
        return as_value(other) <= self

    def __eq__(self, other: Operand) -> Condition:  # type: ignore[override]
        return Condition(Op.EQUAL, self, as_value(other))

    def __ne__(self, other: object) -> NoReturn:
        raise TypeError("A rule has no `!=`. Use `==`, and swap the choices of `ops.where`.")


class Decay(Value):
    """A variable's weight decay. `if h.decay:` is allowed, since having none is its own trace."""

    def __bool__(self) -> bool:
        return self is not NO_DECAY


# The decay of a variable that has none. A product with it is itself, and adding it changes nothing,
# so decay terms drop out of the trace. They would cost time, and 0 * inf would make a NaN.
NO_DECAY = Decay(constant=0.0)


def as_value(operand: Operand) -> Value:
    if isinstance(operand, Value):
        return operand
    if isinstance(operand, numbers.Real):
        return Value(constant=float(operand))
    raise TypeError(
        "A rule computes with its own values and with Python's numbers. Received: a "
        f"{type(operand).__name__}. A comparison goes into `ops.where(condition, a, b)`."
    )


def computed(op: Op, *operands: Operand) -> Value:
    values = [as_value(operand) for operand in operands]
    if op is Op.MULTIPLY and any(value is NO_DECAY for value in values):
        return NO_DECAY
    if op in (Op.ADD, Op.SUBTRACT) and values[1] is NO_DECAY:
        return values[0]
    if op is Op.ADD and values[0] is NO_DECAY:
        return values[1]
    return Value(op, *values)
