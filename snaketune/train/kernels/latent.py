"""DeepSeek's latent attention, on the projections' outputs as they lie.

`q` is (tokens, heads, plain + rotary), `kv` is (tokens, heads, plain + value), and all heads share
the rotary key of (tokens, rotary). Only the rotary parts, once rotated, are written anew.
"""

# Triton reads a kernel's annotations as its own types.
# mypy: allow-untyped-defs

from typing import Any

import torch
import triton
import triton.language as tl

from snaketune.train.kernels.attention import Attention, Parts, dense

_HEADS_AT_ONCE = tl.constexpr(32)


@torch.library.custom_op("snaketune::latent_attention", mutates_args=())
def forward(
    q: torch.Tensor,
    kv: torch.Tensor,
    k_rotary: torch.Tensor,
    cos: torch.Tensor,
    sin: torch.Tensor,
    cu_seqlens: torch.Tensor,
    scale: float,
) -> tuple[torch.Tensor, torch.Tensor, torch.Tensor, torch.Tensor]:
    """The output, and what the backward pass needs. `cos` and `sin` have a column for each pair."""
    q, kv, rotary = dense(q), dense(kv), k_rotary.shape[1]
    q_rest = _rotated(q[..., -rotary:], cos, sin)
    k_rest = _rotated(dense(k_rotary[:, None]), cos, sin)
    parts = _parts(q, kv, q_rest, k_rest.expand_as(q_rest))
    return *Attention(parts, cu_seqlens, scale).forward(), q_rest, k_rest


@torch.library.custom_op("snaketune::latent_attention_backward", mutates_args=())
def backward(tensors: list[torch.Tensor], scale: float) -> list[torch.Tensor]:
    grad, q, kv, cos, sin, cu_seqlens, output, lses, q_rest, k_rest = map(dense, tensors)
    grad_q, grad_kv, *grad_rests = (torch.empty_like(x) for x in (q, kv, q_rest, q_rest))
    attention = Attention(_parts(q, kv, q_rest, k_rest.expand_as(q_rest)), cu_seqlens, scale)
    attention.backward(grad, output, lses, _parts(grad_q, grad_kv, *grad_rests))
    back = -sin
    _rotated(grad_rests[0], cos, back, into=grad_q[..., -q_rest.shape[2] :])
    return [grad_q, grad_kv, _rotated(grad_rests[1].sum(1)[:, None], cos, back)[:, 0]]


def _parts(q: Any, kv: Any, q_rest: Any, k_rest: Any) -> Parts:
    k, v = kv.chunk(2, dim=2)
    return Parts(q[..., : k.shape[2]], q_rest, k, k_rest, v)


@forward.register_fake
def _(q: Any, kv: Any, k_rotary: Any, *rest: Any) -> Any:
    (tokens, heads, both), rotary = kv.shape, k_rotary.shape[1]
    output = q.new_empty(tokens, heads, both // 2)
    lses = q.new_empty(heads, tokens, dtype=torch.float32)
    return output, lses, q.new_empty(tokens, heads, rotary), q.new_empty(tokens, 1, rotary)


@backward.register_fake
def _(tensors: Any, scale: float) -> Any:
    return [x.new_empty(x.shape) for x in (*tensors[1:3], tensors[-1][:, 0])]


def _save(ctx: Any, inputs: Any, output: Any) -> None:
    q, kv, _, *others, ctx.scale = inputs
    ctx.save_for_backward(q, kv, *others, *output)
    ctx.mark_non_differentiable(*output[1:])


def _gradients(ctx: Any, grad_output: torch.Tensor, *unused: Any) -> Any:
    return *backward([grad_output, *ctx.saved_tensors], ctx.scale), *[None] * 4


forward.register_autograd(_gradients, setup_context=_save)


def _rotated(x: Any, cos: Any, sin: Any, into: Any = None) -> torch.Tensor:
    """Each pair of neighbouring columns, by its token's angle."""
    tokens, heads, width = x.shape
    into = x.new_empty(x.shape) if into is None else into
    _rotate[tokens, triton.cdiv(heads, _HEADS_AT_ONCE.value)](
        *(x, into, cos.contiguous(), sin.contiguous()), heads, width, x.stride(1), into.stride(1)
    )
    return into


@triton.jit
def _rotate(
    source,
    target,
    cosines,
    sines,
    heads: tl.constexpr,
    width: tl.constexpr,
    source_step: tl.constexpr,
    target_step: tl.constexpr,
):
    token = tl.program_id(0).to(tl.int64)
    head = tl.program_id(1) * _HEADS_AT_ONCE + tl.arange(0, _HEADS_AT_ONCE)[:, None]
    row, columns = token * heads + head, tl.arange(0, width)[None, :]
    x = tl.load(source + row * source_step + columns, head < heads).to(tl.float32)
    even, odd = tl.split(tl.reshape(x, [_HEADS_AT_ONCE, width // 2, 2]))
    pairs = token * (width // 2) + tl.arange(0, width // 2)[None, :]
    cos, sin = tl.load(cosines + pairs).to(tl.float32), tl.load(sines + pairs).to(tl.float32)
    rotated = tl.interleave(even * cos - odd * sin, odd * cos + even * sin)
    tl.store(
        target + row * target_step + columns, rotated.to(target.dtype.element_ty), head < heads
    )
