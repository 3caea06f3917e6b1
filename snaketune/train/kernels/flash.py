"""The Triton programs that attention.py launches, in the manner of FlashAttention.

A tile's width must be a power of two, so a key of 192 is a main part of 128 and a rest of 64.
A part's `step` is the number of columns from one head to the next, also in its gradient. It is 0 if
all heads share the part. A `window` or a `cap` of 0 is none.
"""

# Triton reads a kernel's annotations as its own types.
# mypy: allow-untyped-defs

import math

import triton
import triton.language as tl

from snaketune.train.kernels.tiles import find_tile, load_rows, store_rows

_LOG2_E = tl.constexpr(math.log2(math.e))
_kernel = triton.jit(do_not_specialize=["samples", "tokens"])


@_kernel
def attend(
    q_rests,
    qs,
    k_rests,
    ks,
    vs,
    output,
    lses,
    sinks,
    cu_seqlens,
    samples,
    tokens,
    scale,
    scale_log2,
    heads: tl.constexpr,
    key_heads: tl.constexpr,
    main: tl.constexpr,
    rest: tl.constexpr,
    q_rest_step: tl.constexpr,
    k_step: tl.constexpr,
    k_rest_step: tl.constexpr,
    v_step: tl.constexpr,
    own: tl.constexpr,
    other: tl.constexpr,
    window: tl.constexpr,
    cap: tl.constexpr,
):
    _, start, first, end = find_tile(cu_seqlens, samples, tl.program_id(1), own)
    if first >= end:
        return
    head, rows = _head(), first + tl.arange(0, own)
    key_head = head // (heads // key_heads)
    q = qs.load([first, head * (main + rest)])
    if rest:
        q_rest = q_rests.load([first, head * q_rest_step])
    # No sink is one that weighs nothing. It is finite, since a window can hide a whole tile.
    row_max, total = tl.full([own], -1e30, tl.float32), tl.full([own], 1, tl.float32)
    if sinks is not None:
        row_max = total * (tl.load(sinks + head).to(tl.float32) * _LOG2_E)
    out = tl.zeros([own, main], tl.float32)
    if window:
        start = tl.maximum(start, first - window + 1)
    for at in range(start, tl.minimum(first + own, end), other):
        scores = tl.dot(q, ks.load([at, key_head * k_step]).T)
        if rest:
            scores = tl.dot(q_rest, k_rests.load([at, key_head * k_rest_step]).T, scores)
        if cap > 0:
            scores = _tanh(scores * (scale / cap)) * (cap / scale)
        if _is_at_an_edge(first, at, own, other, window):
            visible = _sees(rows[:, None], at + tl.arange(0, other)[None, :], window)
            scores = tl.where(visible, scores, -math.inf)
        new_max = tl.maximum(row_max, tl.max(scores, 1) * scale_log2)
        probs, rescale = tl.exp2(scores * scale_log2 - new_max[:, None]), tl.exp2(row_max - new_max)
        row_max, total = new_max, total * rescale + tl.sum(probs, 1)
        v = vs.load([at, key_head * v_step])
        out = tl.dot(probs.to(v.dtype), v, out * rescale[:, None])
    tl.store(lses + head * tokens + rows, row_max + tl.log2(total), rows < end)
    store_rows(output + head * main, heads * main, rows, end, out * (1 / total)[:, None])


@_kernel
def attend_queries(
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
    grad_q_rests,
    cu_seqlens,
    samples,
    tokens,
    scale,
    scale_log2,
    heads: tl.constexpr,
    key_heads: tl.constexpr,
    main: tl.constexpr,
    rest: tl.constexpr,
    q_rest_step: tl.constexpr,
    k_step: tl.constexpr,
    k_rest_step: tl.constexpr,
    v_step: tl.constexpr,
    own: tl.constexpr,
    other: tl.constexpr,
    window: tl.constexpr,
    cap: tl.constexpr,
):
    """The queries' gradient, and `deltas`: each row's sum of output times grad_output."""
    _, start, first, end = find_tile(cu_seqlens, samples, tl.program_id(1), own)
    if first >= end:
        return
    head, rows = _head(), first + tl.arange(0, own)
    key_head = head // (heads // key_heads)
    out = load_rows(output + head * main, heads * main, rows, end, main)
    lse = tl.load(lses + head * tokens + rows, rows < end, math.inf)
    q, grad_output = qs.load([first, head * (main + rest)]), grad_outputs.load([first, head * main])
    delta = tl.sum(out.to(tl.float32) * grad_output.to(tl.float32), 1)
    tl.store(deltas + head * tokens + rows, delta, rows < end)
    grad_q = tl.zeros([own, main], tl.float32)
    if rest:
        q_rest = q_rests.load([first, head * q_rest_step])
        grad_rest = tl.zeros([own, rest], tl.float32)
    if window:
        start = tl.maximum(start, first - window + 1)
    for at in range(start, tl.minimum(first + own, end), other):
        k = ks.load([at, key_head * k_step])
        scores = tl.dot(q, k.T)
        if rest:
            k_rest = k_rests.load([at, key_head * k_rest_step])
            scores = tl.dot(q_rest, k_rest.T, scores)
        grad_probs = tl.dot(grad_output, vs.load([at, key_head * v_step]).T)
        if cap > 0:
            squashed = _tanh(scores * (scale / cap))
            scores = squashed * (cap / scale)
        probs = tl.exp2(scores * scale_log2 - lse[:, None])
        if _is_at_an_edge(first, at, own, other, window):
            visible = _sees(rows[:, None], at + tl.arange(0, other)[None, :], window)
            probs = tl.where(visible, probs, 0)
        if cap > 0:
            probs *= 1 - squashed * squashed
        grad_scores = (probs * (grad_probs - delta[:, None])).to(k.dtype)
        grad_q = tl.dot(grad_scores, k, grad_q)
        if rest:
            grad_rest = tl.dot(grad_scores, k_rest, grad_rest)
    store_rows(grad_qs + head * (main + rest), heads * (main + rest), rows, end, grad_q * scale)
    if rest:
        grad_q_rests += head * q_rest_step
        store_rows(grad_q_rests, heads * q_rest_step, rows, end, grad_rest * scale)


@_kernel
def attend_keys(
    k_rests,
    ks,
    vs,
    q_rests,
    qs,
    grad_outputs,
    lses,
    deltas,
    grad_ks,
    grad_k_rests,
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
    q_rest_step: tl.constexpr,
    k_step: tl.constexpr,
    k_rest_step: tl.constexpr,
    v_step: tl.constexpr,
    own: tl.constexpr,
    other: tl.constexpr,
    window: tl.constexpr,
    cap: tl.constexpr,
):
    """The keys' and the values' gradients, summed over their group of query heads.

    Either of `grad_ks` and `grad_vs` may be None.
    """
    _, _, first, end = find_tile(cu_seqlens, samples, tl.program_id(1), own)
    if first >= end:
        return
    key_head, rows = _head(), first + tl.arange(0, own)
    k = ks.load([first, key_head * k_step])
    if grad_ks is not None:
        v = vs.load([first, key_head * v_step])
    grad_k, grad_v = tl.zeros([own, main], tl.float32), tl.zeros([own, main], tl.float32)
    if rest:
        k_rest = k_rests.load([first, key_head * k_rest_step])
        grad_rest = tl.zeros([own, rest], tl.float32)
    group: tl.constexpr = heads // key_heads
    last = tl.minimum(end, first + own + window - 1) if window else end
    for turn in range(tl.cdiv(last - first, other) * group):
        head, at = key_head * group + turn % group, first + turn // group * other
        queries = at + tl.arange(0, other)
        # The next sample's queries get probabilities of zero.
        lse = tl.load(lses + head * tokens + queries, queries < end, math.inf)
        delta = tl.load(deltas + head * tokens + queries, queries < end, 0)
        q, grad_output = qs.load([at, head * (main + rest)]), grad_outputs.load([at, head * main])
        scores = tl.dot(k, q.T)
        if rest:
            q_rest = q_rests.load([at, head * q_rest_step])
            scores = tl.dot(k_rest, q_rest.T, scores)
        if grad_ks is not None:
            grad_probs = tl.dot(v, grad_output.T)
        if cap > 0:
            squashed = _tanh(scores * (scale / cap))
            scores = squashed * (cap / scale)
        probs = tl.exp2(scores * scale_log2 - lse[None, :])
        probs = tl.where(_sees(queries[None, :], rows[:, None], window), probs, 0)
        if grad_vs is not None:
            grad_v = tl.dot(probs.to(q.dtype), grad_output, grad_v)
        if grad_ks is not None:
            if cap > 0:
                probs *= 1 - squashed * squashed
            grad_scores = (probs * (grad_probs - delta[None, :])).to(q.dtype)
            grad_k = tl.dot(grad_scores, q, grad_k)
            if rest:
                grad_rest = tl.dot(grad_scores, q_rest, grad_rest)
    if grad_vs is not None:
        store_rows(grad_vs + key_head * v_step, key_heads * v_step, rows, end, grad_v)
    if grad_ks is not None:
        store_rows(grad_ks + key_head * k_step, key_heads * k_step, rows, end, grad_k * scale)
        if rest:
            # A shared part gets a gradient from each head, for the caller to sum.
            step: tl.constexpr = k_rest_step if k_rest_step else rest
            grad_k_rests += key_head * step
            store_rows(grad_k_rests, key_heads * step, rows, end, grad_rest * scale)


@triton.jit
def _sees(queries, keys, window: tl.constexpr):
    return (queries >= keys) & (queries < keys + window) if window else queries >= keys


@triton.jit
def _is_at_an_edge(first, at, own: tl.constexpr, other: tl.constexpr, window: tl.constexpr):
    """Whether some query from `first` on does not see some key from `at` on."""
    return (at + other > first) | (first + own > at + window) if window else at + other > first


@triton.jit
def _tanh(x):
    return 1 - 2 / (1 + tl.exp2(x * (2 * _LOG2_E)))


@triton.jit
def _head():
    return tl.program_id(2) * tl.num_programs(0) + tl.program_id(0)
