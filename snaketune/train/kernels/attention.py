"""Causal attention over packed samples, on Hopper's own matrix and copy instructions.

Tensors are contiguous, as (tokens, heads, width). A tile's width must be a power of two, so a key
of 192 is a main part of 128 and a rest of 64. No kernel adds atomically, so results repeat exactly.
"""

# Triton reads a kernel's annotations as its own types.
# mypy: allow-untyped-defs

import math
from typing import Any, NamedTuple

import torch
import triton
import triton.language as tl
from triton.tools.tensor_descriptor import TensorDescriptor

from snaketune.train.kernels.tiles import find_tile, slot_count


class _Tiling(NamedTuple):
    own: int
    """The rows whose result one program writes."""
    other: int
    """The rows that it meets in each turn of its loop."""
    warps: int
    stages: int


# By whether keys have a rest. Chosen by timing on an H200.
_FORWARD = {False: _Tiling(64, 64, 4, 3), True: _Tiling(64, 64, 4, 2)}
_QUERIES = {False: _Tiling(64, 64, 4, 2), True: _Tiling(64, 32, 4, 3)}
_KEYS = {False: _Tiling(64, 32, 4, 3), True: _Tiling(64, 32, 4, 3)}


def forward(
    q: torch.Tensor, k: torch.Tensor, v: torch.Tensor, bounds: torch.Tensor, scale: float
) -> tuple[torch.Tensor, torch.Tensor]:
    """The output, and the base-2 logarithm of each softmax's sum, as (heads, tokens)."""
    output = q.new_empty(*q.shape[:2], v.shape[2])
    normalisers = q.new_empty(q.shape[1], len(q), dtype=torch.float32)
    launch = _Launch(q, v, bounds, scale)
    launch(_attend, _FORWARD, q.shape[1], [q], [k, v], output, normalisers)
    return output, normalisers


def backward(
    slope: torch.Tensor,
    q: torch.Tensor,
    k: torch.Tensor,
    v: torch.Tensor,
    output: torch.Tensor,
    normalisers: torch.Tensor,
    bounds: torch.Tensor,
    scale: float,
) -> tuple[torch.Tensor, torch.Tensor, torch.Tensor]:
    of_q, of_k, of_v, means = (torch.empty_like(x) for x in (q, k, v, normalisers))
    launch = _Launch(q, v, bounds, scale)
    launch(
        _attend_queries, _QUERIES, q.shape[1], [q, slope], [k, v], output, normalisers, means, of_q
    )
    launch(_attend_keys, _KEYS, k.shape[1], [k, v], [q, slope], normalisers, means, of_k, of_v)
    return of_q, of_k, of_v


class _Launch:
    def __init__(self, q: torch.Tensor, v: torch.Tensor, bounds: torch.Tensor, scale: float):
        self._main, self._rest = v.shape[2], q.shape[2] - v.shape[2]
        self._tokens, self._samples = len(q), len(bounds) - 1
        self._shared = (bounds, self._samples, len(q), scale, scale * math.log2(math.e))
        self._heads = (q.shape[1], v.shape[1])
        # A pass starts with its longest samples, so taking heads in bands starts the longest
        # programs first. Without grouped queries, that would push the keys out of the cache.
        self._band = v.shape[1] if q.shape[1] > v.shape[1] else 1

    def __call__(
        self,
        kernel: Any,
        tilings: dict[bool, _Tiling],
        heads: int,
        own: list[torch.Tensor],
        other: list[torch.Tensor],
        *whole: torch.Tensor,
    ) -> None:
        tiling = tilings[self._rest > 0]
        slots = slot_count(self._tokens, self._samples, tiling.own)
        kernel[self._band, slots, heads // self._band](
            *self._tiles(own, tiling.own),
            *self._tiles(other, tiling.other),
            *whole,
            *self._shared,
            *(*self._heads, self._main, self._rest, tiling.own, tiling.other),
            num_warps=tiling.warps,
            num_stages=tiling.stages,
        )

    def _tiles(self, tensors: list[torch.Tensor], rows: int) -> list[TensorDescriptor | None]:
        """The first tensor's rest, and then each one's main part."""
        describe, flat = TensorDescriptor.from_tensor, [x.flatten(1) for x in tensors]
        rest = describe(flat[0], [rows, self._rest]) if self._rest else None
        return [rest, *(describe(x, [rows, self._main]) for x in flat)]


_kernel = triton.jit(do_not_specialize=["samples", "tokens"])


@_kernel
def _attend(
    q_rests,
    qs,
    k_rests,
    ks,
    vs,
    output,
    normalisers,
    bounds,
    samples,
    tokens,
    scale,
    scale_log2,
    heads: tl.constexpr,
    key_heads: tl.constexpr,
    main: tl.constexpr,
    rest: tl.constexpr,
    own: tl.constexpr,
    other: tl.constexpr,
):
    _, start, first, end = find_tile(bounds, samples, tl.program_id(1), own)
    if first >= end:
        return
    head, rows = _head(), first + tl.arange(0, own)
    key_head = head // (heads // key_heads)
    q = qs.load([first, head * (main + rest)])
    if rest:
        q_rest = q_rests.load([first, head * (main + rest) + main])
    largest, total = tl.full([own], -math.inf, tl.float32), tl.zeros([own], tl.float32)
    mixed = tl.zeros([own, main], tl.float32)
    for at in range(start, tl.minimum(first + own, end), other):
        scores = tl.dot(q, ks.load([at, key_head * (main + rest)]).T)
        if rest:
            scores = tl.dot(q_rest, k_rests.load([at, key_head * (main + rest) + main]).T, scores)
        if at + other > first:
            scores = tl.where(rows[:, None] >= at + tl.arange(0, other), scores, -math.inf)
        raised = tl.maximum(largest, tl.max(scores, 1) * scale_log2)
        shares, fading = tl.exp2(scores * scale_log2 - raised[:, None]), tl.exp2(largest - raised)
        largest, total = raised, total * fading + tl.sum(shares, 1)
        v = vs.load([at, key_head * main])
        mixed = tl.dot(shares.to(v.dtype), v, mixed * fading[:, None])
    tl.store(normalisers + head * tokens + rows, largest + tl.log2(total), rows < end)
    _store(output + head * main, heads * main, rows, end, mixed * (1 / total)[:, None])


@_kernel
def _attend_queries(
    q_rests,
    qs,
    slopes,
    k_rests,
    ks,
    vs,
    output,
    normalisers,
    means,
    of_qs,
    bounds,
    samples,
    tokens,
    scale,
    scale_log2,
    heads: tl.constexpr,
    key_heads: tl.constexpr,
    main: tl.constexpr,
    rest: tl.constexpr,
    own: tl.constexpr,
    other: tl.constexpr,
):
    """The queries' gradient, and `means`: each one's shares' gradients, weighted by the shares."""
    _, start, first, end = find_tile(bounds, samples, tl.program_id(1), own)
    if first >= end:
        return
    head, rows = _head(), first + tl.arange(0, own)
    key_head = head // (heads // key_heads)
    places = _places(output + head * main, heads * main, rows, main)
    mixed = tl.load(places, rows[:, None] < end, 0)
    normaliser = tl.load(normalisers + head * tokens + rows, rows < end, math.inf)
    q, slope = qs.load([first, head * (main + rest)]), slopes.load([first, head * main])
    mean = tl.sum(mixed.to(tl.float32) * slope.to(tl.float32), 1)
    tl.store(means + head * tokens + rows, mean, rows < end)
    of_q = tl.zeros([own, main], tl.float32)
    if rest:
        q_rest = q_rests.load([first, head * (main + rest) + main])
        of_rest = tl.zeros([own, rest], tl.float32)
    for at in range(start, tl.minimum(first + own, end), other):
        k = ks.load([at, key_head * (main + rest)])
        scores = tl.dot(q, k.T)
        if rest:
            k_rest = k_rests.load([at, key_head * (main + rest) + main])
            scores = tl.dot(q_rest, k_rest.T, scores)
        of_shares = tl.dot(slope, vs.load([at, key_head * main]).T)
        shares = tl.exp2(scores * scale_log2 - normaliser[:, None])
        if at + other > first:
            shares = tl.where(rows[:, None] >= at + tl.arange(0, other), shares, 0)
        of_scores = (shares * (of_shares - mean[:, None])).to(k.dtype)
        of_q = tl.dot(of_scores, k, of_q)
        if rest:
            of_rest = tl.dot(of_scores, k_rest, of_rest)
    of_qs += head * (main + rest)
    _store(of_qs, heads * (main + rest), rows, end, of_q * scale)
    if rest:
        _store(of_qs + main, heads * (main + rest), rows, end, of_rest * scale)


@_kernel
def _attend_keys(
    k_rests,
    ks,
    vs,
    q_rests,
    qs,
    slopes,
    normalisers,
    means,
    of_ks,
    of_vs,
    bounds,
    samples,
    tokens,
    scale,
    scale_log2,
    heads: tl.constexpr,
    key_heads: tl.constexpr,
    main: tl.constexpr,
    rest: tl.constexpr,
    own: tl.constexpr,
    other: tl.constexpr,
):
    """The keys' and the values' gradients, summed over their group of query heads."""
    _, _, first, end = find_tile(bounds, samples, tl.program_id(1), own)
    if first >= end:
        return
    key_head, rows = _head(), first + tl.arange(0, own)
    k, v = ks.load([first, key_head * (main + rest)]), vs.load([first, key_head * main])
    of_k, of_v = tl.zeros([own, main], tl.float32), tl.zeros([own, main], tl.float32)
    if rest:
        k_rest = k_rests.load([first, key_head * (main + rest) + main])
        of_rest = tl.zeros([own, rest], tl.float32)
    group: tl.constexpr = heads // key_heads
    for turn in range(tl.cdiv(end - first, other) * group):
        head, at = key_head * group + turn % group, first + turn // group * other
        queries = at + tl.arange(0, other)
        # The next sample's queries get shares of zero.
        normaliser = tl.load(normalisers + head * tokens + queries, queries < end, math.inf)
        mean = tl.load(means + head * tokens + queries, queries < end, 0)
        q, slope = qs.load([at, head * (main + rest)]), slopes.load([at, head * main])
        scores = tl.dot(k, q.T)
        if rest:
            q_rest = q_rests.load([at, head * (main + rest) + main])
            scores = tl.dot(k_rest, q_rest.T, scores)
        of_shares = tl.dot(v, slope.T)
        shares = tl.exp2(scores * scale_log2 - normaliser[None, :])
        shares = tl.where(rows[:, None] <= queries, shares, 0)
        of_v = tl.dot(shares.to(q.dtype), slope, of_v)
        of_scores = (shares * (of_shares - mean[None, :])).to(q.dtype)
        of_k = tl.dot(of_scores, q, of_k)
        if rest:
            of_rest = tl.dot(of_scores, q_rest, of_rest)
    _store(of_vs + key_head * main, key_heads * main, rows, end, of_v)
    of_ks += key_head * (main + rest)
    _store(of_ks, key_heads * (main + rest), rows, end, of_k * scale)
    if rest:
        _store(of_ks + main, key_heads * (main + rest), rows, end, of_rest * scale)


@triton.jit
def _head():
    return tl.program_id(2) * tl.num_programs(0) + tl.program_id(0)


@triton.jit
def _places(base, stride: tl.constexpr, rows, width: tl.constexpr):
    return base + rows[:, None].to(tl.int64) * stride + tl.arange(0, width)


@triton.jit
def _store(base, stride: tl.constexpr, rows, end, tile):
    places = _places(base, stride, rows, tile.shape[1])
    tl.store(places, tile.to(base.dtype.element_ty), rows[:, None] < end)
