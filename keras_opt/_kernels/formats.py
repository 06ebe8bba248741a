"""Number formats and rounding on keras.ops. Matches custom_ops/core/formats.h bit for bit."""

import math
from collections.abc import Sequence

from keras_opt._backend import ops, tensors
from keras_opt._kernels.scalars import dtype_of, is_known
from keras_opt._trace.slots import StoredSlot
from keras_opt._types import Scalar, Tensor

NARROW = ("float16", "bfloat16")
FLOATS = (*NARROW, "float32", "float64")
INT8_BLOCK = 64

# Values that are rounded in the same step draw from different streams of noise.
WEIGHTS_STREAM, SWEEP_STREAM, _FIRST_SLOT_STREAM = 0, 1, 2

_SMALLEST_NORMAL_FLOAT16 = 2.0**-14
_INT8_DROPPED_BITS = 20
_QUIET_NAN = 0x7FC00000
_GOLDEN_STRIDE = 0x9E3779B9 - 2**32


def wide_dtype(dtype: str) -> str:
    """The type of a variable's arithmetic and state."""
    return "float64" if dtype == "float64" else "float32"


def checked_master(master: Tensor, weights: Tensor) -> Tensor:
    """The master weights, except where the 16-bit variable was assigned from outside a step.

    Such an element no longer equals its rounded master, and the variable's value is used for it.
    """
    # Bits are compared since XLA may skip a rounding whose result is only compared.
    rounded = ops.view(ops.cast(master, dtype_of(weights)), "int16")
    return ops.where(rounded == ops.view(weights, "int16"), master, ops.cast(weights, "float32"))


def positions(shape: Sequence[int], like: Tensor) -> Tensor:
    """Each element's flat index, wrapped to 32 bits."""
    rows = shape[0] if shape else 1
    flat = row_positions(tensors.arange(rows, like), math.prod(shape[1:]))
    return ops.reshape(flat, tuple(shape))


def row_positions(ids: Tensor, width: int) -> Tensor:
    return ops.cast(ids, "int32")[:, None] * width + tensors.arange(width, ids)


def noise(variable: Scalar, t: Scalar, stream: int, where: Tensor) -> Tensor:
    """Random bits for stochastic rounding, hashed from the variable, step and position.

    With a hash there is no generator state to save or to synchronize.
    """
    return _mix(_key(variable, t, stream, where) + where)


def moment_noise(variable: Scalar, t: Scalar, slot: int, where: Tensor) -> Tensor:
    """Noise for rounding a small slot: a golden-ratio sequence over positions.

    The start of the sequence is hashed for each step, so the top bits are independent over time.
    """
    return _key(variable, t, _FIRST_SLOT_STREAM + slot, where) + where * _GOLDEN_STRIDE


def _key(variable: Scalar, t: Scalar, stream: int, like: Tensor) -> Tensor:
    count = tensors.constant(t, "int32", like) if is_known(t) else ops.cast(t, "int32")
    return _mix(_mix(count) + (variable * 8 + stream))


def _mix(x: Tensor) -> Tensor:
    x = (x ^ _top_bits(x, 16)) * 0x7FEB352D
    x = (x ^ _top_bits(x, 17)) * (0x846CA68B - 2**32)
    return x ^ _top_bits(x, 16)


def _top_bits(x: Tensor, count: int) -> Tensor:
    return ops.right_shift(x, 32 - count) & (2**count - 1)


def _dither(x: Tensor, dropped: int, noise: Tensor) -> Tensor:
    """Rounds float32 stochastically by clearing its lowest `dropped` bits.

    The probability of rounding away from zero is proportional to the value of those bits.
    """
    mask = 2**dropped - 1
    return ops.where(
        x != x, x, ops.view((ops.view(x, "int32") + (noise & mask)) & ~mask, "float32")
    )


def narrowed(x: Tensor, dtype: str, noise: Tensor | None) -> Tensor:
    """Rounds `x` to `dtype`: stochastically if `noise` is given, and otherwise to nearest."""
    if noise is not None and dtype == "bfloat16":
        x = _dither(ops.cast(x, "float32"), 16, noise)
    elif noise is not None and dtype == "float16":
        # Subnormals have the same spacing as the smallest normal values, so shift them into that
        # range, round, and shift back.
        sign = 1 - 2 * ops.cast(x < 0, "float32")
        lift = (
            sign * _SMALLEST_NORMAL_FLOAT16 * ops.cast(abs(x) < _SMALLEST_NORMAL_FLOAT16, "float32")
        )
        x = _dither(x + lift, 13, noise) - lift
    return ops.cast(x, dtype)


def _small_moment_bits(x: Tensor, dropped: int, noise: Tensor) -> Tensor:
    """Rounds a moment stochastically for 16-bit or 8-bit storage, and returns the float32 bits.

    Rounding to nearest would freeze a moment whose change in one step is less than half the spacing
    of the format.
    """
    x = ops.cast(x, "float32")
    bits = ops.view(_dither(x, dropped, _top_bits(noise, dropped)), "int32")
    return ops.where(x != x, _QUIET_NAN, bits)


def _encode_int8(x: Tensor, is_signed: bool, noise: Tensor) -> tuple[Tensor, Tensor]:
    """Returns the int8 codes and the highest level of each block.

    A level is a float32's exponent and the first three bits of its mantissa. A code stores a level
    relative to the highest in its block.
    """
    if math.prod(x.shape) == 0:  # TensorFlow cannot take the maximum of an empty tensor
        return ops.cast(x, "int8"), ops.cast(ops.reshape(x, (0,)), "int16")
    bits = _small_moment_bits(x, _INT8_DROPPED_BITS, noise)
    levels = _in_blocks(ops.right_shift(bits, _INT8_DROPPED_BITS) & 0x7FF)
    block_scales = ops.max(levels, axis=1, keepdims=True)
    codes = _from_blocks(
        ops.maximum(levels - block_scales + 127, 0 if is_signed else -128), x.shape
    )
    codes = ops.where(bits < 0, -codes, codes) if is_signed else codes
    return ops.cast(codes, "int8"), ops.cast(ops.reshape(block_scales, (-1,)), "int16")


def _decode_int8(codes: Tensor, block_scales: Tensor, is_signed: bool) -> Tensor:
    codes = ops.cast(codes, "int32")
    levels = (
        _in_blocks(abs(codes) if is_signed else codes)
        + ops.cast(block_scales, "int32")[:, None]
        - 127
    )
    levels = _from_blocks(ops.maximum(levels, 0), codes.shape)
    if not is_signed:
        return ops.view(levels * 2**_INT8_DROPPED_BITS, "float32")
    magnitude = ops.view(levels * ops.minimum(abs(codes), 1) * 2**_INT8_DROPPED_BITS, "float32")
    return ops.where(codes < 0, -magnitude, magnitude)


def _in_blocks(x: Tensor) -> Tensor:
    size = math.prod(x.shape)
    flat = ops.reshape(x, (size,))
    if size % INT8_BLOCK:
        padding = tensors.constant([0] * (-size % INT8_BLOCK), "int32", x)
        flat = ops.concatenate([flat, padding])
    return ops.reshape(flat, (-1, INT8_BLOCK))


def _from_blocks(blocks: Tensor, shape: Sequence[int]) -> Tensor:
    return ops.reshape(ops.reshape(blocks, (-1,))[: math.prod(shape)], tuple(shape))


def read_slot(slot: StoredSlot, dtype: str) -> Tensor:
    return decode_slot(slot, [tensors.read(variable) for variable in slot.variables], dtype)


def decode_slot(slot: StoredSlot, stored: Sequence[Tensor], dtype: str) -> Tensor:
    """Decodes `stored`, the values of `slot.variables`, into the slot's value in `dtype`."""
    if slot.block_scales is None:
        return ops.cast(stored[0], dtype)
    codes, block_scales = stored
    return ops.cast(_decode_int8(codes, block_scales, slot.slot.small == "signed"), dtype)


def encode_small_slot(slot: StoredSlot, value: Tensor, noise: Tensor) -> tuple[Tensor, ...]:
    """Encodes `value` as the values of `slot.variables`. `noise` comes from `moment_noise`."""
    if slot.block_scales is not None:
        return _encode_int8(value, slot.slot.small == "signed", noise)
    return (ops.cast(ops.view(_small_moment_bits(value, 16, noise), "float32"), "bfloat16"),)
