"""Train a GAN on scikit-learn's digits, with two optimizers and an averaged generator.

python -m examples.gan
"""

import keras
import numpy as np
from keras import layers, ops
from sklearn.datasets import load_digits

import keras_opt as ko

NOISE, BATCH = 16, 64


class GAN(keras.Model):
    """One loss whose two terms each reach one network, so that `fit` trains it on any backend."""

    def __init__(self) -> None:
        super().__init__()
        self.generator = keras.Sequential(
            [
                keras.Input((NOISE,)),
                layers.Dense(128, name="generator_hidden"),
                layers.BatchNormalization(name="generator_norm"),
                layers.ReLU(),
                layers.Dense(64, "sigmoid", name="generator_pixels"),
            ]
        )
        self.critic = keras.Sequential(
            [keras.Input((64,)), layers.Dense(128, "leaky_relu"), layers.Dense(1)]
        )
        self.seed = keras.random.SeedGenerator(0)
        self.built = True

    def call(self, real, training=False):
        noise = keras.random.normal((ops.shape(real)[0], NOISE), seed=self.seed)
        return self.generator(noise, training=training)

    def compute_loss(self, x, y, y_pred, sample_weight=None, training=True):
        real, fake = x, y_pred
        caught = ops.softplus(-self.critic(real)) + ops.softplus(
            self.critic(ops.stop_gradient(fake))
        )
        frozen = [ops.stop_gradient(weight) for weight in self.critic.trainable_variables]
        scores, _ = self.critic.stateless_call(frozen, [], fake)
        return ops.mean(caught + ops.softplus(-scores))


def frechet_distance(a: np.ndarray, b: np.ndarray) -> float:
    """Between two sets of images, by the means and covariances of their pixels."""
    first, second = np.cov(a.T), np.cov(b.T)
    roots = np.sqrt(np.abs(np.linalg.eigvals(first @ second)))
    return float(np.sum((a.mean(0) - b.mean(0)) ** 2) + np.trace(first + second) - 2 * roots.sum())


def run(epochs: int = 150) -> dict[str, float]:
    """Returns how far the generated digits are from the real ones."""
    keras.utils.set_random_seed(0)
    digits = (load_digits().data[:1792] / 16).astype("float32")
    noise = np.random.default_rng(0).normal(size=(len(digits), NOISE)).astype("float32")
    gan, distances = GAN(), {}

    def measure(name: str) -> None:
        images = ops.convert_to_numpy(gan.generator(noise))
        distances[name] = frechet_distance(images, digits)

    for_generator = ko.ExponentialAverage(ko.FusedAdam(2e-3, beta_1=0.5), 0.99, use_average=False)
    for_critic = ko.FusedAdam(2e-3, beta_1=0.5)
    by_path = keras.optimizers.OptimizerMap(for_critic, {".*generator_.*": for_generator})
    gan.compile(keras.optimizers.MultiOptimizer(by_path))

    measure("untrained")
    gan.fit(digits, batch_size=BATCH, epochs=epochs - 1, verbose=0)
    measure("training weights")
    # `fit` now ends with the average, and with normalization statistics that fit it.
    for_generator.use_average = True
    gan.fit(digits, batch_size=BATCH, verbose=0)
    measure("average")
    return distances


if __name__ == "__main__":
    print(run())
