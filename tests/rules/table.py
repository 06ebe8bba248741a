"""Every rule, once. An entry here puts a rule through all tests that every rule must pass."""

import dataclasses
from collections.abc import Callable

import keras_opt as ko
from keras_opt._optimizer.rule import Rule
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
    default_decay: float = 0.0
    is_elementwise: bool = True  # whether no element's step depends on another's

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
    "cautiousadam": Entry(
        ko.FusedAdam,
        formulas.adam,
        1e-3,
        2,
        {"cautious": True},
        variants=({"amsgrad": True, "adam_w_mode": False},),
        is_elementwise=False,
    ),
    "cautiouslion": Entry(
        ko.FusedLion,
        formulas.lion,
        1e-4,
        2,
        {"cautious": True, "beta_2": 0.5},
        variants=({"beta_1": 0.99},),
        is_elementwise=False,
    ),
    "lamb": Entry(
        ko.FusedLamb, formulas.lamb, 1e-3, 2, variants=({"epsilon": 0.1},), is_elementwise=False
    ),
    "prodigy": Entry(
        ko.Prodigy,
        formulas.prodigy,
        1.0,
        2,
        {"learning_rate": 0.5, "d0": 0.03125, "d_coef": 8.0, "beta_2": 0.9},
        variants=(
            {"growth_rate": 1.05, "beta_3": 0.5, "decoupled_weight_decay": False},
            {"bias_correction": True, "safeguard_warmup": True, "epsilon": 0.1},
        ),
        is_elementwise=False,
    ),
    "schedulefreeadamw": Entry(
        ko.ScheduleFreeAdamW,
        formulas.schedule_free,
        0.0025,
        2,
        variants=({"warmup_steps": 4, "weight_step_power": 0.5, "weight_lr_power": 1.0},),
    ),
    "adafactor": Entry(
        ko.FusedAdafactor,
        formulas.adafactor,
        1e-2,
        2,
        {"beta_1": 0.5},
        variants=(
            {"beta_1": None, "learning_rate": 0.5, "epsilon_2": 2.0, "epsilon_1": 0.1},
            {"relative_step": False, "scale_parameter": False, "clip_threshold": 0.5},
        ),
        is_elementwise=False,
    ),
    "muon": Entry(
        ko.FusedMuon,
        formulas.muon,
        1e-3,
        4,
        variants=(
            {"nesterov": False, "adjust_lr": "match_rms_adamw", "ns_steps": 2, "ns_epsilon": 1.0},
            {"adam_lr_ratio": 0.5, "adam_weight_decay": 0.3, "adam_beta_1": 0.5, "epsilon": 0.1},
        ),
        default_decay=0.1,
        is_elementwise=False,
    ),
    "soap": Entry(
        ko.SOAP,
        formulas.soap,
        3e-3,
        2,
        {"precondition_frequency": 3},
        variants=({"max_precond_dim": 3, "shampoo_beta": 0.5}, {"bias_correction": False}),
        default_decay=0.01,
        is_elementwise=False,
    ),
    "lazyadam": Entry(ko.LazyAdam, formulas.lazy_adam, 1e-3, 2, has_decay=False),
    "partial": Entry(ko.PartialRowwiseAdam, formulas.partial_rowwise_adam, 1e-2, 2),
    "rowwise": Entry(
        ko.RowwiseAdagrad, formulas.rowwise_adagrad, 1e-2, 8, {"initial_accumulator_value": 0.3}
    ),
    "sparsesgd": Entry(ko.SparseSGD, formulas.sparse_sgd, 1e-3, 0),
    "sparseadagrad": Entry(
        ko.SparseAdagrad,
        formulas.adagrad,
        1e-2,
        0,
        {"initial_accumulator_value": 0.3, "learning_rate_decay": 0.2},
    ),
    "sparseftrl": Entry(
        ko.SparseFtrl,
        formulas.ftrl,
        1e-3,
        0,
        {"l1_regularization_strength": 0.5, "l2_regularization_strength": 0.3, "beta": 0.2},
        variants=({"learning_rate_power": -0.7, "l2_shrinkage_regularization_strength": 0.1},),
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
ELEMENTWISE = [name for name in DENSE if RULES[name].is_elementwise]
