"""The kernels' PTX and their launch code, on the simulated GPU. `make gpu-check` runs this."""

import ctypes
import math
import mmap
import re
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode

import keras_opt as ko
from keras_opt._backend import native, tensors
from keras_opt._kernels import check, reference
from keras_opt._kernels.native import NativePasses
from keras_opt._step import tally
from keras_opt._trace.slots import LAST_COUNT
from tests import test_reference_cases as recorded
from tests.gpu import simulation
from tests.gpu.scenarios import SCENARIOS
from tests.gpu.simulated_failures import new_process
from tests.support import assert_close, assert_same, snapshot, tensor, variable

pytestmark = pytest.mark.uses_keras_ops  # as the judge of each call

CODES = {1: torch.int8, 2: torch.int16}


def assert_alike(got, expected, floor=None):
    """The paths order their arithmetic differently.

    In a small format, that now and then tips a value over to the next code. Wrong rounding or noise
    would do so for half of them.
    """
    a, b = got.double().reshape(-1), expected.double().reshape(-1)
    rtol = {torch.float64: 1e-12}.get(got.dtype, 1e-5 * got.is_floating_point())
    floor = b.nan_to_num(0, 0, 0).abs().mean().nan_to_num(0).item() if floor is None else floor
    differs = ~torch.isclose(a, b, rtol, rtol * floor, equal_nan=True)
    if code := CODES.get(got.element_size()):
        distance = (got.reshape(-1).view(code).int() - expected.reshape(-1).view(code).int()).abs()
        assert differs.sum() <= 1 + got.numel() // 500
        differs &= distance != 1
    assert not differs.any(), f"{a[differs]} is not {b[differs]}"


@pytest.fixture
def judged(monkeypatch, gpu):
    """Compares each call with the reference path's result for the same input, and counts them."""
    measure, sums, update, calls = NativePasses.measure, NativePasses.sums, NativePasses.update, []

    def judged_measure(self, *arguments):
        result = measure(self, *arguments)
        assert_alike(result, reference.measure(*arguments), floor=1e-33)
        return result

    def judged_sums(self, *arguments):
        result = sums(self, *arguments)
        assert_alike(result, reference.sums(*arguments))
        return result

    def judged_update(self, work, inputs):
        state = [tensors.read(v).detach() for p in work.parameters for v in work.state_of(p)]
        before = [x.clone() for x in state]
        reference.update(work, inputs)
        expected = [x.clone() for x in state]
        for x, old in zip(state, before, strict=True):
            x.copy_(old)
        update(self, work, inputs)
        calls.append(gpu.launches)
        for x, wanted in zip(state, expected, strict=True):
            assert_alike(x, wanted)

    monkeypatch.setattr(NativePasses, "measure", judged_measure)
    monkeypatch.setattr(NativePasses, "sums", judged_sums)
    monkeypatch.setattr(NativePasses, "update", judged_update)
    for name in ("check", "check_lookup", "check_tally"):
        monkeypatch.setattr(check, name, lambda *_: None)
    # As on a GPU, Python learns no value, so skipped steps reach the kernels too.
    monkeypatch.setattr(tensors, "known", lambda tensor: tensor)
    gpu.tries_all_orders = True
    return calls


@pytest.mark.parametrize("name", SCENARIOS)
def test_each_call_equals_the_reference_path_in_any_order_of_threads(name, judged):
    SCENARIOS[name].run()
    assert any(judged)


@pytest.mark.parametrize("architecture", [75, 120], ids=["a T4", "NVRTC 13"])
@pytest.mark.parametrize("name", ["adam_int8_moments", "full_stack_dithered", "adagrad"])
def test_so_does_the_ptx_for_other_gpus(name, architecture, judged, gpu, monkeypatch):
    new_process(monkeypatch)
    gpu.architectures, gpu.driver_version = (architecture,) * 2, 13000
    SCENARIOS[name].run()
    assert any(judged)


@pytest.mark.parametrize(
    ("old", "new"), [(r"sqrt\.rn\.f32", "abs.f32"), (r"sub\.rn\.f32", "add.rn.f32")]
)
def test_one_changed_instruction_fails_a_reference_case(old, new, monkeypatch):
    def changed(*arguments, ptx_of=simulation.ptx_of):
        before, entry, after = ptx_of(*arguments).partition(".entry ko_update_tiles")
        return before + entry + re.sub(old, new, after, count=1)

    case = next(path for path in recorded.CASES if path.stem == "adam_defaults")
    with monkeypatch.context() as patch:
        new_process(patch)
        patch.setattr(simulation, "ptx_of", changed)
        patch.setattr(check, "check", lambda *_: None)  # which would find it first
        with pytest.raises(AssertionError):
            recorded.test_reproduces_the_original_software(case)
    new_process(monkeypatch)  # which also puts the right kernels back
    recorded.test_reproduces_the_original_software(case)


@pytest.mark.parametrize("options", [{}, {"skip_nonfinite": False}, {"loss_scale_factor": 8.0}])
@pytest.mark.parametrize("start", [0, LAST_COUNT - 2, 2**31 - 3])
def test_a_tally_decides_as_python_does(options, start, judged, monkeypatch):
    def history():
        variables = [variable([1.0, 2.0]) for _ in range(40)]
        optimizer, found = ko.FusedSGD(0.5, global_clipnorm=2.0, **options), []
        optimizer.build(variables)
        for counter in (x for x in optimizer.variables if "int" in x.dtype):
            counter.assign(np.full(counter.shape, start))
        for size in (0.0, 0.01, 30.0, 1e25, 1e37, np.inf, 1.0, np.nan):
            optimizer.apply([tensor([size, -size])] * 40, variables)
            found += snapshot([variables[0], *optimizer.variables])
        return found

    decisions, decide = [], tally.decide
    monkeypatch.setattr(tally, "decide", lambda *x: decisions.append(x) or decide(*x))
    got = history()
    monkeypatch.setattr(tally, "is_possible", lambda *_: False)
    for a, b in zip(got, history(), strict=True):
        np.testing.assert_allclose(a, b, rtol=2e-6 * (a.dtype.kind == "f"), atol=1e-6)
    assert len(decisions) == 8


def test_adamw_with_clipping_on_148_tensors_takes_at_most_20_launches(gpu, monkeypatch):
    monkeypatch.setattr(tensors, "known", lambda tensor: tensor)
    variables, launches = [variable(np.ones((2, 2) if i % 3 else 2)) for i in range(148)], []

    class Counting(TorchDispatchMode):
        def __torch_dispatch__(self, op, types, args=(), kwargs=None):
            result = op(*args, **(kwargs or {}))
            is_free = op.is_view or "empty" in op.name()
            launches.append(gpu.launches if op.namespace == "keras_opt" else not is_free)
            return result

    optimizer = ko.FusedAdam(weight_decay=0.01, global_clipnorm=1.0)
    optimizer.build(variables)
    gradients = [tensor(np.ones(v.shape)) for v in variables]
    with Counting():
        optimizer.apply(gradients, variables)
    assert 5 < sum(launches) <= 20


def one_step(make=ko.FusedAdam):
    weights = variable([[1.0], [2.0]])
    make(0.25, global_clipnorm=10.0).apply([tensor([[3.0], [-3.0]])], [weights])
    return weights


@pytest.mark.parametrize("device", [0, 1])
@pytest.mark.parametrize("uses_default_stream", [False, True])
def test_a_thread_with_no_context_steps_on_the_device_of_its_stream(
    device, uses_default_stream, gpu
):
    gpu.device, gpu.uses_default_stream = device, uses_default_stream
    with ThreadPoolExecutor(1) as thread:
        assert_close([thread.submit(one_step).result()], [np.array([[0.75], [2.25]])])


def test_hundreds_of_variables_take_a_few_launches(gpu):
    variables = [variable([1.0]) for _ in range(300)]
    ko.FusedAdam(0.25).apply([tensor([1.0])] * 300, variables)
    assert (gpu.parcels, gpu.launches) == (4, 6)
    assert_close(variables, [np.array([0.75])] * 300)


def test_the_first_use_check_reaches_several_parcels_and_blocks_of_the_sort(monkeypatch, gpu):
    one_step()
    measure, seen = NativePasses.measure, []

    def watched(*arguments):
        result = measure(*arguments)
        seen.append((gpu.parcels, gpu.sorting_blocks))
        return result

    monkeypatch.setattr(NativePasses, "measure", watched)
    check.check(NativePasses(on_cuda=True), torch.device("cpu"), check.BASIC)
    # Two lists are sent, so more parcels mean that a list took several.
    assert seen
    assert all(parcels > 2 and blocks > 4 for parcels, blocks in seen)


@pytest.mark.parametrize("rows", [255, 256, 65_535, 70_000])
def test_the_sort_takes_as_many_passes_as_the_ids_need(rows, judged):
    random = np.random.default_rng(0)
    ids = np.concatenate([random.integers(0, rows, 9000), [rows - 1] * 3])
    table = variable(np.zeros((rows, 1)))
    ko.RowwiseAdagrad().apply([ko.SparseRows(ids, tensor(random.normal(size=(9003, 1))))], [table])
    assert judged == [5 + 3 * math.ceil(rows.bit_length() / 8) + 1]


@pytest.mark.parametrize("make", [ko.FusedAdam, ko.RowwiseAdagrad])
def test_each_allocation_that_fails_is_reported_and_changes_nothing(make, gpu):
    variables = [variable(np.ones((3, 2)), dtype) for dtype in ("float32", "bfloat16")]
    optimizer = make(0.5)
    optimizer.build(variables)
    gradients = [ko.SparseRows([1], tensor(np.ones((1, 2)), v.dtype)) for v in variables]
    for gpu.allocations_allowed in range(100):
        try:
            optimizer.apply(gradients, variables)
        except (ValueError, RuntimeError) as error:
            failure = str(error)
        else:
            break
        assert "no room" in failure
        assert_same(variables, [np.ones((3, 2))] * 2)
    assert 5 < gpu.allocations_allowed < 99


OPEN = 1 << 14  # values; a whole number of pages on any system


def hollow(rows, width, is_end_open=True):
    """Address space for a table, in which any access faults but to its last values."""
    memory = mmap.mmap(-1, 4 * rows * width, mmap.MAP_PRIVATE, prot=mmap.PROT_READ)
    address = np.frombuffer(memory, "uint8").ctypes.data
    protect = ctypes.CDLL(None).mprotect
    protect.argtypes = ctypes.c_void_p, ctypes.c_size_t, ctypes.c_int
    assert protect(address, len(memory), 0) == 0
    assert protect(address + len(memory) - 4 * OPEN, 4 * OPEN, 3 * is_end_open) == 0
    view = (ctypes.c_float * (rows * width)).from_address(address)
    view.memory = memory
    return torch.frombuffer(view, dtype=torch.float32).view(rows, width)


def last_call_of(optimizer, gradients, monkeypatch, calls=1):
    """What a step on a small table hands to the core last."""
    table, seen = variable(np.zeros((4, 2)), name="table"), []
    optimizer.build([table])
    with monkeypatch.context() as patch:
        patch.setattr(native, "update", lambda *arguments: seen.append(arguments))
        for _ in range(calls):
            optimizer.apply(gradients, [table])
    rule, program, _, inputs = seen[-1]
    return list(rule.encode()), program, inputs


def test_the_last_of_2_to_the_33_rows_costs_what_that_of_a_small_table_does(monkeypatch, gpu):
    optimizer = ko.EMAInPlaceRowwiseAdagrad(0.5, epsilon=0.0, step_ema=10, tables="table")
    gradient = ko.SparseRows([3, 3], tensor(np.ones((2, 2))))
    rule, program, inputs = last_call_of(optimizer, [gradient], monkeypatch)
    gpu.runs_in_place, costs = True, []
    for rows in (2**14, 2**33):
        table, accumulators = hollow(rows, 2), hollow(rows, 1)
        ids = torch.full((2,), rows - 1)
        torch.ops.keras_opt.update(rule, program, [table, accumulators], [*inputs[:-1], ids])
        assert (table[-1, -1].item(), accumulators[-1, 0].item()) == (-0.5, 4)
        costs.append((gpu.threads, gpu.scratch_bytes))
    three_more_passes = 3 * (256 + 256 * 32 + 256)
    assert costs[1] == (costs[0][0] + three_more_passes, costs[0][1])


def test_an_idle_wrapper_touches_nothing_and_costs_the_same_at_any_size(monkeypatch, gpu):
    monkeypatch.setattr(tensors, "known", lambda tensor: tensor)
    optimizer = ko.Lookahead(ko.RowwiseAdagrad(), k=5)
    rule, program, inputs = last_call_of(optimizer, [tensor(np.ones((4, 2)))], monkeypatch, calls=2)
    gpu.runs_in_place, threads = True, []
    for rows in (2**21, 2**28):
        torch.ops.keras_opt.update(
            rule, program, [hollow(rows, 64, False) for _ in range(2)], inputs
        )
        threads.append(gpu.threads)
    assert threads[0] == threads[1] > 0


def test_a_busy_rule_leaves_an_idle_wrappers_copy_alone(monkeypatch, gpu):
    optimizer, gradient = ko.Lookahead(ko.FusedSGD(0.5), k=5), tensor(np.ones((4, 2)))
    rule, program, inputs = last_call_of(optimizer, [gradient], monkeypatch, calls=2)
    gpu.runs_in_place, weights = True, torch.zeros(OPEN, 1)
    state = [weights, hollow(OPEN, 1, False)]
    torch.ops.keras_opt.update(rule, program, state, [*inputs[:-1], torch.ones(OPEN, 1)])
    assert (weights == -0.5).all()
