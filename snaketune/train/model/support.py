"""Refuse a model that `PackedDecoder` would compute differently from transformers.

It runs transformers' embedding, norms, attention and routers, but joins them itself, as Llama does.
Whatever a model does between them would be lost in silence, such as Granite's multipliers.
"""

from typing import Any

from transformers import PretrainedConfig

from snaketune.errors import UserError

_LAYER_PARTS = {"input_layernorm", "self_attn", "post_attention_layernorm", "mlp"}
# Each is read by a module that we run, or has no bearing on the loss.
SUPPORTED_SETTINGS = """
    vocab_size hidden_size num_hidden_layers rms_norm_eps tie_word_embeddings
    num_attention_heads num_key_value_heads head_dim attention_bias attention_dropout
    sliding_window use_sliding_window max_window_layers layer_types
    max_position_embeddings rope_parameters rope_scaling rope_theta rope_interleave
    q_lora_rank kv_lora_rank qk_head_dim qk_nope_head_dim qk_rope_head_dim v_head_dim
    intermediate_size hidden_act mlp_bias mlp_only_layers first_k_dense_replace decoder_sparse_step
    moe_intermediate_size num_experts num_local_experts n_routed_experts n_shared_experts
    num_experts_per_tok n_group topk_group topk_method norm_topk_prob routed_scaling_factor
    output_router_logits router_aux_loss_coef num_nextn_predict_layers num_mtp_layers
    bos_token_id eos_token_id pad_token_id initializer_range pretraining_tp use_cache
"""


def unsupported_settings(config: Any) -> set[str]:
    """Those of the config's class. transformers ignores any other key in config.json."""
    own = vars(type(config)()).keys() - vars(PretrainedConfig()).keys()
    return own.difference(SUPPORTED_SETTINGS.split())


def check_supported(model: Any, stored_config: dict[str, Any]) -> None:
    # Only stored ones, so that a new setting in transformers does not refuse an old checkpoint.
    lost = unsupported_settings(model.config).intersection(stored_config)
    for layer in model.model.layers:
        lost |= {name for name, _ in layer.named_children()} - _LAYER_PARTS
    if lost:
        raise UserError(
            f"snaketune's fast path would ignore these parts of a '{model.config.model_type}' "
            f"model: {', '.join(sorted(lost))}. Take it out of snaketune/models/families.py, and "
            "it trains through transformers' own forward pass."
        )
