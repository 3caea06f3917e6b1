"""Attention over packed samples, each of which sees only itself."""

import inspect
from typing import Any

import torch
from torch import nn
from torch.nn.attention import sdpa_kernel
from torch.nn.attention.varlen import varlen_attn
from torch.nn.functional import pad, scaled_dot_product_attention

from snaketune.devices import ATTENTION_KERNELS
from snaketune.train.compiling import has_bf16_kernels, has_own_kernels
from snaketune.train.packing import MicroBatch

# Of keys and values, for our own kernel.
_KERNEL_WIDTHS = ((64, 64), (128, 128), (192, 128))
# torch 2.11 takes grouped queries without being told.
_GROUPED = {"enable_gqa": True} if "enable_gqa" in inspect.signature(varlen_attn).parameters else {}


def has_varlen_kernel(config: Any, device: torch.device, dtype: torch.dtype) -> bool:
    plain = getattr(config, "head_dim", None) or config.hidden_size // config.num_attention_heads
    width = getattr(config, "qk_nope_head_dim", 0) + getattr(config, "qk_rope_head_dim", plain)
    fits = width % 8 == 0 and getattr(config, "v_head_dim", 0) <= width <= 256
    return fits and not config.attention_dropout and has_bf16_kernels(device, dtype)


def boundaries(batch: MicroBatch, varlen: bool) -> dict[str, Any]:
    """The keywords that transformers' attention layers hand on to `packed_attention`."""
    if varlen:
        return {"cu_seqlens": batch.cu_seqlens, "max_seqlen": batch.max_seqlen}
    return {"sample_lengths": batch.lengths}


def packed_attention(
    module: nn.Module,
    query: torch.Tensor,
    key: torch.Tensor,
    value: torch.Tensor,
    attention_mask: None,
    *,
    scaling: float,
    sample_lengths: tuple[int, ...] = (),
    cu_seqlens: torch.Tensor | None = None,
    max_seqlen: int = 0,
    dropout: float = 0.0,
    sliding_window: int | None = None,
    **unused: Any,
) -> tuple[torch.Tensor, None]:
    """In the form of transformers' attention interface: heads come before tokens."""
    if cu_seqlens is None:
        joined = _one_by_one(query, key, value, sample_lengths, scaling, dropout, sliding_window)
        return joined, None
    q, k, v = (x[0].transpose(0, 1).contiguous() for x in (query, key, value))
    width, sees_all = v.shape[2], not sliding_window or max_seqlen <= sliding_window
    if has_own_kernels(q) and sees_all and (k.shape[2], width) in _KERNEL_WIDTHS:
        from snaketune.train.kernels import attention

        return attention.forward(q, k, v, cu_seqlens, scaling)[0][None], None
    output: Any = varlen_attn(
        q,
        k,
        # This kernel wants values as wide as keys, and latent attention's are narrower.
        pad(v, (0, k.shape[2] - width)),
        cu_seqlens,
        cu_seqlens,
        max_seqlen,
        max_seqlen,
        scale=scaling,
        window_size=(sliding_window - 1 if sliding_window else -1, 0),
        **_GROUPED,  # type: ignore[arg-type]
    )
    return output[None, ..., :width], None


def _one_by_one(
    query: torch.Tensor,
    key: torch.Tensor,
    value: torch.Tensor,
    lengths: tuple[int, ...],
    scaling: float,
    dropout: float,
    window: int | None,
) -> torch.Tensor:
    if (repeats := query.shape[1] // key.shape[1]) > 1:
        key, value = key.repeat_interleave(repeats, dim=1), value.repeat_interleave(repeats, dim=1)
    outputs = []
    samples = zip(*(x.split(lengths, dim=2) for x in (query, key, value)), strict=True)
    with sdpa_kernel(ATTENTION_KERNELS):
        for q, k, v in samples:
            mask, length = None, q.shape[2]
            if window and length > window:
                mask = q.new_ones(length, length, dtype=torch.bool).tril().triu(1 - window)
            output = scaled_dot_product_attention(
                q, k, v, mask, dropout, is_causal=mask is None, scale=scaling
            )
            outputs.append(output.transpose(1, 2))
    return torch.cat(outputs, dim=1)
