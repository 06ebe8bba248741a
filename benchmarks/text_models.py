"""Two small models of stock Keras layers that predict the next byte of Python's own library."""

import functools
import sysconfig
from pathlib import Path

import keras
import numpy as np
from keras import layers

CONTEXT, BATCH, SYMBOLS = 64, 32, 128
_PAGE, _HELD_OUT_EVERY = 2048, 20


@functools.cache
def _text() -> dict[bool, np.ndarray]:
    """By whether it is held out."""
    files = sorted(Path(sysconfig.get_path("stdlib")).glob("*.py"))
    codes = np.frombuffer(b"".join(map(Path.read_bytes, files)), "uint8").clip(max=SYMBOLS - 1)
    pages = codes[: len(codes) - len(codes) % _PAGE].reshape(-1, _PAGE).astype("int32")
    is_held_out = np.arange(len(pages)) % _HELD_OUT_EVERY == 0
    return {flag: pages[is_held_out == flag].ravel() for flag in (False, True)}


def batches(count: int, seed: int, held_out: bool = False) -> tuple[np.ndarray, np.ndarray]:
    text = _text()[held_out]
    starts = np.random.default_rng(seed).integers(len(text) - CONTEXT - 1, size=count * BATCH)
    windows = np.lib.stride_tricks.sliding_window_view(text, CONTEXT + 1)[starts]
    return windows[:, :-1], windows[:, 1:]


class PositionEmbedding(layers.Layer):
    def build(self, shape: tuple[int, ...]) -> None:
        self.offsets = self.add_weight(shape[1:], "uniform", name="embeddings")

    def call(self, x: keras.KerasTensor) -> keras.KerasTensor:
        return x + self.offsets


def _with_head(tokens: keras.KerasTensor, x: keras.KerasTensor) -> keras.Model:
    return keras.Model(tokens, layers.Dense(SYMBOLS, name="head")(layers.LayerNormalization()(x)))


def transformer(width: int = 96, heads: int = 4) -> keras.Model:
    tokens = keras.Input((CONTEXT,), dtype="int32")
    x = PositionEmbedding()(layers.Embedding(SYMBOLS, width)(tokens))
    for _ in range(2):
        y = layers.LayerNormalization()(x)
        x += layers.MultiHeadAttention(heads, width // heads)(y, y, use_causal_mask=True)
        y = layers.Dense(4 * width, "relu")(layers.LayerNormalization()(x))
        x += layers.Dense(width)(y)
    return _with_head(tokens, x)


def convolutions(width: int = 64) -> keras.Model:
    tokens = keras.Input((CONTEXT,), dtype="int32")
    x = layers.Embedding(SYMBOLS, width)(tokens)
    for _ in range(3):
        y = layers.LayerNormalization()(x)
        x += layers.Conv1D(width, 3, padding="causal", activation="relu")(y)
    return _with_head(tokens, x)
