"""A step holds few temporaries at a time, and sums in bfloat16 lose nothing on average."""

import keras
import numpy as np
import pytest

import keras_opt as ko
from keras_opt._backend import tensors
from keras_opt._backend.paths import Path
from keras_opt._kernels.selection import selector
from keras_opt._step import buckets
from tests.models import gradients, make_variables, train
from tests.rules.table import RULES
from tests.support import assert_close, reference_path, tensor, to_numpy, variable

SHAPES = ((4, 4), (4,), (4, 4), (2, 4, 4), (4, 4))


@pytest.mark.parametrize("name", ["lamb", "adafactor", "muon", "soap", "prodigy"])
def test_buckets_change_no_number(name, monkeypatch):
    runs = []
    for most in (buckets.VALUES_ON_CPU, 20):
        monkeypatch.setattr(buckets, "VALUES_ON_CPU", most)
        optimizer, variables = ko.Lookahead(RULES[name].make(), k=2), make_variables(shapes=SHAPES)
        variables[2].constraint = keras.constraints.MaxNorm(3.0)
        calls = gradients(4, SHAPES)
        calls[1][0] = None
        train(optimizer, variables, calls)
        runs.append(variables)
    assert_close(*runs, atol=2e-5)


class Margins(ko.Rule):
    def slots(self, shape):
        return {"m": ko.Slot(small="signed")}

    def update(self, w, g, s, h):
        s.m = 0.5 * s.m + g
        term = s.m * w
        mixed = ko.ops.whole(keras.ops.tanh, 2 * term)
        return w - h.rate * (ko.ops.mean(term, -1) + 2 * ko.ops.mean(term, -2) + mixed)


@pytest.mark.only(path="fused")
@pytest.mark.parametrize(
    "shape", [(1, 1), (3, 5), (7, 1), (2, 3, 300), (700, 257), (5, 3, 101, 99)]
)
def test_the_kernels_sums_along_an_axis_are_those_of_keras_ops(shape):
    def run():
        variables, calls = make_variables(shapes=[shape] * 3), gradients(2, [shape] * 3)
        calls[0][1] = None
        train(Margins(0.1, clipvalue=1.5), variables, calls)
        return variables

    with reference_path():
        expected = run()
    assert_close(run(), expected)


@pytest.mark.only("jax", path="fused")
def test_xla_keeps_no_more_temporaries_than_for_stock_keras():
    import jax

    def temporaries(optimizer):
        model = keras.Sequential(
            [keras.Input((256,)), *(keras.layers.Dense(256) for _ in range(8))]
        )
        model.compile(optimizer, "mse")
        model.train_on_batch(*(batch := (np.ones((4, 256), "float32"),) * 2))
        lists = model.weights, [], optimizer.variables, model.metrics_variables
        state = tuple([v.value for v in each] for each in lists)
        step = jax.jit(model.train_step, donate_argnums=0).lower(state, batch).compile()
        return step.memory_analysis().temp_size_in_bytes / model.count_params()

    assert temporaries(ko.optimizers.AdamW()) < temporaries(keras.optimizers.AdamW()) + 0.5


@pytest.mark.only("torch", path="fused")
@pytest.mark.parametrize(
    ("make", "most"),
    [
        (lambda: ko.FP16Optimizer(ko.FusedMuon()), 0),
        (lambda: ko.FusedMuon(gradient_accumulation_steps=2), 1),
        (lambda: ko.SOAP(skip_nonfinite=True), 1),
    ],
)
@pytest.mark.usefixtures("tiny_buckets")
def test_a_matrix_rule_reads_at_most_one_flag_from_a_device(make, most):
    import torch
    from torch.utils._python_dispatch import TorchDispatchMode

    reads = []

    class Counting(TorchDispatchMode):
        def __torch_dispatch__(self, op, types, args=(), kwargs=None):
            if op in (
                torch.ops.aten._local_scalar_dense.default,
                torch.ops.aten.is_nonzero.default,
            ):
                reads.append(op)
                return 1
            return op(*args, **(kwargs or {}))

    with keras.device("meta"), selector.using(Path("shapes only")):
        variables = [keras.Variable("zeros", (4096, 2048 + i % 2)) for i in range(6)]
        (optimizer := make()).build(variables)
        with Counting():
            optimizer.apply([keras.ops.ones(v.shape) for v in variables], variables)
    assert len(reads) == most


@pytest.mark.only("torch")
def test_that_one_flag_gives_the_run_of_a_cpu(monkeypatch):
    def run():
        optimizer = ko.SOAP(0.05, precondition_frequency=2, gradient_accumulation_steps=2)
        variables, calls = make_variables(shapes=SHAPES), gradients(10, SHAPES)
        calls[0][0] = calls[1][0] = None
        train(optimizer, variables, calls)
        return variables

    expected = run()
    monkeypatch.setattr(tensors, "known", lambda value: value)
    monkeypatch.setattr(tensors, "waits_to_branch", lambda flag: True)
    assert_close(run(), expected, atol=2e-5)


def test_sums_in_bfloat16_are_half_the_size_and_right_on_average():
    weights = variable(np.zeros(4096))
    optimizer = ko.FusedSGD(1.0, gradient_accumulation_steps=4, accumulation_dtype="bfloat16")
    # Rounding to nearest would lose each of the small gradients.
    for gradient in [1.0, 0.001, 0.001, 0.001] * 16:
        optimizer.apply([tensor(np.full(4096, gradient))], [weights])
    sums = to_numpy(weights) / -16 * 4
    assert sums.mean() == pytest.approx(1.003, abs=1e-4)
    assert sums.std() < 0.002  # one update's is 0.0045, so each has noise of its own
    assert ko.memory_report(optimizer)["accumulated gradients"] == 2 * 4096
    with pytest.raises(ValueError, match="needs `gradient_accumulation_steps`"):
        ko.FusedSGD(accumulation_dtype="bfloat16")


@pytest.mark.parametrize("releases", [False, True])
@pytest.mark.usefixtures("tiny_buckets")
def test_the_summary_gives_the_expected_peak(releases):
    optimizer, lines = ko.FusedAdam(release_gradients=releases), []
    optimizer.build([variable(np.zeros(16)) for _ in range(10)])
    optimizer.summary(lines.append)
    at_once = 128 if releases and keras.backend.backend() == "torch" else 640
    state = sum(ko.memory_report(optimizer).values())
    assert f"peak: {640 + at_once + state:,} bytes (weights 640, gradients {at_once}," in lines[0]
