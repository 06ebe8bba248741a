"""Checks a path against keras.ops on a small input, before the path is used on a model.

Both run the rule's formula for a few steps, in the formats that the optimizer uses, and measure the
gradients. One step is skipped, and the last has a NaN. A dense formula also runs with a `Blend` and
a `Sum` action. A long list of variables is passed the same way for every rule, so that case is
checked only once, with NO_RULE in float32.
"""

import dataclasses
import functools
from collections.abc import Iterator, Sequence
from typing import NamedTuple

import keras
import numpy as np

from keras_opt._backend import native, tensors
from keras_opt._backend.paths import Device
from keras_opt._backend.sparse_rows import Rows
from keras_opt._build import cache
from keras_opt._build.compiler import PACKAGE, SOURCES
from keras_opt._kernels import reference
from keras_opt._kernels.actions import Action, Blend, Sum
from keras_opt._kernels.formats import INT8_BLOCK, NARROW, wide_dtype
from keras_opt._kernels.lookup import native_lookup, reference_lookup
from keras_opt._kernels.lookup.bags import Combiner, Lookup, Padding
from keras_opt._kernels.native import tally
from keras_opt._kernels.native.cuda_source import Formats
from keras_opt._kernels.parameter import Parameter
from keras_opt._kernels.update import (
    NO_RULE,
    SHRINK,
    Copies,
    Formula,
    Gradient,
    GroupOptions,
    MasterUse,
    Passes,
    StepInputs,
    Update,
)
from keras_opt._trace.row_trace import RowTrace
from keras_opt._trace.slots import RowSlot, Slot, StoredSlot
from keras_opt._types import Tensor, Variable

# Odd sizes, and more than one block.
_DENSE = [(2311,), (7, 5)]
_MANY_MORE = [(3,)] * 38
_TABLE = (3001, 38)
_WIDE_TABLE = (53, 134)  # wider than a warp holds in its registers
# Enough ids for several blocks of the sort. Some rows occur hundreds of times, and some never.
_IDS, _BAGS = 20_000, 4_000
_FIRST_STEPS, _LATE_STEP = (1, 0, 2, 3), 1000  # 0 is a skipped step

_TOLERANCE, _NEGLIGIBLE = 1e-4, 1e-5
# A device may fuse and reorder the arithmetic. That tips a few values of a small format over to the
# next one, whereas wrong rounding would do so for half of them. By dtype: how far the next one is.
_NEXT_VALUE = {"bfloat16": (2.0**-7, 0), "float16": (2.0**-10, 0), "int8": (0, 1), "int16": (0, 1)}
_TIPPED_SHARE = 0.05


class WrongNumbers(RuntimeError):
    """A path failed its check against keras.ops."""


class Case(NamedTuple):
    """What one kernel is made for."""

    formula: Formula
    formats: Formats = Formats("float32", "float32")
    rounds_stochastically: bool = False

    @property
    def key(self) -> object:
        return self.formula.structure, *self[1:]


BASIC = Case(NO_RULE)


def cases_of(updates: Sequence[Update]) -> list[Case]:
    """The wrappers and the masters may also get a pass of their own."""
    found = [
        Case(each.formula, Formats.of(p), each.rounds_weights_stochastically(p))
        for each in updates
        for p in each.parameters
    ]
    wrapped = (p for each in updates if each.wrappers or each.masters for p in each.parameters)
    found += (Case(NO_RULE, Formats.of(p)._replace(slots=())) for p in wrapped)
    return list(dict.fromkeys(found))


def check(passes: Passes, device: Device, case: Case) -> None:
    with native.on_device(device):
        trials = _Trial(case).run(passes, device), _Trial(case).run(reference, device)
        for state, expected_state in zip(*trials, strict=True):
            for variable, expected in zip(state, expected_state, strict=True):
                _compare(variable, expected)
                if variable.dtype in _NEXT_VALUE:  # or later steps would spread what has tipped
                    tensors.assign(variable, tensors.copy(tensors.read(expected)))


def check_tally(device: Device) -> None:
    """For a norm of 5 and a limit of 2, and for a norm that is not finite."""
    tensor = keras.ops.convert_to_tensor
    expected = {16.0: [1, 0.4, 4, 5, 8, 1, 4, 5, 5], np.inf: [0, 0, 0, 0, 7, 2, 3, 4, 9]}
    for square, wanted in expected.items():
        with native.on_device(device):
            old = tally.Records(tensor(7), tensor(1), tensor([3, 4]), tensor(9.0))
            found = tally.tally(tensor([[9.0, square], [0.0, square]]), old, 1.0, 2.0, 1, True)
        got = np.hstack([*map(keras.ops.convert_to_numpy, (*found[:3], *found.records))])
        if not np.allclose(got, np.array(wanted)):
            raise WrongNumbers("the counts and the clipping factor of a step are wrong")


def check_lookup(device: Device) -> None:
    """Checks the core's pooled lookup, on padded ids and weighted bags that share a table."""
    random, tensor, rows = np.random.default_rng(0), keras.ops.convert_to_tensor, _TABLE[0]
    lengths = random.integers(9, size=500)
    with native.on_device(device):
        table = keras.Variable(random.standard_normal(_TABLE, "float32"), name="table")
        ids = tensor(random.integers(-1, rows, (500, 8)), "int32")
        padded = Lookup("padded", table, ids, padding=Padding.MINUS_ONE)
        bags = {
            "lengths": tensor(lengths, "int32"),
            "weights": tensor(random.random(4000, "float32")),
        }
        jagged = padded._replace(ids=keras.ops.reshape(ids, (-1,)), combiner=Combiner.MEAN, **bags)
        found = (
            native_lookup.look_up([[padded, jagged]]),
            reference_lookup.look_up([[padded, jagged]]),
        )
        got, wanted = (
            [keras.ops.convert_to_numpy(x) for x in (*each.outputs, *each.usages[0][2:])]
            for each in found
        )
    is_used = wanted[1] < rows  # the source and scale of a dropped id are not compared
    for k, (a, b) in enumerate(zip(got, wanted, strict=True)):
        is_close = np.isclose(a, b, _TOLERANCE, _NEGLIGIBLE)
        if not np.all(is_close[is_used] if k > 1 else is_close):
            raise WrongNumbers("a pooled lookup differs from keras.ops")


@functools.cache
def code_digest() -> str:
    """A hash of the Keras version and of this package's code, to key cached check results."""
    paths = sorted([*PACKAGE.rglob("*.py"), *SOURCES.glob("*/binding.cc")])
    return cache.digest(keras.__version__, *(path.read_bytes() for path in paths))


def _compare(variable: Variable, expected: Variable) -> None:
    got, wanted = (np.array(tensors.fetch(v), "float64") for v in (variable, expected))
    differs = ~np.isclose(got, wanted, _TOLERANCE, _NEGLIGIBLE, equal_nan=True)
    if variable.dtype in _NEXT_VALUE and differs.sum() <= 1 + _TIPPED_SHARE * differs.size:
        relative, absolute = _NEXT_VALUE[variable.dtype]
        differs &= ~np.isclose(got, wanted, relative, absolute + _NEGLIGIBLE)
    if differs.any():
        error = np.abs(got - wanted)[differs].max()
        raise WrongNumbers(f"'{variable.name}' differs from keras.ops by {error:.2g}")


class _Trial:
    """Test data: dense variables and tables. The formula updates whichever kind it is for."""

    def __init__(self, case: Case) -> None:
        self.random, self.formats, formula = np.random.default_rng(0), case.formats, case.formula
        self.wide_dtype = wide_dtype(self.formats.weights)
        self.state: list[Variable] = []
        self.sums: Variable | None = None
        self.steps = [*_FIRST_STEPS, _LATE_STEP]
        self.dense = _DENSE + _MANY_MORE if case == BASIC else _DENSE
        self.tables = [_TABLE, _WIDE_TABLE] if case == BASIC or formula.is_row_wise else []
        if isinstance(formula, RowTrace):
            # An integer constant may be the period of a rare event, so test the steps around it.
            periods = [int(x) for x in formula.constants if x.is_integer() and 1 < x < 2**31]
            events = {t for period in periods for t in (period - 1, period)}
            self.steps = [*_FIRST_STEPS, *sorted({_LATE_STEP, *events})]
        self.parameters = [
            self._parameter(
                i, shape, formula.slots if (shape in self.tables) == formula.is_row_wise else ()
            )
            for i, shape in enumerate(self.dense + self.tables)
        ]
        self.norms = self._variable("norms", np.zeros((2, len(self.parameters))))
        wrappers = []
        if not isinstance(formula, RowTrace) and formula.is_sum:
            shape = len(formula.elements.outputs), len(self.parameters)
            self.sums = self._variable("sums", np.zeros(shape))
        elif not formula.is_row_wise:
            wrappers = [
                self._copies(Blend, "copy"),
                self._copies(Sum, "recent", "banked", "closed"),
            ]
        own = [p for p in self.parameters if (p.shape in self.tables) == formula.is_row_wise]
        self.update = Update(
            formula,
            own,
            wrappers,
            [GroupOptions(rate_scale=0.5, decay=0.1)],
            MasterUse.CHECKED if self.formats.has_master else MasterUse.NONE,
            clip_value=1.5,
            rounds_stochastically=case.rounds_stochastically,
            may_shrink=True,
        )

    def _variable(self, name: str, values: np.ndarray, dtype: str | None = None) -> Variable:
        dtype = dtype or self.wide_dtype
        values = values.astype("float32" if dtype in NARROW else dtype)
        self.state.append(keras.Variable(values, dtype=dtype, name=name, trainable=False))
        return self.state[-1]

    def _parameter(self, index: int, shape: tuple[int, ...], slots: Sequence[Slot]) -> Parameter:
        weights = self._variable(
            "weights", self.random.standard_normal(shape), self.formats.weights
        )
        master = self._variable("master", np.zeros(shape)) if self.formats.has_master else None
        stored = [self._slot(k, slot, shape) for k, slot in enumerate(slots)]
        return Parameter(index, weights, master, stored)

    def _slot(self, k: int, slot: Slot, shape: tuple[int, ...]) -> StoredSlot:
        name, dtype = f"slot_{k}", self.formats.slots[k]
        if isinstance(slot, RowSlot) and slot.is_count:  # some rows are about to reach a period
            counts = self.random.choice(self.steps, shape[:1])
            return StoredSlot(name, slot, self._variable(name, counts, dtype))
        values = self._variable(
            name, np.zeros(shape[:1] if isinstance(slot, RowSlot) else shape), dtype
        )
        if dtype != "int8":
            return StoredSlot(name, slot, values)
        blocks = np.zeros(-(-np.prod(shape) // INT8_BLOCK))
        return StoredSlot(name, slot, values, self._variable(f"{name}_tops", blocks, "int16"))

    def _copies(self, action: type[Action], *names: str) -> Copies:
        copies = [tuple(self._variable(n, np.zeros(shape)) for n in names) for shape in self.dense]
        return Copies(action, copies)

    def _completed(self, inputs: StepInputs) -> StepInputs:
        """Adds made-up positive values for the formula's precomputed inputs or schedules."""
        formula = self.update.formula
        if isinstance(formula, RowTrace):
            return dataclasses.replace(
                inputs, schedules=[0.5] * (max(formula.schedules, default=-1) + 1)
            )

        def given(g: Gradient, k: int) -> Tensor:
            values = keras.ops.abs(keras.ops.cast(g, self.wide_dtype)) + 1 / (k + 1)
            return values[..., :1] if k % 2 else values

        counts = keras.ops.cast(inputs.steps, self.wide_dtype)
        rows = [k + 1 / (counts + 1) for k in range(len(formula.precomputed_numbers))]
        positions = range(len(formula.precomputed_tensors))
        return dataclasses.replace(
            inputs,
            precomputed_numbers=keras.ops.stack(rows) if rows else None,
            precomputed_tensors=[
                [given(g, k) for k in positions] for g in inputs.gradients if positions
            ],
        )

    def run(self, passes: Passes, device: Device) -> Iterator[list[Variable]]:
        """Yields all weights and state after each step."""

        def step(steps: Tensor, factors: Tensor, *given: Tensor) -> None:
            gradients: list[Gradient] = [*given[: len(self.dense)]]
            if self.tables:
                ids, values, sources, scales, plain_ids, plain_values = given[len(self.dense) :]
                gradients += (Rows(ids, values, sources, scales), Rows(plain_ids, plain_values))
            dtype, t = self.wide_dtype, steps[0]
            tensors.write(self.norms, passes.measure(self.parameters, gradients, dtype))
            if self.update.formula is NO_RULE:
                gradients = [None] * len(gradients)
            weight = keras.ops.cast(t > 1, "float32") / 2
            actions: list[Action] = [Blend(t == 1, weight, t == 2), Sum(t > 0, t == 2, t == 3)]
            actions = actions[: len(self.update.wrappers)]
            inputs = self._completed(StepInputs(gradients, steps, dtype, 0.1, factors, actions))
            if self.sums is None:
                passes.update(self.update, inputs)
            else:
                tensors.write(self.sums, passes.sums(self.update, inputs) / _DENSE[0][0])

        passes.prepare([self.update])
        take_step, tensor = native.stepper(device, step, self.state), keras.ops.convert_to_tensor
        # As under `clipnorm`, each variable has its own, and one is in its form for tiny factors.
        factors = np.resize([0.75, -0.5 / SHRINK, 0.625, 1.0], len(self.parameters))
        for t in self.steps:
            take_step(
                tensor([t] * len(self.parameters), "int32"),
                tensor(factors, self.wide_dtype),
                *(self._dense(shape, is_spoiled=t == self.steps[-1]) for shape in self.dense),
                *(self._sparse() if self.tables else ()),
            )
            yield self.state

    def _dense(self, shape: tuple[int, ...], is_spoiled: bool) -> Tensor:
        values = self.random.standard_normal(1 + np.prod(shape), "float32")
        if is_spoiled and shape == _DENSE[1]:
            values[1] = np.nan
        given = keras.ops.convert_to_tensor(values, self.formats.gradient)
        # On torch the second is a view that is not aligned.
        return keras.ops.reshape(given[1:] if shape == _DENSE[1] else given[:-1], shape)

    def _sparse(self) -> list[Tensor]:
        """A pooled lookup's gradient for the first table, and plain rows for the second."""
        random, tensor = self.random, keras.ops.convert_to_tensor

        def ids(count: int, rows: int) -> Tensor:
            return tensor((random.random(count) ** 3 * rows).astype("int32"))

        def values(*shape: int) -> Tensor:
            # They are rounded, so that the repeats of a row sum exactly in any order.
            rounded = np.round(16 * random.standard_normal(shape, "float32")) / 16
            return tensor(rounded, self.formats.gradient)

        sources = tensor(np.arange(_IDS, dtype="int32") * _BAGS // _IDS)
        scales = tensor(random.integers(1, 5, _IDS) / 4, self.wide_dtype)
        pooled = ids(_IDS, _TABLE[0]), values(_BAGS, _TABLE[1]), sources, scales
        return [*pooled, ids(99, _WIDE_TABLE[0]), values(99, _WIDE_TABLE[1])]
