"""Attention over packed samples, each of which sees only itself."""

from typing import Any

import torch
from torch import nn
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.nn.functional import scaled_dot_product_attention

# cuDNN's kernel is left out: it builds a new plan for every sample length.
_BACKENDS = [SDPBackend.FLASH_ATTENTION, SDPBackend.EFFICIENT_ATTENTION, SDPBackend.MATH]


def packed_attention(
    module: nn.Module,
    query: torch.Tensor,
    key: torch.Tensor,
    value: torch.Tensor,
    attention_mask: None,
    *,
    sample_lengths: tuple[int, ...],
    scaling: float,
    dropout: float = 0.0,
    sliding_window: int | None = None,
    **unused: Any,
) -> tuple[torch.Tensor, None]:
    """In the form of transformers' attention interface: heads come before tokens."""
    if (repeats := query.shape[1] // key.shape[1]) > 1:
        key, value = key.repeat_interleave(repeats, dim=1), value.repeat_interleave(repeats, dim=1)
    outputs = []
    samples = zip(*(x.split(sample_lengths, dim=2) for x in (query, key, value)), strict=True)
    with sdpa_kernel(_BACKENDS):
        for q, k, v in samples:
            mask = _window_mask(q.shape[2], sliding_window, q.device)
            output = scaled_dot_product_attention(
                q, k, v, mask, dropout, is_causal=mask is None, scale=scaling
            )
            outputs.append(output.transpose(1, 2))
    return torch.cat(outputs, dim=1), None


def _window_mask(length: int, window: int | None, device: torch.device) -> torch.Tensor | None:
    if not window or length <= window:
        return None
    return torch.ones(length, length, dtype=torch.bool, device=device).tril().triu(1 - window)
