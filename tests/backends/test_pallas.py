"""The Pallas kernels, run by Pallas's interpreter and lowered for CUDA. Neither needs a GPU."""

import gc
import weakref

import keras
import numpy as np
import pytest

import keras_opt as ko
from keras_opt import _backend
from keras_opt._backend.paths import Path
from keras_opt._kernels.pallas import PallasPasses
from keras_opt._kernels.selection import selector
from tests import test_reference_cases as recorded
from tests.rules.table import DENSE, RULES
from tests.support import assert_close, assert_same, reference_path, tensor, to_numpy, variable

pytestmark = pytest.mark.only("jax", path="fused")


def pallas_path(interpret):
    from keras_opt._backend.jax.pallas import Pallas

    return Path("Pallas kernel", needs_check=True, pallas=Pallas(interpret))


@pytest.fixture(autouse=True, scope="module")
def quick_compiler():
    """These tests compile hundreds of tiny programs."""
    import jax

    jax.config.update("jax_disable_most_optimizations", True)
    yield
    jax.config.update("jax_disable_most_optimizations", False)


@pytest.fixture
def interpreted(monkeypatch):
    """Fails the test unless Pallas kernels ran, and nothing else did their work."""
    path, launches = pallas_path(interpret=True), []
    launch = type(path.pallas).launch

    def counted(*args):
        launches.append(None)
        return launch(*args)

    monkeypatch.setattr(type(path.pallas), "launch", counted)
    monkeypatch.setattr(_backend.native, "update", None)
    with selector.using(path):
        yield
    assert launches


# A rule's second case differs from its first in the formula, which is the same on every path.
CASES = [path for path in recorded.CASES if not path.stem.endswith("_2")]


@pytest.mark.usefixtures("interpreted")
@pytest.mark.parametrize("path", CASES, ids=lambda path: path.stem)
def test_reproduces_the_original_software(path):
    recorded.test_reproduces_the_original_software(path)


def stack(**arguments):
    adam = ko.FusedAdam(0.1, weight_decay=0.1, clipnorm=9.0, **arguments)
    return ko.FP16Optimizer(ko.ModelAverage(ko.Lookahead(adam, k=2)), init_scale=1.0)


def ensemble(mode):
    return ko.EnsembleRowwiseAdagrad(0.1, step_ema=2, step_swap=3, step_mode=mode)


# Between them, every formula, stage, sweep and number format.
NESTS = {
    "stack": (lambda: stack(gradient_accumulation_steps=2), "float16"),
    "int8": (lambda: ko.FusedAdam(0.1, amsgrad=True, state_dtype="int8"), "float32"),
    "dithered": (
        lambda: ko.FusedAdam(0.1, state_dtype="bfloat16", master_weights=False, clipvalue=1.0),
        "bfloat16",
    ),
    "around_stock": (lambda: ko.ExponentialAverage(keras.optimizers.SGD(0.1)), "float32"),
    "adagrad": (lambda: ko.RowwiseAdagrad(0.1, weight_decay=0.1, max_norm=5.0), "float16"),
    "lazy_adam": (lambda: ko.Lookahead(ko.LazyAdam(0.1), k=2), "float32"),
    "partial_adam": (lambda: ko.PartialRowwiseAdam(0.1, weight_decay=0.1), "float32"),
    "ema_in_place": (lambda: ko.EMAInPlaceRowwiseAdagrad(0.1, step_ema=2, tables="w"), "bfloat16"),
    "ensemble_iteration": (lambda: ensemble("iteration"), "float32"),
    "ensemble_counter": (lambda: ensemble("counter"), "float32"),
    "ensemble_table": (lambda: ensemble("table"), "float32"),
    **{name: (RULES[name].make, "float32") for name in DENSE},
}
SHAPE = (67, 38)  # several blocks, and no power of two


def built(name, count=1):
    make, dtype = NESTS[name]
    start = np.random.default_rng(0).normal(size=SHAPE)
    optimizer, variables = make(), [variable(start, dtype, "w") for _ in range(count)]
    optimizer.build(variables)
    return optimizer, variables


def rows_gradient(seed, dtype):
    random = np.random.default_rng(seed)
    ids = keras.ops.array(random.integers(0, SHAPE[0], 45), "int32")
    return ko.SparseRows(ids, tensor(random.normal(size=(45, SHAPE[1])), dtype))


def compiled_step(optimizer, variables):
    return _backend.native.stepper(None, optimizer.apply, [*variables, *optimizer.variables])


def trained(name):
    optimizer, variables = built(name)
    step = compiled_step(optimizer, variables)
    for seed in range(4):
        step([rows_gradient(seed, variables[0].dtype)])
    return [*variables, *optimizer.variables]


@pytest.mark.usefixtures("interpreted")
@pytest.mark.parametrize(
    "name", ["stack", "int8", "dithered", "ema_in_place", "ensemble_table", "adafactor"]
)
def test_compiled_steps_over_several_blocks_match_keras_ops(name, monkeypatch):
    # Fewer programs than blocks, as for a large variable.
    monkeypatch.setattr("keras_opt._backend.jax.pallas._MOST_PROGRAMS", 2)
    got = trained(name)
    with reference_path():
        assert_close(got, trained(name))


@pytest.mark.parametrize("name", NESTS)
def test_lowers_for_cuda_in_place(name, monkeypatch):
    import jax

    # So that every custom call is one of Pallas's.
    monkeypatch.setattr(_backend.sparse, "checked_ids", lambda ids, rows, table: ids)
    with selector.using(pallas_path(interpret=False)):
        optimizer, variables = built(name, count=2)
    dtype = variables[0].dtype
    gradients = [rows_gradient(0, dtype), tensor(np.ones(SHAPE), dtype)]
    arguments = [v.value for v in optimizer.variables], gradients, [v.value for v in variables]
    traced = jax.jit(optimizer.stateless_apply).trace(*arguments)
    lines = traced.lower(lowering_platforms=("cuda",)).as_text().splitlines()
    calls = [line for line in lines if "custom_call" in line and "@cusolver" not in line]
    assert calls
    assert all("triton" in call and "output_operand_alias<" in call for call in calls)


@pytest.fixture
def stored(monkeypatch, interpreted):
    """Counts the values that the kernels store."""
    import jax

    from keras_opt._backend.jax import pallas

    counts, store = [], pallas.Pallas.store

    def counted(self, stores):
        for _, _, mask, _ in stores:
            jax.debug.callback(lambda count: counts.append(int(count)), mask.sum())
        store(self, stores)

    def total():
        jax.effects_barrier()
        found, counts[:] = sum(counts), []
        return found

    monkeypatch.setattr(pallas.Pallas, "store", counted)
    pallas._call.clear_cache()
    yield total
    pallas._call.clear_cache()


def test_idle_stages_and_skipped_steps_store_nothing(stored):
    weights, optimizer = variable(np.ones(5)), ko.FP16Optimizer(ko.Lookahead(ko.FusedAdam(), k=3))
    optimizer.build([weights])
    step, counts = compiled_step(optimizer, [weights]), []
    for value in (1.0, 1.0, np.inf, 1.0):
        step([tensor(np.full(5, value))])
        counts.append(stored())
    # The weights and two moments; the slow copy only when it is seeded or blended.
    assert counts == [4 * 5, 3 * 5, 0, 4 * 5]


def test_a_row_wise_step_stores_only_its_rows(stored):
    table = variable(np.ones((500, 6)), name="table")
    optimizer = ko.EMAInPlaceRowwiseAdagrad(step_ema=9, tables="table")
    optimizer.apply([ko.SparseRows([499, 0, 499], np.ones((3, 6), "float32"))], [table])
    assert stored() == 2 * (6 + 1)
    assert_same([to_numpy(table)[1:499]], [np.ones((498, 6))])


@pytest.mark.usefixtures("interpreted")
def test_a_cached_kernel_does_not_keep_its_optimizer_alive():
    optimizer = ko.FusedAdam(beta_1=0.123)
    optimizer.apply([tensor([1.0])], [variable([1.0])])
    alive = weakref.ref(optimizer)
    del optimizer
    gc.collect()
    assert alive() is None


def test_rows_too_wide_for_pallas_take_the_next_path(monkeypatch):
    core = Path("core")
    monkeypatch.setattr(_backend.native, "paths", lambda _: [pallas_path(interpret=True), core])
    monkeypatch.delattr(PallasPasses, "update")
    table = variable(np.zeros((2, 4097)))
    ko.RowwiseAdagrad(0.5).apply([ko.SparseRows([1], np.ones((1, 4097), "float32"))], [table])
    assert_close([table], [np.repeat([[0.0], [-0.5]], 4097, axis=1)])
