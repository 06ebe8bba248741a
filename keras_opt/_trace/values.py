"""The placeholders that are passed to a rule's `update`. They record each operation on them."""

import contextlib
import contextvars
import enum
import itertools
import numbers
from collections.abc import Hashable, Iterator
from typing import Any, NoReturn, TypeAlias

import numpy as np

Shape: TypeAlias = tuple[int, ...]
Operand: TypeAlias = "Value | float"

MOST_NODES = 4096  # so that an endless loop in a rule ends in an error
_MOST_FACTORS = 16  # integer powers up to this are expanded into products


class Op(enum.IntEnum):
    """What a kernel can compute, in the order of `Op` in custom_ops/core/operations.h."""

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
    EXP = enum.auto()
    LOG = enum.auto()
    POWER = enum.auto()
    MODULO = enum.auto()
    ROW_SUM = enum.auto()  # `ops.sum` in a row program


class Source(enum.Enum):
    """The origin of a value that no `Op` computes. The comments give the node's `detail`."""

    CONSTANT = enum.auto()  # the number
    COUNT = enum.auto()
    RATE = enum.auto()
    DECAY = enum.auto()
    SCHEDULE = enum.auto()  # its index among the rule's schedules
    SIZE = enum.auto()
    WEIGHTS = enum.auto()
    GRADIENT = enum.auto()
    SLOT = enum.auto()  # its name
    SUM = enum.auto()
    AXIS_SUM = enum.auto()  # the axes
    TOTAL = enum.auto()
    CALL = enum.auto()  # a `WholeCall` of `ops.whole`
    RESULT = enum.auto()  # its index among the results of a call


_serial_numbers = itertools.count()
_nodes_made: contextvars.ContextVar[list["Node"]] = contextvars.ContextVar("nodes_made")


@contextlib.contextmanager
def recording() -> Iterator[list["Node"]]:
    """Yields a list that collects the nodes created in this context, up to MOST_NODES."""
    before = _nodes_made.set([])
    try:
        yield _nodes_made.get()
    finally:
        _nodes_made.reset(before)


def _not_a_tensor(what: str) -> str:
    return (
        f"A rule's values are placeholders, so {what}. Use Python's operators and the functions "
        "of `keras_opt.ops`. `ops.whole(function, x)` runs any other function on real tensors."
    )


class Node:
    """An input of a rule, a constant, or the result of an operation on earlier nodes."""

    def __init__(
        self,
        op: Op | Source,
        *operands: "Node",
        detail: Hashable = None,
        shape: Shape | None = None,
        is_elementwise: bool = False,
    ) -> None:
        self.op, self.operands, self.detail = op, operands, detail
        self.tensor_shape = shape  # None if it is a single number for the whole variable
        # Whether it has a value for each of the variable's elements.
        self.is_elementwise = is_elementwise
        if isinstance(op, Op):
            self.tensor_shape = _joint_shape(operands)
            self.is_elementwise = any(x.is_elementwise for x in operands)
        self.serial_number = next(_serial_numbers)
        made = _nodes_made.get([])
        made.append(self)
        if len(made) > MOST_NODES:
            raise ValueError(
                f"A rule can have {MOST_NODES} operations at most. Put long loops in `ops.whole`."
            )

    @property
    def is_number(self) -> bool:
        return self.tensor_shape is None

    def __bool__(self) -> bool:
        raise TypeError(
            "A rule cannot branch on a weight, a gradient, a slot, the rate or the count, because "
            "`update` runs only once, to be traced. Write `ops.where(condition, a, b)`, with `&`, "
            "`|` and `~` to join conditions, or `ops.maximum` and `ops.minimum`."
        )

    def _refuse(self, *args: object, **kwargs: object) -> NoReturn:
        raise TypeError(_not_a_tensor("NumPy, `math`, `keras.ops` and indexing cannot take them"))

    __array__ = __array_function__ = __float__ = __int__ = __getitem__ = __matmul__ = _refuse

    def __getattr__(self, name: str) -> NoReturn:
        if name in ("shape", "ndim", "size"):
            raise AttributeError(f"A rule's values have no `{name}`. Use `h.shape` instead.")
        raise AttributeError(_not_a_tensor(f"they have no `{name}`"))


def _joint_shape(operands: tuple[Node, ...]) -> Shape | None:
    shapes = [x.tensor_shape for x in operands if x.tensor_shape is not None]
    for x in (x for x in operands if x.is_elementwise):
        if all(fits(shape, x.tensor_shape) for shape in shapes):
            return x.tensor_shape
    with contextlib.suppress(ValueError):
        if not any(x.is_elementwise for x in operands):
            return np.broadcast_shapes(*shapes) if shapes else None
    raise ValueError(
        f"The shapes {' and '.join(map(str, shapes))} do not broadcast to the variable's shape. "
        "Give a slot length 1 on each axis that it lacks, as in `Slot(shape=(rows, 1))`."
    )


def fits(shape: Shape | None, into: Shape | None) -> bool:
    """Whether a value of `shape` broadcasts to `into`."""
    if shape is None or into is None:
        return shape is None
    pairs = zip(reversed(shape), reversed(into), strict=False)
    return len(shape) <= len(into) and all(length in (1, full) for length, full in pairs)


class Value(Node):
    """A real number, or a tensor of them."""

    def __array_ufunc__(self, ufunc: np.ufunc, method: str, *inputs: Any, **options: Any) -> Any:
        """Handles an operator whose left operand is a NumPy scalar."""
        name = _OPERATORS.get(ufunc.__name__)
        if not name or options or isinstance(inputs[0], Node) or np.ndim(inputs[0]):
            self._refuse()
        return getattr(as_value(float(inputs[0])), name)(self)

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

    def __mod__(self, other: Operand) -> "Value":
        return computed(Op.MODULO, self, other)

    def __neg__(self) -> "Value":
        return self * -1.0

    def __abs__(self) -> "Value":
        return computed(Op.ABS, self)

    def __pow__(self, exponent: Operand) -> "Value":
        # A general power is about twenty times slower, which matters only for element-wise values.
        if isinstance(exponent, numbers.Real) and (type(exponent) is int or not self.is_number):
            power = float(exponent)
            if power == 0.5:
                return computed(Op.SQRT, self)
            if power in range(1, _MOST_FACTORS + 1):
                return self if power == 1 else self ** (int(power) - 1) * self
            if power in (-0.5, -1, -2):
                return 1 / self**-power
        return computed(Op.POWER, self, exponent)

    def __rpow__(self, base: float) -> "Value":
        return computed(Op.POWER, base, self)

    def __lt__(self, other: Operand) -> "Condition":
        return Condition(Op.LESS, as_value(self), as_value(other))

    def __le__(self, other: Operand) -> "Condition":
        return Condition(Op.LESS_EQUAL, as_value(self), as_value(other))

    def __gt__(self, other: Operand) -> "Condition":
        return Condition(Op.LESS, as_value(other), as_value(self))

    def __ge__(self, other: Operand) -> "Condition":
        return Condition(Op.LESS_EQUAL, as_value(other), as_value(self))

    def __eq__(self, other: Operand) -> "Condition":  # type: ignore[override]
        return Condition(Op.EQUAL, as_value(self), as_value(other))

    def __ne__(self, other: Operand) -> "Condition":  # type: ignore[override]
        return ~(self == other)


_OPERATORS = {
    **{"add": "__add__", "subtract": "__sub__", "multiply": "__mul__", "divide": "__truediv__"},
    **{"less": "__lt__", "less_equal": "__le__", "greater": "__gt__", "greater_equal": "__ge__"},
    **{"equal": "__eq__", "not_equal": "__ne__", "power": "__pow__"},
}


class Condition(Value):
    """The result of a comparison, for `ops.where`. In arithmetic it counts as 1 or 0."""

    def __and__(self, other: "Condition | bool") -> "Condition":
        return self * _checked_condition(other) > 0

    def __or__(self, other: "Condition | bool") -> "Condition":
        return self + _checked_condition(other) > 0

    def __invert__(self) -> "Condition":
        return self == 0

    __rand__, __ror__ = __and__, __or__


def _checked_condition(x: Condition | bool) -> Condition | bool:
    if isinstance(x, Condition):
        return x
    if isinstance(x, bool | np.bool_):
        return bool(x)
    raise TypeError(
        "`&` and `|` take comparisons or Python bools, as in `(a > 0) & (b > 0)`. To negate a "
        "Python bool, write `not`: `~` turns it into an integer."
    )


class Decay(Value):
    """A variable's weight decay, `h.decay`.

    Unlike other values, an `if` may compare it with 0, because variables without decay are traced
    separately.
    """

    def __bool__(self) -> bool:
        return self is not NO_DECAY

    def __gt__(self, other: Operand) -> Condition:
        return _known(bool(self)) if _is_zero(other) else super().__gt__(other)

    def __eq__(self, other: Operand) -> Condition:  # type: ignore[override]
        return _known(not self) if _is_zero(other) else super().__eq__(other)

    def __ne__(self, other: Operand) -> Condition:  # type: ignore[override]
        return _known(bool(self)) if _is_zero(other) else super().__ne__(other)


def scheduled(index: int) -> Decay:
    """The placeholder of a scheduled argument. An `if` treats it as nonzero."""
    return Decay(Source.SCHEDULE, detail=index)


class _KnownCondition(Condition):
    def __bool__(self) -> bool:
        return bool(self.operands[1].detail)


def _known(holds: bool) -> Condition:
    return _KnownCondition(Op.LESS, as_value(0.0), as_value(float(holds)))


def _is_zero(operand: Operand) -> bool:
    return not isinstance(operand, Node) and operand == 0


# `h.decay` for a variable without decay. A product with it is zero, and adding that is a no-op, so
# decay terms drop out of the trace. They would cost time, and 0 * inf would give NaN.
NO_DECAY = Decay(Source.CONSTANT, detail=0.0)


class _DroppedTensor(Value):
    """A product of NO_DECAY and a tensor: zeros, in the shape that the product would have."""


def is_dropped(value: Value) -> bool:
    return value is NO_DECAY or isinstance(value, _DroppedTensor)


def as_value(operand: Operand) -> Value:
    if isinstance(operand, Condition):
        return Value(Op.WHERE, operand, as_value(1.0), as_value(0.0))
    if isinstance(operand, Value):
        return operand
    if isinstance(operand, numbers.Real):
        return Value(Source.CONSTANT, detail=float(operand))
    raise TypeError(
        "A rule can compute only with its own values and Python numbers. Received: a "
        f"{type(operand).__name__}. Keep a tensor in a slot, or make it in `ops.whole`."
    )


def computed(op: Op, *operands: Operand) -> Value:
    values = [as_value(operand) for operand in operands]
    result = Value(op, *values)
    if op is Op.MULTIPLY and any(map(is_dropped, values)):
        if result.is_number:
            return NO_DECAY
        return _DroppedTensor(Op.WHERE, _known(True), as_value(0.0), result)
    if op in (Op.ADD, Op.SUBTRACT) and is_dropped(values[1]) and _is_like(values[0], result):
        return values[0]
    if op is Op.ADD and is_dropped(values[0]) and _is_like(values[1], result):
        return values[1]
    return result


def _is_like(a: Value, b: Value) -> bool:
    return (a.tensor_shape, a.is_elementwise) == (b.tensor_shape, b.is_elementwise)
