"""Make transformers 4.51, which ColossalAI pins, build the model that transformers 5 builds."""

from copy import deepcopy
from functools import partial
from typing import Any

import torch
from transformers import AutoConfig

from snaketune.train.model.network import PackedDecoder


def old_config(stored: dict[str, Any]) -> Any:
    """The old classes would silently take defaults for the keys that transformers 5 renamed."""
    fields = deepcopy(stored)
    for unused in ("quantization_config", "auto_map", "dtype"):
        fields.pop(unused, None)
    if rope := fields.pop("rope_parameters", None):
        fields["rope_theta"] = rope.pop("rope_theta")
        fields["rope_scaling"] = None if rope.get("rope_type", "default") == "default" else rope
    if "num_local_experts" in fields:
        fields.setdefault("num_experts", fields["num_local_experts"])
    return AutoConfig.for_model(**fields)


def route_to_stacked_experts(network: PackedDecoder) -> None:
    """The old blocks loop over a list of experts, which ours have replaced."""
    for block in network.blocks:
        if network.model.config.model_type == "qwen3_moe":
            block.forward = partial(_qwen_block, block)
        elif hasattr(block.mlp, "experts"):
            block.mlp.moe = block.mlp.experts.__call__


def _qwen_block(block: Any, hidden: torch.Tensor, **attention: Any) -> torch.Tensor:
    """The old one also keeps the samples' lengths from the attention."""
    hidden = hidden + block.self_attn(block.input_layernorm(hidden), **attention)[0]
    mlp, rows = block.mlp, block.post_attention_layernorm(hidden)[0]
    if not hasattr(mlp, "experts"):
        return hidden + mlp(rows)
    weights, chosen = mlp.gate(rows).softmax(dim=-1, dtype=torch.float32).topk(mlp.top_k)
    if mlp.norm_topk_prob:
        weights = weights / weights.sum(dim=-1, keepdim=True)
    return hidden + mlp.experts(rows, chosen, weights.to(rows.dtype))
