"""One recipe with groups, schedules, accumulation and skipping, for us and for torch."""

import keras
import numpy as np

import keras_opt as ko
from tests.models import TorchAdam, draw, gradients

_schedules = keras.optimizers.schedules
RATE = _schedules.CosineDecay(0.1, 12)
DECAY = _schedules.PolynomialDecay(0.05, 8, 0.4)
BETA_1 = _schedules.PolynomialDecay(0.95, 6, 0.5)
BETA_2 = _schedules.PiecewiseConstantDecay([2], [0.8, 0.99])


def calls():
    """The gradients of 14 calls, of which two are not finite."""
    found = gradients(14)
    found[3][0][1, 1], found[8][1][0] = np.nan, -np.inf
    return found


def ours(**arguments):
    groups = [
        ko.no_decay(),
        ko.Group("dense", learning_rate_scale=0.5),
        ko.Group("kernel", beta_2=BETA_2),
    ]
    return ko.FusedAdam(
        RATE, BETA_1, weight_decay=DECAY, groups=groups, skip_nonfinite=True, **arguments
    )


def in_torch(period=1, counts_calls=True):
    """The weights after `calls`, from `torch.optim.AdamW` with one optimizer for each group."""
    kernel, bias = (TorchAdam([w]) for w in draw(0))
    clean = [grads for grads in calls() if all(np.isfinite(g).all() for g in grads)]
    for update in range(len(clean) // period):
        means = [np.mean(g, 0) for g in zip(*clean[update * period :][:period], strict=True)]
        count = (update + 1) * period - 1 if counts_calls else update
        rate, decay, beta_1, beta_2 = (float(each(count)) for each in (RATE, DECAY, BETA_1, BETA_2))
        kernel.optimizer.param_groups[0].update(
            lr=rate / 2, weight_decay=decay, betas=(beta_1, beta_2)
        )
        bias.optimizer.param_groups[0].update(lr=rate / 2, weight_decay=0, betas=(beta_1, 0.999))
        kernel.train([means[:1]])
        bias.train([means[1:]])
    return kernel.weights + bias.weights
