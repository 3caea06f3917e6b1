"""Qwen2, Qwen2.5 and Qwen3."""

from snaketune.models.families.family import Family

DENSE = Family(("qwen2", "qwen3"))
MIXTURE = Family(("qwen3_moe",), expert_count_keys=("num_experts", "num_local_experts"))
