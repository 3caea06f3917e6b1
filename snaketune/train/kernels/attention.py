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


class _AttentionTiling(NamedTuple):
    own: int
    """The rows whose result one program writes."""
    other: int
    """The rows that it meets in each turn of its loop."""
    warps: int
    stages: int


# By whether keys have a rest. Chosen by timing on an H200.
_FORWARD = {False: _AttentionTiling(64, 64, 4, 3), True: _AttentionTiling(64, 64, 4, 2)}
_QUERIES = {False: _AttentionTiling(64, 64, 4, 2), True: _AttentionTiling(64, 32, 4, 3)}
_KEYS = {False: _AttentionTiling(64, 32, 4, 3), True: _AttentionTiling(64, 32, 4, 3)}


@torch.library.custom_op("snaketune::attention", mutates_args=())
def forward(
    q: torch.Tensor, k: torch.Tensor, v: torch.Tensor, cu_seqlens: torch.Tensor, scale: float
) -> tuple[torch.Tensor, torch.Tensor]:
    """The output, and the base-2 logarithm of each softmax's sum, as (heads, tokens)."""
    q, k, v = q.contiguous(), k.contiguous(), v.contiguous()
    output, lses = _new_outputs(q, k, v)
    launch = _Launch(q, v, cu_seqlens, scale)
    launch(_attend, _FORWARD, q.shape[1], [q], [k, v], output, lses)
    return output, lses


@torch.library.custom_op("snaketune::attention_backward", mutates_args=())
def backward(tensors: list[torch.Tensor], scale: float) -> list[torch.Tensor]:
    grad, q, k, v, cu_seqlens, output, lses = (x.contiguous() for x in tensors)
    grad_q, grad_k, grad_v, deltas = (torch.empty_like(x) for x in (q, k, v, lses))
    launch = _Launch(q, v, cu_seqlens, scale)
    launch(_attend_queries, _QUERIES, q.shape[1], [q, grad], [k, v], output, lses, deltas, grad_q)
    launch(_attend_keys, _KEYS, k.shape[1], [k, v], [q, grad], lses, deltas, grad_k, grad_v)
    return [grad_q, grad_k, grad_v]


def _new_outputs(q: Any, k: Any, v: Any, *rest: Any) -> Any:
    tokens, heads, _ = q.shape
    return q.new_empty(tokens, heads, v.shape[2]), q.new_empty(heads, tokens, dtype=torch.float32)


def _save(ctx: Any, inputs: Any, output: Any) -> None:
    *tensors, ctx.scale = inputs
    ctx.save_for_backward(*tensors, *output)
    ctx.mark_non_differentiable(output[1])


def _gradients(ctx: Any, grad_output: torch.Tensor, _: Any) -> Any:
    return *backward([grad_output, *ctx.saved_tensors], ctx.scale), None, None


forward.register_fake(_new_outputs)
forward.register_autograd(_gradients, setup_context=_save)
backward.register_fake(lambda tensors, scale: [x.new_empty(x.shape) for x in tensors[1:4]])


class _Launch:
    def __init__(self, q: torch.Tensor, v: torch.Tensor, cu_seqlens: torch.Tensor, scale: float):
        self._main, self._rest = v.shape[2], q.shape[2] - v.shape[2]
        self._tokens, self._samples = len(q), len(cu_seqlens) - 1
        self._shared = (cu_seqlens, self._samples, len(q), scale, scale * math.log2(math.e))
        self._heads = (q.shape[1], v.shape[1])
        # A micro-batch starts with its longest samples, so taking heads in bands starts the longest
        # programs first. Without grouped queries, that would push the keys out of the cache.
        self._band = v.shape[1] if q.shape[1] > v.shape[1] else 1

    def __call__(
        self,
        kernel: Any,
        tilings: dict[bool, _AttentionTiling],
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
    lses,
    cu_seqlens,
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
    _, start, first, end = find_tile(cu_seqlens, samples, tl.program_id(1), own)
    if first >= end:
        return
    head, rows = _head(), first + tl.arange(0, own)
    key_head = head // (heads // key_heads)
    q = qs.load([first, head * (main + rest)])
    if rest:
        q_rest = q_rests.load([first, head * (main + rest) + main])
    row_max, total = tl.full([own], -math.inf, tl.float32), tl.zeros([own], tl.float32)
    out = tl.zeros([own, main], tl.float32)
    for at in range(start, tl.minimum(first + own, end), other):
        scores = tl.dot(q, ks.load([at, key_head * (main + rest)]).T)
        if rest:
            scores = tl.dot(q_rest, k_rests.load([at, key_head * (main + rest) + main]).T, scores)
        if at + other > first:
            scores = tl.where(rows[:, None] >= at + tl.arange(0, other), scores, -math.inf)
        new_max = tl.maximum(row_max, tl.max(scores, 1) * scale_log2)
        probs, rescale = tl.exp2(scores * scale_log2 - new_max[:, None]), tl.exp2(row_max - new_max)
        row_max, total = new_max, total * rescale + tl.sum(probs, 1)
        v = vs.load([at, key_head * main])
        out = tl.dot(probs.to(v.dtype), v, out * rescale[:, None])
    tl.store(lses + head * tokens + rows, row_max + tl.log2(total), rows < end)
    _store(output + head * main, heads * main, rows, end, out * (1 / total)[:, None])


@_kernel
def _attend_queries(
    q_rests,
    qs,
    grad_outputs,
    k_rests,
    ks,
    vs,
    output,
    lses,
    deltas,
    grad_qs,
    cu_seqlens,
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
    """The queries' gradient, and `deltas`: each row's sum of output times grad_output."""
    _, start, first, end = find_tile(cu_seqlens, samples, tl.program_id(1), own)
    if first >= end:
        return
    head, rows = _head(), first + tl.arange(0, own)
    key_head = head // (heads // key_heads)
    places = _places(output + head * main, heads * main, rows, main)
    out = tl.load(places, rows[:, None] < end, 0)
    lse = tl.load(lses + head * tokens + rows, rows < end, math.inf)
    q, grad_output = qs.load([first, head * (main + rest)]), grad_outputs.load([first, head * main])
    delta = tl.sum(out.to(tl.float32) * grad_output.to(tl.float32), 1)
    tl.store(deltas + head * tokens + rows, delta, rows < end)
    grad_q = tl.zeros([own, main], tl.float32)
    if rest:
        q_rest = q_rests.load([first, head * (main + rest) + main])
        grad_rest = tl.zeros([own, rest], tl.float32)
    for at in range(start, tl.minimum(first + own, end), other):
        k = ks.load([at, key_head * (main + rest)])
        scores = tl.dot(q, k.T)
        if rest:
            k_rest = k_rests.load([at, key_head * (main + rest) + main])
            scores = tl.dot(q_rest, k_rest.T, scores)
        grad_probs = tl.dot(grad_output, vs.load([at, key_head * main]).T)
        probs = tl.exp2(scores * scale_log2 - lse[:, None])
        if at + other > first:
            probs = tl.where(rows[:, None] >= at + tl.arange(0, other), probs, 0)
        grad_scores = (probs * (grad_probs - delta[:, None])).to(k.dtype)
        grad_q = tl.dot(grad_scores, k, grad_q)
        if rest:
            grad_rest = tl.dot(grad_scores, k_rest, grad_rest)
    grad_qs += head * (main + rest)
    _store(grad_qs, heads * (main + rest), rows, end, grad_q * scale)
    if rest:
        _store(grad_qs + main, heads * (main + rest), rows, end, grad_rest * scale)


@_kernel
def _attend_keys(
    k_rests,
    ks,
    vs,
    q_rests,
    qs,
    grad_outputs,
    lses,
    deltas,
    grad_ks,
    grad_vs,
    cu_seqlens,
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
    _, _, first, end = find_tile(cu_seqlens, samples, tl.program_id(1), own)
    if first >= end:
        return
    key_head, rows = _head(), first + tl.arange(0, own)
    k, v = ks.load([first, key_head * (main + rest)]), vs.load([first, key_head * main])
    grad_k, grad_v = tl.zeros([own, main], tl.float32), tl.zeros([own, main], tl.float32)
    if rest:
        k_rest = k_rests.load([first, key_head * (main + rest) + main])
        grad_rest = tl.zeros([own, rest], tl.float32)
    group: tl.constexpr = heads // key_heads
    for turn in range(tl.cdiv(end - first, other) * group):
        head, at = key_head * group + turn % group, first + turn // group * other
        queries = at + tl.arange(0, other)
        # The next sample's queries get probabilities of zero.
        lse = tl.load(lses + head * tokens + queries, queries < end, math.inf)
        delta = tl.load(deltas + head * tokens + queries, queries < end, 0)
        q, grad_output = qs.load([at, head * (main + rest)]), grad_outputs.load([at, head * main])
        scores = tl.dot(k, q.T)
        if rest:
            q_rest = q_rests.load([at, head * (main + rest) + main])
            scores = tl.dot(k_rest, q_rest.T, scores)
        grad_probs = tl.dot(v, grad_output.T)
        probs = tl.exp2(scores * scale_log2 - lse[None, :])
        probs = tl.where(rows[:, None] <= queries, probs, 0)
        grad_v = tl.dot(probs.to(q.dtype), grad_output, grad_v)
        grad_scores = (probs * (grad_probs - delta[None, :])).to(q.dtype)
        grad_k = tl.dot(grad_scores, q, grad_k)
        if rest:
            grad_rest = tl.dot(grad_scores, q_rest, grad_rest)
    _store(grad_vs + key_head * main, key_heads * main, rows, end, grad_v)
    grad_ks += key_head * (main + rest)
    _store(grad_ks, key_heads * (main + rest), rows, end, grad_k * scale)
    if rest:
        _store(grad_ks + main, key_heads * (main + rest), rows, end, grad_rest * scale)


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
