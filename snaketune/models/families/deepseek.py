"""DeepSeek-V2 and Coder-V2; DeepSeek-V3, R1 and Prover-V2."""

from snaketune.models.families.family import Family

_LATENT = ("q_proj", "q_a_proj", "q_b_proj", "kv_a_proj_with_mqa", "kv_b_proj", "o_proj")

V2 = Family(("deepseek_v2",), ("n_routed_experts",), _LATENT, in_colossalai=False)
V3 = Family(("deepseek_v3",), ("n_routed_experts",), _LATENT)
