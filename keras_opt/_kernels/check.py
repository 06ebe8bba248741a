"""Checks a path against keras.ops on a small input, before the path is used on a model.

Both run the rule's formula for a few steps, one of them skipped, and measure the gradients. A dense
formula also runs with a `Blend` and a `Sum` action. A long list of variables is passed the same way
for every rule, so that case is checked only once, with NO_RULE.
"""

import dataclasses
import functools
from collections.abc import Iterator, Mapping

import keras
import numpy as np

from keras_opt._backend import native, tensors
from keras_opt._backend.paths import Device
from keras_opt._backend.sparse_rows import Rows
from keras_opt._build import cache
from keras_opt._build.compiler import PACKAGE, SOURCES
from keras_opt._kernels import reference
from keras_opt._kernels.actions import Action, Blend, Sum
from keras_opt._kernels.lookup import native_lookup, reference_lookup
from keras_opt._kernels.lookup.bags import Combiner, Lookup, Padding
from keras_opt._kernels.parameter import Parameter
from keras_opt._kernels.update import (
    NO_RULE,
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
_DENSE = [((2311,), "float32"), ((7, 5), "bfloat16")]
_MANY_MORE = [((3,), "float32")] * 38
_TABLE = (3001, 38)
# Enough ids for several blocks of the sort. Some rows occur hundreds of times, and some never.
_IDS = 20_000
_FIRST_STEPS, _LATE_STEP = (1, 0, 2, 3), 1000  # 0 is a skipped step

# A device may fuse and reorder the arithmetic, which can also change how a 16-bit value rounds.
_TOLERANCES = {"bfloat16": 2.0**-7}
_TOLERANCE, _NEGLIGIBLE = 1e-4, 1e-5


class WrongNumbers(RuntimeError):
    """A path failed its check against keras.ops."""


def check(passes: Passes, device: Device, formula: Formula) -> None:
    with native.on_device(device):
        trials = _Trial(formula).run(passes, device), _Trial(formula).run(reference, device)
        for state, expected_state in zip(*trials, strict=True):
            for variable, expected in zip(state, expected_state, strict=True):
                _compare(variable, expected)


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
            list(map(keras.ops.convert_to_numpy, (*each.outputs, *each.usages[0][2:])))
            for each in found
        )
    is_used = wanted[1] < rows  # the source and scale of a dropped id are not compared
    for k, (a, b) in enumerate(zip(got, wanted, strict=True)):
        if not np.allclose(
            *((a[is_used], b[is_used]) if k > 1 else (a, b)), _TOLERANCE, _NEGLIGIBLE
        ):
            raise WrongNumbers("a pooled lookup differs from keras.ops")


@functools.cache
def code_digest() -> str:
    """A hash of the Keras version and of this package's code, to key cached check results."""
    paths = sorted([*PACKAGE.rglob("*.py"), *SOURCES.glob("*/binding.cc")])
    return cache.digest(keras.__version__, *(path.read_bytes() for path in paths))


def _compare(variable: Variable, expected: Variable) -> None:
    got, wanted = (np.array(tensors.fetch(v), "float64") for v in (variable, expected))
    tolerance = _TOLERANCES.get(variable.dtype, _TOLERANCE)
    if not np.allclose(got, wanted, tolerance, _NEGLIGIBLE, equal_nan=True):
        error = np.abs(got - wanted).max()
        raise WrongNumbers(f"'{variable.name}' differs from keras.ops by {error:.2g}")


class _Trial:
    """Test data: dense variables and a table. The formula updates whichever kind it is for."""

    def __init__(self, formula: Formula) -> None:
        self.random = np.random.default_rng(0)
        self.state: list[Variable] = []
        self.dense = _DENSE + _MANY_MORE if formula is NO_RULE else _DENSE
        self.norms = self._variable("norms", np.zeros((2, len(self.dense) + 1)))
        self.sums: Variable | None = None
        groups = [GroupOptions(rate_scale=0.5, decay=0.1)]
        slots = {f"slot_{k}": slot for k, slot in enumerate(formula.slots)}
        if isinstance(formula, RowTrace):
            # An integer constant may be the period of a rare event, so test the steps around it.
            periods = [int(x) for x in formula.constants if x.is_integer() and 1 < x < 2**31]
            events = {t for period in periods for t in (period - 1, period)}
            self.steps = [*_FIRST_STEPS, *sorted({_LATE_STEP, *events})]
            self.parameters = list(self._parameters({}, slots))
            self.update = Update(formula, self.parameters[-1:], groups=groups)
        else:
            self.steps = [*_FIRST_STEPS, _LATE_STEP]
            self.parameters = list(self._parameters(slots, {}))
            wrappers = [
                self._copies(Blend, "copy"),
                self._copies(Sum, "recent", "banked", "closed"),
            ]
            dense = self.parameters[:-1]
            if formula.is_sum:
                shape = len(formula.elements.outputs), len(self.parameters)
                self.sums, wrappers = self._variable("sums", np.zeros(shape)), []
            self.update = Update(
                formula, dense, wrappers, groups, MasterUse.CHECKED, clip_value=1.5
            )

    def _variable(self, name: str, values: np.ndarray, dtype: str = "float32") -> Variable:
        values = values.astype("int32" if dtype == "int" else "float32")
        self.state.append(keras.Variable(values, dtype=dtype, name=name, trainable=False))
        return self.state[-1]

    def _parameters(
        self, dense_slots: Mapping[str, Slot], table_slots: Mapping[str, Slot]
    ) -> Iterator[Parameter]:
        for i, (shape, dtype) in enumerate([*self.dense, (_TABLE, "float32")]):
            weights = self._variable("weights", self.random.standard_normal(shape), dtype)
            master = None if dtype == "float32" else self._variable("master", np.zeros(shape))
            slots = table_slots if shape == _TABLE else dense_slots
            yield Parameter(i, weights, master, [self._slot(*x, shape) for x in slots.items()])

    def _slot(self, name: str, slot: Slot, shape: tuple[int, ...]) -> StoredSlot:
        if isinstance(slot, RowSlot) and slot.is_count:  # some rows are about to reach a period
            counts = self.random.choice(self.steps, shape[:1])
            return StoredSlot(name, slot, self._variable(name, counts, "int"))
        zeros = np.zeros(shape[:1] if isinstance(slot, RowSlot) else shape)
        return StoredSlot(name, slot, self._variable(name, zeros))

    def _copies(self, action: type[Action], *names: str) -> Copies:
        copies = [
            tuple(self._variable(n, np.zeros(shape)) for n in names) for shape, _ in self.dense
        ]
        return Copies(action, copies)

    def _completed(self, inputs: StepInputs) -> StepInputs:
        """Adds made-up positive values for the formula's precomputed inputs or schedules."""
        formula = self.update.formula
        if isinstance(formula, RowTrace):
            return dataclasses.replace(
                inputs, schedules=[0.5] * (max(formula.schedules, default=-1) + 1)
            )

        def given(g: Gradient, k: int) -> Tensor:
            values = keras.ops.abs(keras.ops.cast(g, "float32")) + 1 / (k + 1)
            return values[..., :1] if k % 2 else values

        counts = keras.ops.cast(inputs.steps, "float32")
        rows = [k + 1 / (counts + 1) for k in range(len(formula.precomputed_numbers))]
        positions = range(len(formula.precomputed_tensors))
        return dataclasses.replace(
            inputs,
            precomputed_numbers=keras.ops.stack(rows) if rows else None,
            precomputed_tensors=[
                [given(g, k) for k in positions] for g in inputs.gradients[:-1] if positions
            ],
        )

    def run(self, passes: Passes, device: Device) -> Iterator[list[Variable]]:
        """Yields all weights and state after each step."""

        def step(steps: Tensor, ids: Tensor, *values: Tensor) -> None:
            gradients: list[Gradient] = [*values[:-1], Rows(ids, values[-1])]
            tensors.write(self.norms, passes.measure(self.parameters, gradients, "float32"))
            if self.update.formula is NO_RULE:
                gradients = [None] * len(gradients)
            t = steps[0]
            weight = keras.ops.cast(t > 1, "float32") / 2
            actions: list[Action] = [Blend(t == 1, weight, t == 2), Sum(t > 0, t == 2, t == 3)]
            actions = actions[: len(self.update.wrappers)]
            inputs = self._completed(StepInputs(gradients, steps, "float32", 0.1, 0.75, actions))
            if self.sums is None:
                passes.update(self.update, inputs)
            else:
                tensors.write(self.sums, passes.sums(self.update, inputs) / _DENSE[0][0][0])

        passes.prepare([self.update])
        take_step, tensor = native.stepper(device, step, self.state), keras.ops.convert_to_tensor
        shapes = [*self.dense, ((_IDS, _TABLE[1]), "float32")]
        for t in self.steps:
            take_step(
                tensor([t] * len(self.parameters), "int32"),
                tensor((self.random.random(_IDS) ** 3 * _TABLE[0]).astype("int32")),
                *(tensor(self._gradient(shape), dtype) for shape, dtype in shapes),
            )
            yield self.state

    def _gradient(self, shape: tuple[int, ...]) -> np.ndarray:
        values = self.random.standard_normal(shape, "float32")
        # Sparse values are rounded so that the repeats of a row sum exactly in any order. Dense
        # values are not: where they cancelled exactly, a fused multiply-add would decide Lion's
        # sign.
        return np.round(64 * values) / 64 if shape[0] == _IDS else values
