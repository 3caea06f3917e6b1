"""Decode 4-bit weights to bf16, moving each byte once."""

# Triton reads a kernel's annotations as its own types.
# mypy: allow-untyped-defs

import math
from functools import cache

import torch
import triton
import triton.language as tl

from snaketune.weights.tensors.packed import INT4, MXFP4, Scheme

# A word of eight codes becomes 16 bytes, which is what one thread can store at once.
WORDS, WARPS = 512, 4


def decode(
    codes: torch.Tensor,
    scales: torch.Tensor,
    width: int,
    scheme: Scheme,
    dtype: torch.dtype = torch.bfloat16,
) -> torch.Tensor:
    """The arguments are the fields of formats/four_bit.py's `FourBit`."""
    rows, pairs = codes.shape[-2:]
    values = codes.new_empty(*codes.shape[:-1], 2 * pairs, dtype=dtype)
    grid = (triton.cdiv(rows * pairs // 4, WORDS), math.prod(codes.shape[:-2]))
    _decode[grid](
        codes.view(torch.int32),
        scales,
        scales.view(torch.float32) if scheme.global_scale else None,
        None if scheme == INT4 or scheme.values == MXFP4.values else _table(scheme, codes.device),
        values,
        rows=rows,
        row_words=pairs // 4,
        row_scales=scales.shape[-1],
        group_words=width // 8,
        is_integer=scheme == INT4,
        has_negative_zero=math.copysign(1, scheme.values[8]) < 0,
        divides=scheme.global_scale == "divides",
        block=WORDS,
        num_warps=WARPS,
    )
    return values


@cache
def _table(scheme: Scheme, device: torch.device) -> torch.Tensor:
    return torch.tensor(scheme.values, dtype=torch.float32, device=device)


@triton.jit
def _decode(
    words,
    scales,
    global_scales,
    table,
    values,
    rows: tl.constexpr,
    row_words: tl.constexpr,
    row_scales: tl.constexpr,
    group_words: tl.constexpr,
    is_integer: tl.constexpr,
    has_negative_zero: tl.constexpr,
    divides: tl.constexpr,
    block: tl.constexpr,
):
    # A matrix is taken as one run of words, since widths such as gpt-oss's 2,880 fill no tile.
    first_row = tl.program_id(1).to(tl.int64) * rows
    word = tl.program_id(0) * block + tl.arange(0, block)
    inside = word < rows * row_words
    scales += first_row * row_scales
    if global_scales is not None:
        place = word // row_words * row_scales + word % row_words // group_words
        # These bits are the e4m3 value / 256 as fp16, also on GPUs that have no fp8 type.
        bits = (tl.load(scales + place, inside, 0).to(tl.int8).to(tl.int32) << 7) & ~0x4000
        scale = bits.to(tl.int16).to(tl.float16, bitcast=True).to(tl.float32) * 256.0
        ends = global_scales + (first_row + 1) * (row_scales // 4) - 1
        factor = tl.load(ends + word // row_words * (row_scales // 4), inside, 1.0)
        scale = tl.div_rn(scale, factor) if divides else scale * factor
    elif scales.dtype.element_ty == tl.uint8:
        exponent = tl.load(scales + word // group_words, inside, 0).to(tl.int32)
        scale = tl.maximum(exponent << 23, 1 << 22).to(tl.float32, bitcast=True)
    else:
        scale = tl.load(scales + word // group_words, inside, 0).to(tl.float32)

    codes = tl.load(words + first_row * row_words + word, inside, 0)[:, None]
    position = tl.arange(0, 8)[None, :]
    if table is not None:
        value = tl.load(table + ((codes >> (4 * position)) & 15))
    elif is_integer:
        # As the mantissa of 2**23, a code needs no conversion, which is slow.
        shifted = ((codes >> (4 * position)) & 15) | 0x4B000000
        value = shifted.to(tl.float32, bitcast=True) - (2.0**23 + 8)
    else:
        # The sign goes to bit 31 and the rest to bits 24 to 22, which gives the value / 2**126.
        shifted = ((codes << (28 - 4 * position)) >> 6) & -0x7E400000
        value = shifted.to(tl.float32, bitcast=True) * 2.0**126
        if not has_negative_zero:
            value += 0.0
    value *= scale[:, None]
    target = values + first_row * row_words * 8 + (word[:, None] * 8 + position)
    tl.store(target, value.to(values.dtype.element_ty), inside[:, None])
