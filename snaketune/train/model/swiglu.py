"""SwiGLU and its three LoRA updates in one kernel, for dense MLPs and for experts."""

from typing import Any

import torch
from transformers.activations import ACT2FN

from snaketune.train.compiling import has_own_kernels
from snaketune.train.methods.lora import LoraUpdate, apply_a_together

_SILU = type(ACT2FN["silu"])


def fusable_updates(mlp: Any, x: torch.Tensor) -> list[LoraUpdate]:
    """Those of the gate, up and down projections, or none if the kernel cannot take them."""
    layers = (mlp.gate_proj, mlp.up_proj, mlp.down_proj)
    updates: list[Any] = [getattr(layer, "update", None) for layer in layers]
    are_fusable = all(update is not None and update.is_fusable for update in updates)
    return updates if are_fusable and isinstance(mlp.act_fn, _SILU) and has_own_kernels(x) else []


def fused_swiglu(
    x: torch.Tensor,
    gate: torch.Tensor,
    up: torch.Tensor,
    updates: list[LoraUpdate],
    multiply: Any = torch.nn.functional.linear,
    weights: torch.Tensor | None = None,
    offsets: torch.Tensor | None = None,
) -> tuple[torch.Tensor, torch.Tensor]:
    """From the frozen products of `x`: the down projection's input, and its update's output."""
    from snaketune.train.kernels import swiglu

    gate_lora, up_lora, down_lora = updates
    low_rank = apply_a_together([gate_lora, up_lora], x, multiply) * gate_lora.scale
    factors = torch.stack([gate_lora.b, up_lora.b, down_lora.a.mT], dim=-3).to(x.dtype)
    if offsets is None:
        factors = factors[None]
        offsets = torch.arange(2, dtype=torch.int32, device=x.device) * x.shape[0]
    inner, down_low_rank = swiglu.forward(gate, up, low_rank, factors, weights, offsets)
    return inner, down_lora.apply_b(down_low_rank, multiply)
