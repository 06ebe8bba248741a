"""What only a real GPU shows, on torch: streams, graphs and devices. `make gpu-test` runs this."""

import keras
import numpy as np
import pytest
import torch

import keras_opt as ko
from tests.gpu import scenarios
from tests.support import assert_close, assert_same, variable

SHAPES = [(500, 70), (33, 6)]
KINDS = {
    "dense": (lambda: scenarios.adam(global_clipnorm=1.0), scenarios.dense),
    "rows": (lambda: ko.EMAInPlaceRowwiseAdagrad(step_ema=2, tables="w"), scenarios.bags),
}


class Run:
    """The same variables, gradients and optimizer each time."""

    def __init__(self, kind):
        rule, gradient = KINDS[kind]
        random = np.random.default_rng(0)
        self.variables = [
            variable(random.normal(size=shape), name=f"w{i}") for i, shape in enumerate(SHAPES)
        ]
        self.gradients = [gradient(random, shape, "float32") for shape in SHAPES]
        self.optimizer = ko.FP16Optimizer(ko.Lookahead(rule(), k=2), 4.0)
        self.optimizer.build(self.variables)
        assert self.variables[0].value.is_cuda

    def step(self, count=1):
        with scenarios.reaching_rare_cases():
            for _ in range(count):
                self.optimizer.apply(self.gradients, self.variables)
        return [*self.variables, *self.optimizer.variables]


@pytest.mark.parametrize("kind", KINDS)
def test_a_step_on_a_side_stream_waits_for_that_stream(kind):
    expected, run = Run(kind).step(3), Run(kind)
    values = [g.values if isinstance(g, tuple) else g for g in run.gradients]
    true_values = [x.clone() for x in values]
    for x in values:
        x.zero_()
    torch.cuda.synchronize()
    with torch.cuda.stream(torch.cuda.Stream()):
        torch.cuda._sleep(500_000_000)  # a kernel on any other stream would see the zeros
        torch._foreach_copy_(values, true_values)
        got = run.step(3)
    torch.cuda.synchronize()
    assert_same(got, expected)


@pytest.mark.parametrize("kind", KINDS)
def test_a_captured_step_follows_the_counters_when_replayed(kind):
    expected, run = Run(kind).step(6), Run(kind)
    got = run.step()
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):  # which also refuses any wait for the device
        run.step()
    for _ in range(5):
        graph.replay()
    assert_same(got, expected)


def test_a_compiled_step_gives_the_same_numbers():
    expected, run = Run("dense").step(3), Run("dense")
    run.step()
    step = torch.compile(lambda: run.optimizer.apply(run.gradients, run.variables))
    step()
    step()
    assert_close(run.variables, expected[: len(SHAPES)])


def test_a_gradient_on_another_device_is_refused():
    on_gpu = torch.ones(3, device="cuda")
    with pytest.raises((ValueError, RuntimeError), match="on different devices"):
        torch.ops.keras_opt.measure([0, -1, 1, -1], [on_gpu, on_gpu.cpu()], 2, False)


@pytest.mark.skipif(torch.cuda.device_count() < 2, reason="needs two GPUs")
def test_a_step_runs_on_a_device_that_is_not_the_current_one():
    expected = Run("dense").step(2)
    with keras.device("cuda:1"):
        got = Run("dense").step(2)
    assert got[0].value.device.index == 1
    assert_same(got, expected)
