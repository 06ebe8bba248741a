"""Calls of Keras's twelve classic optimizers, to make with its classes and with their twins."""

import keras

from tests.support import tensor

# Each class's own arguments, with values that differ from the defaults.
UNUSUAL = {
    "Adam": {"beta_1": 0.7, "beta_2": 0.9, "epsilon": 0.1, "amsgrad": True},
    "AdamW": {"beta_1": 0.0, "beta_2": 0.8, "epsilon": 0.01, "amsgrad": True},
    "SGD": {"momentum": 0.8, "nesterov": True},
    "RMSprop": {"rho": 0.7, "momentum": 0.6, "epsilon": 0.1, "centered": True},
    "Adagrad": {"initial_accumulator_value": 0.5, "epsilon": 0.2},
    "Adadelta": {"rho": 0.6, "epsilon": 0.1},
    "Adamax": {"beta_1": 0.6, "beta_2": 0.5, "epsilon": 0.1},
    "Nadam": {"beta_1": 0.7, "beta_2": 0.9, "epsilon": 0.1},
    "Lion": {"beta_1": 0.61, "beta_2": 0.83},
    "Lamb": {"beta_1": 0.7, "beta_2": 0.9, "epsilon": 0.1},
    "Adafactor": {
        **{"beta_2_decay": -0.5, "epsilon_1": 0.1, "epsilon_2": 1.5},
        **{"clip_threshold": 0.5, "relative_step": False},
    },
    "Ftrl": {
        **{"learning_rate_power": -0.7, "initial_accumulator_value": 0.3, "beta": 0.2},
        **{"l1_regularization_strength": 0.1, "l2_regularization_strength": 0.2},
        "l2_shrinkage_regularization_strength": 0.1,
    },
}
NAMES = list(UNUSUAL)
SCHEDULE = keras.optimizers.schedules.PiecewiseConstantDecay([2, 5], [0.1, 0.7, 0.01])
EVERYTHING = {
    "weight_decay": 0.2,
    "use_ema": True,
    "ema_momentum": 0.6,
    "gradient_accumulation_steps": 2,
}


def step(optimizer, variables, calls):
    for grads in calls:
        optimizer.apply([tensor(g) for g in grads], variables)
