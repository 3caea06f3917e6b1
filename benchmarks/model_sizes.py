"""Published models' sizes, and how DeepSeek spreads its tensors over shards."""

import math
from typing import Any

from snaketune.builtin.tiny_deepseek import tensor_specs
from snaketune.weights.tensors.tensor_file import FP8, Spec

LLAMA_8B: dict[str, Any] = {
    "model_type": "llama",
    "vocab_size": 128_256,
    "hidden_size": 4096,
    "intermediate_size": 14_336,
    "num_hidden_layers": 32,
    "num_attention_heads": 32,
    "num_key_value_heads": 8,
    "rope_theta": 500_000.0,
}
GPT_OSS_20B: dict[str, Any] = {
    "model_type": "gpt_oss",
    "vocab_size": 201_088,
    "hidden_size": 2880,
    "intermediate_size": 2880,
    "num_local_experts": 32,
    "num_experts_per_tok": 4,
    "num_hidden_layers": 24,
    "layer_types": ["sliding_attention", "full_attention"] * 12,
    "num_attention_heads": 64,
    "num_key_value_heads": 8,
    "head_dim": 64,
    "sliding_window": 128,
    "quantization_config": {"quant_method": "mxfp4"},
}
_QWEN3_5: dict[str, Any] = {
    "vocab_size": 248_320,
    "num_attention_heads": 16,
    "head_dim": 256,
    "linear_num_key_heads": 16,
    "linear_num_value_heads": 32,
    "linear_key_head_dim": 128,
    "linear_value_head_dim": 128,
}
_QWEN3_5_LAYERS = ["linear_attention"] * 3 + ["full_attention"]
QWEN3_5_9B = _QWEN3_5 | {
    "model_type": "qwen3_5_text",
    "hidden_size": 4096,
    "intermediate_size": 12_288,
    "num_hidden_layers": 32,
    "layer_types": _QWEN3_5_LAYERS * 8,
    "num_key_value_heads": 4,
}
QWEN3_5_35B = _QWEN3_5 | {
    "model_type": "qwen3_5_moe_text",
    "hidden_size": 2048,
    "moe_intermediate_size": 512,
    "shared_expert_intermediate_size": 512,
    "num_experts": 256,
    "num_experts_per_tok": 8,
    "num_hidden_layers": 40,
    "layer_types": _QWEN3_5_LAYERS * 10,
    "num_key_value_heads": 2,
}
GEMMA4_31B: dict[str, Any] = {
    "model_type": "gemma4_text",
    "vocab_size": 262_144,
    "hidden_size": 5376,
    "intermediate_size": 21_504,
    "hidden_size_per_layer_input": 0,
    "num_hidden_layers": 60,
    "layer_types": (["sliding_attention"] * 5 + ["full_attention"]) * 10,
    "num_attention_heads": 32,
    "num_key_value_heads": 16,
    "head_dim": 256,
    "num_global_key_value_heads": 4,
    "global_head_dim": 512,
    "attention_k_eq_v": True,
    "sliding_window": 1024,
    "final_logit_softcapping": 30.0,
}
R1_WIDTHS: dict[str, Any] = {
    "hidden_size": 7168,
    "moe_intermediate_size": 2048,
    "num_attention_heads": 128,
    "num_key_value_heads": 128,
    "q_lora_rank": 1536,
    "kv_lora_rank": 512,
    "qk_nope_head_dim": 128,
    "qk_rope_head_dim": 64,
    "v_head_dim": 128,
}
LLAMA_70B = LLAMA_8B | {
    "hidden_size": 8192,
    "intermediate_size": 28672,
    "num_hidden_layers": 80,
    "num_attention_heads": 64,
}
R1 = R1_WIDTHS | {
    "model_type": "deepseek_v3",
    "vocab_size": 129_280,
    "intermediate_size": 18_432,
    "num_hidden_layers": 61,
    "first_k_dense_replace": 3,
    "n_routed_experts": 256,
    "n_shared_experts": 1,
    "num_experts_per_tok": 8,
    "n_group": 8,
    "topk_group": 4,
}


def deepseek_shards(config: dict[str, Any], count: int) -> dict[str, list[Spec]]:
    """Files of about equal size, named as R1's are, with each scale beside its weight."""
    specs = list(tensor_specs(config))
    total, before = sum(spec.size for spec in specs), 0
    layout: dict[str, list[Spec]] = {}
    for spec in specs:
        name = f"model-{before * count // total + 1:05}-of-{count:06}.safetensors"
        layout.setdefault(name, []).append(spec)
        if spec.dtype == FP8:
            grid = tuple(math.ceil(side / 128) for side in spec.shape)
            layout[name].append(Spec(f"{spec.name}_scale_inv", "F32", grid))
        before += spec.size
    return layout
