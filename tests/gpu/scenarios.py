"""Short runs that between them reach every branch of the CUDA kernels.

They run on the simulated GPU (simulated_kernels.py) and on a real one (parity.py).
"""

import contextlib
import dataclasses
import functools
from collections.abc import Callable, Iterator, Sequence
from typing import Any
from unittest import mock

import keras
import numpy as np

import keras_opt as ko
from keras_opt._backend.sparse_rows import Rows
from keras_opt._kernels.formats import wide_dtype
from keras_opt._step import gradients
from tests.support import tensor, variable

Shape = tuple[int, ...]

# Around a lane's four values, an 8-bit block's 64, a tile's 128 and a warp's share.
ODD_SHAPES = [(), (1,), (3,), (0,), (63,), (5, 13), (128,), (7, 37), (2500,)]
# For one lane, some, a whole warp, and too wide for its registers. The widths are even, for the
# rule that halves them.
TABLES = [(40, 2), (9, 32), (23, 70), (5, 134), (6, 3, 4)]
MIXED = ("float32", "bfloat16", "float16")


def dense(random: np.random.Generator, shape: Shape, dtype: str) -> Any:
    return tensor(random.normal(size=shape), dtype)


def some_rows_zero(random: np.random.Generator, shape: Shape, dtype: str) -> Any:
    values = random.normal(size=shape)
    if shape:
        values[random.random(shape[0]) < 0.4] = 0
        values[-1] = 0
        values.flat[-1] = 1  # one lane alone sees that this row is touched
    return tensor(values, dtype)


def rows(random: np.random.Generator, shape: Shape, dtype: str, count: int = 21) -> Any:
    ids = keras.ops.array(random.integers(shape[0], size=count), "int32")
    return ko.SparseRows(ids, dense(random, (count, *shape[1:]), dtype))


def frequent_rows(random: np.random.Generator, shape: Shape, dtype: str) -> Any:
    ids = keras.ops.array(np.minimum(random.zipf(1.7, 1500), shape[0]) - 1, "int32")
    return ko.SparseRows(ids, dense(random, (1500, *shape[1:]), dtype))


def bags(random: np.random.Generator, shape: Shape, dtype: str) -> Any:
    """What a pooled lookup gives: three ids to a row of values, many of them outside the table."""
    ids = random.integers(-shape[0], 2 * shape[0], size=3 * 70)
    dtype_of_ids = "int64" if keras.backend.backend() == "torch" else "int32"
    values = dense(random, (70, *shape[1:]), dtype)
    sources = keras.ops.array(np.arange(3 * 70) // 3, "int32")
    scales = tensor(random.integers(1, 5, 3 * 70) / 4, wide_dtype(dtype))
    return Rows(keras.ops.array(ids, dtype_of_ids), values, sources, scales)


@contextlib.contextmanager
def reaching_rare_cases() -> Iterator[None]:
    """Lets `bags` through, as if a lookup layer had made them, and has ModelAverage bank early."""

    def gather(gradient: Any, of: Any) -> Any:
        return gradient if type(gradient) is Rows else gradients.gather(gradient, of)

    with (
        mock.patch("keras_opt._optimizer.optimizer.gather", gather),
        mock.patch("keras_opt._wrappers.model_average._BANK_EVERY", 3),
    ):
        yield


@dataclasses.dataclass(frozen=True)
class Scenario:
    optimizer: Callable[[], Any]
    shapes: Sequence[Shape] = tuple(ODD_SHAPES)
    dtypes: Sequence[str] = MIXED  # taken in turn
    kinds: Sequence[Callable[..., Any]] = (dense,)  # of gradients; taken in turn, and moving on
    steps: int = 4
    spoiled_step: int | None = None  # its last gradient is dense and infinite
    gradient_dtype: str | None = None

    def run(self) -> list[Any]:
        """Returns the variables, then the optimizer's."""
        random = np.random.default_rng(0)
        variables = [
            variable(random.normal(size=shape), self.dtypes[i % len(self.dtypes)], f"w{i}")
            for i, shape in enumerate(self.shapes)
        ]
        optimizer = self.optimizer()
        optimizer.build(variables)
        for step in range(self.steps):
            grads = [self._gradient(random, v, step + i) for i, v in enumerate(variables)]
            if step == 1:
                grads[0] = None
            if step == 2:  # a write from outside, which must win over a master
                variables[-2].assign(dense(random, self.shapes[-2], variables[-2].dtype))
            if step == self.spoiled_step:
                grads[-1] = dense(random, self.shapes[-1], self._dtype_for(variables[-1])) * np.inf
            with reaching_rare_cases():
                optimizer.apply(grads, variables)
        return [*variables, *optimizer.variables]

    def _gradient(self, random: np.random.Generator, of: Any, turn: int) -> Any:
        kind = self.kinds[turn % len(self.kinds)]
        return kind(random, tuple(of.shape), self._dtype_for(of))

    def _dtype_for(self, of: Any) -> str:
        return self.gradient_dtype or of.dtype


adam = functools.partial(ko.FusedAdam, 0.05, weight_decay=0.1)


def full_stack(inner: Any) -> Any:
    inner = ko.Lookahead(inner, k=2)
    inner = ko.ModelAverage(inner, 0.5, min_average_window=2, max_average_window=3)
    return ko.ExponentialAverage(inner, 0.9, every=2)


def deep_stack() -> Any:
    return functools.reduce(lambda inner, k: ko.Lookahead(inner, k=k % 3 + 1), range(12), adam())


SCENARIOS = {
    "adamw": Scenario(adam),
    "adam_l2_clipvalue": Scenario(lambda: adam(adam_w_mode=False, clipvalue=0.5)),
    "amsgrad_clipnorm": Scenario(lambda: adam(amsgrad=True, clipnorm=2.0, beta_2=0.5)),
    "adam_groups": Scenario(
        lambda: adam(bias_correction=False, groups=[ko.Group("w[17]", learning_rate_scale=0.1)])
    ),
    "adam_dithered": Scenario(lambda: adam(master_weights=False)),
    "adam_bfloat16_moments": Scenario(lambda: adam(state_dtype="bfloat16")),
    "adam_int8_moments": Scenario(lambda: adam(state_dtype="int8")),
    "amsgrad_int8_moments": Scenario(lambda: adam(state_dtype="int8", amsgrad=True)),
    "adan_int8_beside_an_exact_slot": Scenario(
        lambda: ko.Adan(0.05, state_dtype="int8"), dtypes=MIXED[:2]
    ),
    "sgd_with_no_slot": Scenario(lambda: ko.FusedSGD(0.05), dtypes=MIXED[:2]),
    "lamb_int8_skipped_step": Scenario(
        lambda: ko.FP16Optimizer(ko.FusedLamb(0.05, state_dtype="int8", clipvalue=1.0), 4.0),
        dtypes=MIXED[:2],
        spoiled_step=2,
    ),
    "prodigy_many_and_long_tensors": Scenario(
        lambda: ko.Prodigy(d0=0.01),
        [(70_001,), *((i % 7,) for i in range(120))],
        MIXED[:1],
        steps=2,
    ),
    "adafactor_rows_and_columns": Scenario(
        lambda: ko.Lookahead(ko.FusedAdafactor(0.05), k=2),
        [(5, 13), (3, 7, 37), (40, 64), (1, 9), (0, 3), (130,)],
        MIXED[:1],
    ),
    "float64_muon": Scenario(lambda: ko.FusedMuon(0.05), [(5, 13), (5, 13), (9,)], ["float64"]),
    "adam_float32_gradients": Scenario(adam, gradient_dtype="float32"),
    "adam_accumulation": Scenario(lambda: adam(gradient_accumulation_steps=2, global_clipnorm=1.0)),
    "adam_many_tensors": Scenario(
        lambda: ko.ExponentialAverage(adam(global_clipnorm=1.0)),
        [(i % 11 + 1,) for i in range(300)],
        steps=2,
    ),
    "adam_long_tensor": Scenario(lambda: adam(clipnorm=1.0), [(70_001,), (9_000,)], steps=1),
    "full_stack": Scenario(
        lambda: ko.FP16Optimizer(full_stack(adam(global_clipnorm=0.1)), 4.0),
        steps=9,
        spoiled_step=3,
    ),
    "full_stack_dithered": Scenario(lambda: full_stack(adam(master_weights=False))),
    "deep_stack": Scenario(deep_stack, [(5,), (131,), (70,)]),
    "stack_on_stock_sgd": Scenario(
        lambda: ko.FP16Optimizer(
            ko.StochasticWeightAverage(keras.optimizers.SGD(0.1), start_step=0), 4.0
        )
    ),
    "float64_adam": Scenario(lambda: full_stack(adam(clipnorm=2.0)), dtypes=["float64"]),
    "float64_amsgrad_accumulation": Scenario(
        lambda: adam(amsgrad=True, state_dtype="int8", gradient_accumulation_steps=2),
        dtypes=["float64"],
    ),
    "float64_beside_float32": Scenario(
        lambda: ko.Lookahead(adam(state_dtype="bfloat16"), k=2),
        dtypes=["float64", "float32"],
        gradient_dtype="float64",
    ),
}

_ensemble = functools.partial(ko.EnsembleRowwiseAdagrad, 0.1, step_ema=2, step_swap=3, step_start=1)
_ROW_RULES: dict[str, Callable[..., Any]] = {
    "lazy_adam": functools.partial(ko.LazyAdam, 0.1),
    "partial_adam": functools.partial(ko.PartialRowwiseAdam, 0.1, weight_decay=0.1),
    "adagrad": functools.partial(ko.RowwiseAdagrad, 0.1, weight_decay=0.1, max_norm=5.0),
    "adagrad_l2_nearest": functools.partial(
        ko.RowwiseAdagrad, 0.1, weight_decay=0.1, weight_decay_mode="l2", stochastic_rounding=False
    ),
    "ensemble_counter": functools.partial(_ensemble, step_mode="counter"),
    "ensemble_iteration": functools.partial(_ensemble, step_mode="iteration"),
    "ensemble_table": functools.partial(_ensemble, step_mode="table"),
    "ema_in_place": functools.partial(
        ko.EMAInPlaceRowwiseAdagrad, 0.1, step_ema=2, tables="w[012]"
    ),
}
_ALL_KINDS = (rows, some_rows_zero, bags, frequent_rows, functools.partial(rows, count=0))
for _name, _rule in _ROW_RULES.items():
    _clipping = functools.partial(_rule, global_clipnorm=20.0)
    SCENARIOS[_name] = Scenario(_clipping, TABLES, kinds=_ALL_KINDS, steps=6)
    SCENARIOS[f"float64_{_name}"] = Scenario(_clipping, TABLES, ["float64"], _ALL_KINDS)

_adagrad = _ROW_RULES["adagrad"]
SCENARIOS |= {
    "rows_skipped_step": Scenario(
        lambda: ko.FP16Optimizer(_ROW_RULES["ensemble_table"](), 4.0),
        TABLES,
        kinds=(some_rows_zero, rows),
        spoiled_step=2,
    ),
    "rows_frequent_in_all_tables": Scenario(_adagrad, TABLES, kinds=(frequent_rows,), steps=1),
    "rows_under_wrappers": Scenario(lambda: full_stack(_adagrad()), TABLES, kinds=(rows,)),
    "rows_accumulation": Scenario(
        lambda: _adagrad(gradient_accumulation_steps=2, clipvalue=0.5), TABLES, kinds=(rows,)
    ),
    "rows_of_odd_shapes": Scenario(_adagrad, [(), (5,), (4, 33), (3, 1)], kinds=(some_rows_zero,)),
    "rows_many_tables": Scenario(
        lambda: _adagrad(clipnorm=1.0), [(5 + i % 7, 3) for i in range(90)], kinds=(rows,), steps=1
    ),
    # More rows than a launch has warps, so that each takes several in turn.
    "rows_outnumber_warps": Scenario(
        lambda: ko.EMAInPlaceRowwiseAdagrad(0.1, step_ema=1, tables="w0"),
        [(9000, 2)],
        ["bfloat16"],
        (functools.partial(rows, count=9000),),
        steps=1,
    ),
}
