"""Conversions between float32 and the raw bits of narrower floats.

numpy has no bf16 or fp8, and torch converts fp8 slowly, so they are done as integer arithmetic.
"""

import numpy as np

from snaketune.weights.tensors.tensor_file import FP8

FP8_MAX = 448.0
# An e4m3 code, moved to the top of a float32's fields, is its value divided by this.
FP8_REBIAS = np.float32(2.0**120)
# With the sign bit cleared, the largest bits that are not NaN.
LARGEST_NUMBER = {FP8: 0x7E, "BF16": 0x7F80, "F16": 0x7C00, "F32": 0x7F800000}


def has_nan(bits: np.ndarray, dtype: str) -> bool:
    if dtype not in LARGEST_NUMBER or not bits.size:
        return False
    # The largest signed integer is the largest positive float, and the largest unsigned one is
    # the largest negative float. So two reductions do it, with nothing written.
    largest, sign = LARGEST_NUMBER[dtype], 1 << (8 * bits.itemsize - 1)
    return bool(bits.view(f"<i{bits.itemsize}").max() > largest or bits.max() > sign + largest)


def to_float32(bits: np.ndarray, dtype: str) -> np.ndarray:
    """A new array of the values."""
    if dtype == FP8:
        return scaled_fp8(bits, np.float32(1))
    if dtype == "BF16":
        wide = bits.astype(np.uint32)
        wide <<= 16
        return wide.view(np.float32)
    if dtype in ("F8_E8M0", "U8"):
        # Scales that are stored as a bare exponent. 255 stands for NaN, and comes out infinite.
        with np.errstate(over="ignore"):
            return np.ldexp(np.float32(1), bits.astype(np.int32) - 127)
    return bits.view(f"<f{bits.itemsize}").astype(np.float32)


def scaled_fp8(codes: np.ndarray, scales: np.ndarray | np.float32) -> np.ndarray:
    """float32(codes) * scales, exactly. The two NaN codes need `has_nan`."""
    wide = codes.view(np.int8).astype(np.int32).view(np.uint32)
    wide <<= 20
    wide &= 0x87F00000
    values = wide.view(np.float32)
    if scales.max() < 256:
        values *= scales * FP8_REBIAS
    else:
        values *= FP8_REBIAS
        values *= scales
    return values


def narrow(values: np.ndarray, dtype: str, random: np.ndarray | None = None) -> np.ndarray:
    """The bits of `values` in `dtype`, which must be able to hold them. Overwrites `values`.

    With 16 `random` bits a value, each goes to one of its two neighbours with the odds that make
    its expected value exact. Without, it goes to the nearest, and a tie to the even one.
    """
    wide = values.view(np.uint32)
    if dtype == "F32":
        return wide
    if dtype == "BF16":
        return _drop_bits(wide, 16, random).astype(np.uint16)
    if dtype == "F16" and random is None:
        return values.astype(np.float16).view(np.uint16)

    # Rebiased, the narrow float's exponent and mantissa lie side by side inside the float32, with
    # the bits to drop below them. That holds for subnormals too.
    width, rebias, dropped = (8, 2.0**-120, 20) if dtype == FP8 else (16, 2.0**-112, 13)
    bits = np.signbit(values).astype(f"<u{width // 8}")
    bits *= 1 << (width - 1)
    values *= np.float32(rebias)
    bits |= _drop_bits(wide, dropped, random).astype(bits.dtype)
    return bits


def _drop_bits(wide: np.ndarray, count: int, random: np.ndarray | None) -> np.ndarray:
    if random is None:
        odd = wide >> count
        odd &= 1
        wide += odd
        wide += (1 << (count - 1)) - 1
        wide >>= count
        return wide
    if count > 16:
        wide >>= count - 16
    elif count < 16:
        wide <<= 16 - count
    wide += random
    wide >>= 16
    return wide
