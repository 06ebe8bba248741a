"""Ten steps on one side, a checkpoint, and ten on the other equal twenty in torch."""

import numpy as np
import pytest
import torch

import keras_opt as ko
from tests.models import SHAPES, TorchAdam, draw, gradients, make_variables, train
from tests.support import assert_close, assert_same, snapshot, variable

DECAY = {"weight_decay": 0.1}
# Our rule, and the name and arguments of torch's.
TWINS = {
    "adamw": (lambda: ko.FusedAdam(0.05, **DECAY), "AdamW", DECAY),
    "adam": (
        lambda: ko.FusedAdam(0.05, amsgrad=True, adam_w_mode=False, **DECAY),
        "Adam",
        {"amsgrad": True, **DECAY},
    ),
    "radam": (lambda: ko.RAdam(0.05, beta_2=0.9), "RAdam", {"betas": (0.9, 0.9)}),
    "sgd": (
        lambda: ko.FusedSGD(0.05, momentum=0.9, dampening=0.2, **DECAY),
        "SGD",
        {"momentum": 0.9, "dampening": 0.2, **DECAY},
    ),
    "rmsprop": (
        lambda: ko.FusedRMSprop(0.05, momentum=0.5, centered=True),
        "RMSprop",
        {"momentum": 0.5, "centered": True},
    ),
    "adagrad": (
        lambda: ko.FusedAdagrad(0.05, learning_rate_decay=0.1),
        "Adagrad",
        {"lr_decay": 0.1},
    ),
    "adafactor": (lambda: ko.FusedAdafactor(0.05), "Adafactor", {}),
    "muon": (lambda: ko.FusedMuon(0.05, **DECAY), "Muon", DECAY),
    "lazyadam": (lambda: ko.LazyAdam(0.05), "SparseAdam", {}),
    "sparse_adagrad": (lambda: ko.SparseAdagrad(0.05), "Adagrad", {}),
}
each_twin = pytest.mark.parametrize("name", TWINS)


class InTorch(TorchAdam):
    def train(self, steps):
        if not isinstance(self.optimizer, torch.optim.SparseAdam):
            return super().train(steps)
        for grads in steps:
            for p, g in zip(self.parameters, grads, strict=True):
                p.grad = p.new_tensor(np.array(g, "float32")).to_sparse(1)
            self.optimizer.step()
        return self


def case(name):
    make, kind, options = TWINS[name]
    shapes = ((4, 4),) if name == "muon" else SHAPES
    # torch's Muon multiplies in bfloat16.
    tolerance = {"atol": 0.02} if name == "muon" else {"atol": 1e-5}
    steps = gradients(20, shapes)
    expected = InTorch(draw(0, shapes), kind, lr=0.05, **options).train(steps).weights
    return make(), shapes, steps, lambda got: assert_close(got, expected, **tolerance)


@each_twin
def test_torch_goes_on_from_ours_with_our_arguments(name):
    optimizer, shapes, steps, check = case(name)
    variables = make_variables(shapes=shapes)
    train(optimizer, variables, steps[:10])
    theirs = InTorch(snapshot(variables), TWINS[name][1])
    theirs.optimizer.load_state_dict(ko.interop.to_torch_state(optimizer, variables))
    check(theirs.train(steps[10:]).weights)


@each_twin
def test_ours_goes_on_from_torch(name):
    optimizer, shapes, steps, check = case(name)
    theirs = InTorch(draw(0, shapes), TWINS[name][1], lr=0.05, **TWINS[name][2]).train(steps[:10])
    variables = [variable(w, name=f"w{i}") for i, w in enumerate(theirs.weights)]
    ko.interop.load_torch_state(optimizer, theirs.optimizer.state_dict(), variables, transpose="")
    train(optimizer, variables, steps[10:])
    check(variables)


@pytest.mark.parametrize("rule", [ko.FusedAdam, ko.FusedAdafactor])
def test_groups_and_a_transposed_matrix_survive_the_way_there_and_back(rule, tmp_path):
    variables, groups = make_variables(), [ko.Group("w1", learning_rate_scale=0.5)]
    first, second = rule(0.1, groups=groups), rule(0.1, groups=groups)
    train(first, variables, gradients(3))
    torch.save(ko.interop.to_torch_state(first, variables, transpose="w0"), tmp_path / "state.pt")
    state_dict = torch.load(tmp_path / "state.pt")
    found = [(group["params"], group["lr"]) for group in state_dict["param_groups"]]
    assert found == [([0], pytest.approx(0.1)), ([1], pytest.approx(0.05))]
    assert {len(x) for x in state_dict["state"][0].values() if x.ndim == 2 and len(x) > 1} == {4}
    ko.interop.load_torch_state(second, state_dict, variables, transpose="w0")
    for each in variables:
        assert_same(second.state_of(each).values(), first.state_of(each).values())


def test_what_torch_lacks_is_named():
    variables, cautious, lion = make_variables(), ko.FusedAdam(cautious=True), ko.FusedLion()
    cautious.build(variables)
    with pytest.warns(UserWarning, match="nothing like `cautious=True`"):
        ko.interop.to_torch_state(cautious, variables)
    with pytest.raises(ValueError, match=r"must be one of .*FusedAdam"):
        ko.interop.to_torch_state(lion, variables)
