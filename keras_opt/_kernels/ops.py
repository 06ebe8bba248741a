"""The functions that a rule's `update` may call, beside Python's operators and `abs`."""

from keras_opt._kernels.values import Condition, Op, Operand, Value, as_value, computed


def sqrt(x: Operand) -> Value:
    return computed(Op.SQRT, x)


def sign(x: Operand) -> Value:
    """-1, 0 or 1. A NaN stays one."""
    return computed(Op.SIGN, x)


def expm1(x: Operand) -> Value:
    """`exp(x) - 1`, which keeps its digits where `x` is near 0."""
    return computed(Op.EXPM1, x)


def maximum(a: Operand, b: Operand) -> Value:
    """The larger one, or NaN if either is."""
    return computed(Op.MAXIMUM, a, b)


def minimum(a: Operand, b: Operand) -> Value:
    """The smaller one, or NaN if either is."""
    return computed(Op.MINIMUM, a, b)


def where(condition: Condition | bool, yes: Operand, no: Operand) -> Value:
    """`yes` where the comparison `condition` holds, and `no` elsewhere."""
    if isinstance(condition, bool):
        return as_value(yes if condition else no)
    if not isinstance(condition, Condition):
        raise TypeError("The first argument of `ops.where` must be a comparison, such as `x > 0`.")
    return Value(Op.WHERE, condition, as_value(yes), as_value(no))
