"""Every rule, once. An entry here puts a rule through all tests that every rule must pass."""

import dataclasses
from collections.abc import Callable

import keras_opt as ko
from keras_opt._base.rule import Rule
from tests.rules import formulas


@dataclasses.dataclass(frozen=True)
class Entry:
    cls: type
    formula: Callable  # in NumPy
    default_rate: float  # its source's
    cases: int  # how many files in tests/cases start with its name
    # Those that most tests use, with as many slots as it can have.
    own_arguments: dict = dataclasses.field(default_factory=dict)
    # Other arguments that reach each of its branches between them.
    variants: tuple[dict, ...] = ()
    has_decay: bool = True

    @property
    def is_dense(self):
        return issubclass(self.cls, Rule)

    @property
    def arguments(self):
        return {"learning_rate": 0.05, "weight_decay": 0.1 * self.has_decay, **self.own_arguments}

    def make(self, **arguments):
        return self.cls(**self.arguments | arguments)


NEVER = 10**6  # steps between events that tests/tables looks after

RULES = {
    "adam": Entry(
        ko.FusedAdam,
        formulas.adam,
        1e-3,
        9,
        variants=({"amsgrad": True, "beta_2": 0.5, "adam_w_mode": False},),
    ),
    "sgd": Entry(
        ko.FusedSGD,
        formulas.sgd,
        1e-3,
        2,
        {"momentum": 0.9},
        variants=({"momentum": 0.0, "dampening": 0.5}, {"nesterov": True}, {"dampening": 0.3}),
    ),
    "rmsprop": Entry(
        ko.FusedRMSprop,
        formulas.rmsprop,
        1e-2,
        2,
        {"momentum": 0.5, "rho": 0.9},
        variants=({"centered": True, "momentum": 0.0, "epsilon": 0.1},),
    ),
    "adagrad": Entry(
        ko.FusedAdagrad,
        formulas.adagrad,
        1e-2,
        2,
        {"initial_accumulator_value": 0.3},
        variants=({"learning_rate_decay": 0.2, "epsilon": 0.1},),
    ),
    "lion": Entry(ko.FusedLion, formulas.lion, 1e-4, 2, variants=({"beta_1": 0.0},)),
    "radam": Entry(
        ko.RAdam,
        formulas.radam,
        1e-3,
        2,
        {"beta_2": 0.9},
        variants=({"beta_2": 0.0}, {"beta_2": 0.6, "decoupled_weight_decay": True}),
    ),
    "adabelief": Entry(
        ko.AdaBelief,
        formulas.adabelief,
        1e-3,
        2,
        variants=({"epsilon_root": 0.01, "epsilon": 0.1},),
    ),
    "ademamix": Entry(
        ko.AdEMAMix,
        formulas.ademamix,
        1e-3,
        2,
        {"beta_3": 0.99},
        variants=(
            {"alpha_warmup_steps": 3, "beta_3_warmup_steps": 5},
            {"beta_1": 0.0, "beta_3": 0},
        ),
    ),
    "adan": Entry(ko.Adan, formulas.adan, 1e-3, 2, variants=({"no_prox": True, "epsilon": 0.1},)),
    "lazyadam": Entry(ko.LazyAdam, formulas.lazy_adam, 1e-3, 2, has_decay=False),
    "partial": Entry(ko.PartialRowwiseAdam, formulas.partial_rowwise_adam, 1e-2, 2),
    "rowwise": Entry(
        ko.RowwiseAdagrad, formulas.rowwise_adagrad, 1e-2, 8, {"initial_accumulator_value": 0.3}
    ),
    "ensemble": Entry(ko.EnsembleRowwiseAdagrad, formulas.rowwise_adagrad, 1e-2, 5),
    "emainplace": Entry(
        ko.EMAInPlaceRowwiseAdagrad,
        formulas.rowwise_adagrad,
        1e-2,
        3,
        {"step_ema": NEVER, "tables": "w0|kernel"},
    ),
}
DENSE = [name for name, entry in RULES.items() if entry.is_dense]
