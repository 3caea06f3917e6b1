"""DeepSeek-V2 and Coder-V2; DeepSeek-V3, R1 and Prover-V2."""

from snaketune.models.families.family import Family

V2 = Family(("deepseek_v2",), expert_count_keys=("n_routed_experts",), in_colossalai=False)
V3 = Family(("deepseek_v3",), expert_count_keys=("n_routed_experts",))
