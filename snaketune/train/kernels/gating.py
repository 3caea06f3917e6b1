"""SwiGLU together with the halves of the three low-rank updates that touch its wide tensors.

Each wide tensor then crosses memory once in each direction. Rows come in runs, each with factors
of its own. Sums across programs go through partial results, so that they repeat exactly.
"""

# Triton reads a kernel's annotations as its own types.
# mypy: allow-untyped-defs

from typing import Any, NamedTuple

import torch
import triton
import triton.language as tl

from snaketune.train.kernels.tiles import find_tile, slot_count


class _Tiling(NamedTuple):
    height: int
    breadth: int
    reach: int
    """How far one program goes: along the columns forwards, and along the rows backwards."""
    num_warps: int
    stages: int


# Chosen by timing on an H200.
_FORWARD = _Tiling(64, 64, 1024, 4, 3)
_BACKWARD = _Tiling(64, 64, 1024, 4, 3)


def forward(
    gate: torch.Tensor,
    up: torch.Tensor,
    narrow: torch.Tensor,
    factors: torch.Tensor,
    weights: torch.Tensor | None,
    bounds: torch.Tensor,
) -> tuple[torch.Tensor, torch.Tensor]:
    """SwiGLU's result, and that result times the down projection's A.

    `narrow` is the input times the gate's and the up projection's A, side by side. `factors` has,
    for each run, their two B and the down projection's A, each as (width, rank).
    """
    rows, (runs, _, width, rank) = len(gate), factors.shape
    inner, parts = torch.empty_like(gate), triton.cdiv(width, _FORWARD.reach)
    narrowed = gate.new_empty(parts, rows, rank, dtype=torch.float32)
    _gate[parts, slot_count(rows, runs, _FORWARD.height)](
        *(gate, up, narrow, factors, weights, bounds, inner, narrowed, runs, rows),
        **_constants(width, rank, _FORWARD),
    )
    return inner, narrowed.sum(0).to(gate.dtype)


def backward(
    of_inner: torch.Tensor,
    of_narrowed: torch.Tensor,
    gate: torch.Tensor,
    up: torch.Tensor,
    narrow: torch.Tensor,
    factors: torch.Tensor,
    weights: torch.Tensor | None,
    bounds: torch.Tensor,
) -> list[torch.Tensor]:
    rows, (runs, _, width, rank) = len(gate), factors.shape
    strips, slots = triton.cdiv(width, _BACKWARD.breadth), slot_count(rows, runs, _BACKWARD.reach)
    of_gate, of_up, owners = torch.empty_like(gate), torch.empty_like(up), bounds.new_empty(slots)
    # In fp32, these partial sums would add a fifth to the kernel's traffic.
    of_narrow = narrow.new_empty(strips, *narrow.shape)
    of_factors = gate.new_empty(slots, factors[0].numel(), dtype=torch.float32)
    of_weights = gate.new_empty(strips, rows, 1, dtype=torch.float32)
    _gate_backward[strips, slots](
        *(of_inner, of_narrowed, gate, up, narrow, factors, weights, bounds),
        *(of_gate, of_up, of_narrow, of_factors, of_weights, owners, runs, rows),
        **_constants(width, rank, _BACKWARD),
    )
    is_owner = owners == torch.arange(runs, device=owners.device)[:, None]
    of_factors = (is_owner.float() @ of_factors).view_as(factors)
    gradients = [of_gate, of_up, of_narrow.sum(0), of_factors.to(factors.dtype)]
    return gradients if weights is None else [*gradients, of_weights.sum(0).to(weights.dtype)]


def _constants(width: int, rank: int, tiling: _Tiling) -> dict[str, Any]:
    # The matrix units take no side under 16.
    sizes = {"width": width, "rank": rank, "padded": max(16, triton.next_power_of_2(rank))}
    return sizes | tiling._asdict()


_kernel = triton.jit(do_not_specialize=["runs", "count"])


@_kernel
def _gate(
    gates,
    ups,
    narrow,
    factors,
    weights,
    bounds,
    inners,
    narrowed,
    runs,
    count,
    width: tl.constexpr,
    rank: tl.constexpr,
    padded: tl.constexpr,
    height: tl.constexpr,
    breadth: tl.constexpr,
    reach: tl.constexpr,
    stages: tl.constexpr,
):
    run, _, first, end = find_tile(bounds, runs, tl.program_id(1), height)
    if first >= end:
        return
    part, rows = tl.program_id(0), first + tl.arange(0, height)
    for_gate = _load_thin(narrow, 2 * rank, rows, end, rank, padded)
    for_up = _load_thin(narrow + rank, 2 * rank, rows, end, rank, padded)
    if weights is not None:
        weight = tl.load(weights + rows, rows < end, 0).to(tl.float32)[:, None]
    factors += run * 3 * width * rank
    total = tl.zeros([height, padded], tl.float32)
    last = tl.minimum(part * reach + reach, width)
    for at in tl.range(part * reach, last, breadth, num_stages=stages):
        columns = tl.multiple_of(at, breadth) + tl.arange(0, breadth)
        gate_b, up_b, down_a = _load_factors(factors, columns, width, rank, padded)
        places = rows[:, None].to(tl.int64) * width + columns
        inside = (rows[:, None] < end) & (columns < width)
        gate = _updated(gates + places, inside, for_gate, gate_b)
        inner = gate * _sigmoid(gate) * _updated(ups + places, inside, for_up, up_b)
        if weights is not None:
            inner *= weight
        inner = inner.to(down_a.dtype)
        tl.store(inners + places, inner, inside)
        total = tl.dot(inner, down_a, total)
    _store_thin(narrowed + part.to(tl.int64) * count * rank, rank, rows, end, rank, total)


@_kernel
def _gate_backward(
    of_inners,
    of_narrowed,
    gates,
    ups,
    narrow,
    factors,
    weights,
    bounds,
    of_gates,
    of_ups,
    of_narrow,
    of_factors,
    of_weights,
    owners,
    runs,
    count,
    width: tl.constexpr,
    rank: tl.constexpr,
    padded: tl.constexpr,
    height: tl.constexpr,
    breadth: tl.constexpr,
    reach: tl.constexpr,
    stages: tl.constexpr,
):
    strip, slot = tl.program_id(0), tl.program_id(1)
    run, _, first, end = find_tile(bounds, runs, slot, reach)
    tl.store(owners + slot, run)
    columns = strip * breadth + tl.arange(0, breadth)
    factors += run * 3 * width * rank
    gate_b, up_b, down_a = _load_factors(factors, columns, width, rank, padded)
    of_gate_b = tl.zeros([breadth, padded], tl.float32)
    of_up_b, of_down_a = tl.zeros_like(of_gate_b), tl.zeros_like(of_gate_b)
    of_narrow += strip.to(tl.int64) * count * 2 * rank
    for at in tl.range(first, tl.minimum(first + reach, end), height, num_stages=stages):
        rows = at + tl.arange(0, height)
        for_gate = _load_thin(narrow, 2 * rank, rows, end, rank, padded)
        for_up = _load_thin(narrow + rank, 2 * rank, rows, end, rank, padded)
        from_down = _load_thin(of_narrowed, rank, rows, end, rank, padded)
        places = rows[:, None].to(tl.int64) * width + columns
        inside = (rows[:, None] < end) & (columns < width)
        gate = _updated(gates + places, inside, for_gate, gate_b)
        up = _updated(ups + places, inside, for_up, up_b)
        slope = _updated(of_inners + places, inside, from_down, down_a)
        opening = _sigmoid(gate)
        active = gate * opening
        inner = active * up
        if weights is not None:
            tl.store(of_weights + strip * count + rows, tl.sum(slope * inner, 1), rows < end)
            weight = tl.load(weights + rows, rows < end, 0).to(tl.float32)[:, None]
            slope, inner = slope * weight, inner * weight
        of_gate = (slope * up * (opening + active * (1 - opening))).to(gate_b.dtype)
        of_up = (slope * active).to(up_b.dtype)
        tl.store(of_gates + places, of_gate, inside)
        tl.store(of_ups + places, of_up, inside)
        _store_thin(of_narrow, 2 * rank, rows, end, rank, tl.dot(of_gate, gate_b))
        _store_thin(of_narrow + rank, 2 * rank, rows, end, rank, tl.dot(of_up, up_b))
        of_gate_b = tl.dot(of_gate.T, for_gate, of_gate_b)
        of_up_b = tl.dot(of_up.T, for_up, of_up_b)
        of_down_a = tl.dot(inner.to(down_a.dtype).T, from_down, of_down_a)
    of_factors += slot.to(tl.int64) * 3 * width * rank
    _store_thin(of_factors, rank, columns, width, rank, of_gate_b)
    _store_thin(of_factors + width * rank, rank, columns, width, rank, of_up_b)
    _store_thin(of_factors + 2 * width * rank, rank, columns, width, rank, of_down_a)


@triton.jit
def _sigmoid(x):
    # The GPU has an instruction for this root, and none for a division.
    denominator = 1 + tl.exp2(x * -1.4426950408889634)
    return tl.rsqrt(denominator * denominator)


@triton.jit
def _updated(places, inside, narrow, factor):
    return tl.dot(narrow, factor.T, tl.load(places, inside, 0).to(tl.float32))


@triton.jit
def _load_factors(factors, columns, width: tl.constexpr, rank: tl.constexpr, padded: tl.constexpr):
    return (
        _load_thin(factors, rank, columns, width, rank, padded),
        _load_thin(factors + width * rank, rank, columns, width, rank, padded),
        _load_thin(factors + 2 * width * rank, rank, columns, width, rank, padded),
    )


@triton.jit
def _load_thin(base, stride: tl.constexpr, rows, end, rank: tl.constexpr, padded: tl.constexpr):
    columns = tl.arange(0, padded)
    inside = (rows[:, None] < end) & (columns < rank)
    return tl.load(base + rows[:, None] * stride + columns, inside, 0)


@triton.jit
def _store_thin(base, stride: tl.constexpr, rows, end, rank: tl.constexpr, tile):
    columns = tl.arange(0, tile.shape[1])
    tl.store(
        base + rows[:, None] * stride + columns, tile, (rows[:, None] < end) & (columns < rank)
    )
