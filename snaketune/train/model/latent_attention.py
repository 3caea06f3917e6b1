"""DeepSeek-V3's attention, without first copying its queries, keys and values into whole heads."""

from typing import Any

import torch
from transformers.models.deepseek_v3.modeling_deepseek_v3 import (
    DeepseekV3Attention,
    apply_rotary_pos_emb_interleave,
)

from snaketune.train.compiling import has_own_kernels
from snaketune.train.model.attention import Packing, packed_attention
from snaketune.train.model.network import Network, override

# Of the keys' plain and rotary parts and of the values, for our own kernel.
_KERNEL_WIDTHS = (128, 64, 128)


def keep_latent_layout(network: Network) -> None:
    for module in network.hf_model.modules() if network.hands_on_packing else ():
        # By its class, since Mistral 4's has the same parts and differs only in long samples.
        is_known = type(module) is DeepseekV3Attention and module.config.rope_interleave
        if is_known and not module.attention_dropout:
            override(module, _Latent)


class _Latent:
    def forward(
        self: Any,
        hidden_states: torch.Tensor,
        position_embeddings: tuple[torch.Tensor, torch.Tensor],
        *,
        packing: Packing,
        **unused: Any,
    ) -> tuple[torch.Tensor, None]:
        x, widths = hidden_states, (self.qk_nope_head_dim, self.qk_rope_head_dim, self.v_head_dim)
        if self.q_lora_rank is None:
            q = self.q_proj(x)
        else:
            q = self.q_b_proj(self.q_a_layernorm(self.q_a_proj(x)))
        latent, k_rotary = self.kv_a_proj_with_mqa(x).split([self.kv_lora_rank, widths[1]], dim=2)
        kv = self.kv_b_proj(self.kv_a_layernorm(latent))
        q, kv = (y.unflatten(2, (self.num_heads, -1)) for y in (q, kv))
        fits = packing.uses_varlen and has_own_kernels(q) and widths == _KERNEL_WIDTHS
        attend = _in_place if fits else _in_whole_heads
        output = attend(self, q, kv, k_rotary, position_embeddings, packing)
        return self.o_proj(output.flatten(2)), None


def _in_place(module: Any, q: Any, kv: Any, k_rotary: Any, angles: Any, packing: Packing) -> Any:
    from snaketune.train.kernels import latent

    # transformers gives each pair's angle twice.
    cos, sin = (x.chunk(2, dim=2)[0] for x in angles)
    rows = (x.squeeze(0) for x in (q, kv, k_rotary, cos, sin))
    return latent.forward(*rows, packing.cu_seqlens, module.scaling)[0][None]


def _in_whole_heads(
    module: Any, q: Any, kv: Any, k_rotary: Any, angles: Any, packing: Packing
) -> torch.Tensor:
    (q_plain, q_rotary), (k_plain, v) = (
        x.transpose(1, 2).tensor_split([module.qk_nope_head_dim], dim=3) for x in (q, kv)
    )
    q_rotary, k_rotary = apply_rotary_pos_emb_interleave(q_rotary, k_rotary[:, None], *angles)
    q, k = torch.cat([q_plain, q_rotary], 3), torch.cat([k_plain, k_rotary.expand_as(q_rotary)], 3)
    return packed_attention(module, q, k, v, packing=packing, scaling=module.scaling)[0]
