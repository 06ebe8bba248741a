"""What a rule's `update` may call, beside Python's operators. See `keras_opt.Rule`."""

from keras_opt._trace.ops import (
    abs,
    cautious,
    clip,
    exp,
    expm1,
    log,
    maximum,
    mean,
    minimum,
    norm,
    sign,
    sqrt,
    sum,
    total,
    where,
    whole,
)

__all__ = [
    "abs",
    "cautious",
    "clip",
    "exp",
    "expm1",
    "log",
    "maximum",
    "mean",
    "minimum",
    "norm",
    "sign",
    "sqrt",
    "sum",
    "total",
    "where",
    "whole",
]
