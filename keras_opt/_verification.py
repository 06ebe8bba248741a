"""Checks a route against keras.ops on a small input, before it may touch a model."""

from collections.abc import Callable
from typing import Any

import keras
import numpy as np

from keras_opt._backend import kernels, native, tensors
from keras_opt._backend.common import KernelRoute, WrongNumbers
from keras_opt._core.gradients import SparseRows
from keras_opt._core.optimizer import Level
from keras_opt._rules.adam import FusedAdam
from keras_opt._rules.ema_in_place import EMAInPlaceRowwiseAdagrad
from keras_opt._rules.ensemble import EnsembleRowwiseAdagrad
from keras_opt._rules.lazy_adam import LazyAdam
from keras_opt._rules.partial_rowwise_adam import PartialRowwiseAdam
from keras_opt._rules.rowwise_adagrad import RowwiseAdagrad
from keras_opt._wrappers.fp16 import FP16Optimizer
from keras_opt._wrappers.lookahead import Lookahead
from keras_opt._wrappers.model_average import ModelAverage

_STEPS, _OVERFLOWING_STEP = 4, 1
# Odd sizes, and more than one block.
_DENSE = {(2311,): "float32", (7, 5): "bfloat16"}
_TABLE = {(53, 38): "float32"}
_IDS = 150  # most rows are named more than once, and some never

# A device may fuse and reorder the arithmetic, which can also tip a 16-bit rounding.
_TOLERANCES = {"bfloat16": 2.0**-7}
_TOLERANCE, _NEGLIGIBLE = 1e-4, 1e-5

_Trial = tuple[Callable[[], Level], dict[Any, str]]


def _stack(**arguments: Any) -> Level:
    adam = FusedAdam(0.1, epsilon=1e-3, weight_decay=0.1, global_clipnorm=20.0, **arguments)
    averaged = ModelAverage(Lookahead(adam, k=2), min_average_window=2, max_average_window=2)
    return FP16Optimizer(averaged, init_scale=2.0)


def _rows(rule: Callable[..., Level], **arguments: Any) -> list[_Trial]:
    return [(lambda: rule(0.1, epsilon=1e-3, global_clipnorm=20.0, **arguments), _TABLE)]


# By kernel. Those of "keep" are run for every optimizer, so two kernels need none of their own.
_TRIALS: dict[str, list[_Trial]] = {
    "keep": [(_stack, _DENSE), *_rows(RowwiseAdagrad, weight_decay=0.1)],
    "adam": [],
    "rowwise_adagrad": [],
    "amsgrad": [(lambda: _stack(amsgrad=True), _DENSE)],
    "lazy_adam": _rows(LazyAdam),
    "partial_rowwise_adam": _rows(PartialRowwiseAdam, weight_decay=0.1),
    "ema_in_place": _rows(EMAInPlaceRowwiseAdagrad, step_ema=2, tables="weights"),
    **{
        f"ensemble_{mode}": _rows(EnsembleRowwiseAdagrad, step_ema=2, step_swap=3, step_mode=mode)
        for mode in ("iteration", "counter", "table")
    },
}


def check(route: KernelRoute, place: Any, kernel: str) -> None:
    for trial in _TRIALS[kernel]:
        pairs = zip(_train(route, place, *trial), _train(None, place, *trial), strict=True)
        for variable, expected in pairs:
            got, wanted = (np.array(tensors.fetch(v), "float64") for v in (variable, expected))
            tolerance = _TOLERANCES.get(variable.dtype, _TOLERANCE)
            if not np.allclose(got, wanted, tolerance, _NEGLIGIBLE):
                error = np.abs(got - wanted).max()
                raise WrongNumbers(f"'{variable.name}' is {error:.2g} away from keras.ops")


def _train(
    route: KernelRoute | None, place: Any, make: Callable[[], Level], shapes: dict[Any, str]
) -> list[keras.Variable]:
    random = np.random.default_rng(0)

    def draw(shape: tuple[int, ...]) -> np.ndarray:
        return random.standard_normal(shape, "float32")

    with kernels.using(route), native.placed(place):
        variables = [keras.Variable(draw(s), dtype=d, name="weights") for s, d in shapes.items()]
        optimizer = make()
        optimizer.build(variables)
        step, tensor = native.stepper(place, optimizer, variables), keras.ops.convert_to_tensor
        for count in range(_STEPS):
            if shapes is _TABLE:
                rows, width = variables[0].shape
                ids = tensor(random.integers(0, rows, _IDS), "int32")
                step([SparseRows(ids, tensor(draw((_IDS, width)), "float32"))])
                continue
            gradients = [draw(shape) for shape in shapes]
            if count == _OVERFLOWING_STEP:
                gradients[0][-1] = np.inf
            step([tensor(g, v.dtype) for g, v in zip(gradients, variables, strict=True)])
    return [*variables, *optimizer.variables]
