"""The sizes of a known family's matrices, from its config.json alone."""

from dataclasses import dataclass
from typing import Any

from snaketune.config.training import LoraConfig
from snaketune.models.families import FAMILIES


@dataclass(frozen=True)
class Matrix:
    name: str
    outputs: int
    inputs: int
    copies: int = 1
    """For routed experts, their number."""
    used: int = 1
    """How many of the copies each token passes through."""

    @property
    def values(self) -> int:
        return self.outputs * self.inputs

    def adapter_values(self, lora: LoraConfig) -> int:
        is_adapted = {"all-linear", self.name} & {name.rpartition(".")[2] for name in lora.targets}
        return lora.rank * (self.outputs + self.inputs) if is_adapted else 0


@dataclass(frozen=True)
class Layer:
    attention: list[Matrix]
    dense: list[Matrix]
    """The MLP, or the shared experts."""
    routed: list[Matrix]

    @property
    def matrices(self) -> list[Matrix]:
        return [*self.attention, *self.dense, *self.routed]


class ModelStructure:
    def __init__(self, config: dict[str, Any]) -> None:
        self._config = config
        self.hidden: int = config["hidden_size"]
        self.vocabulary: int = config["vocab_size"]
        self.is_tied = bool(config.get("tie_word_embeddings"))
        self.heads: int = config["num_attention_heads"]
        self.norms_heads = config["model_type"].startswith("qwen3")
        self.is_latent = "kv_lora_rank" in config
        if self.is_latent:
            self.key_heads = self.heads
            self.key_width = config["qk_nope_head_dim"] + config["qk_rope_head_dim"]
            self.value_width = config["v_head_dim"]
        else:
            self.key_heads = config.get("num_key_value_heads") or self.heads
            self.key_width = self.value_width = config.get("head_dim") or self.hidden // self.heads
        self.layers = [self._layer(index) for index in range(config["num_hidden_layers"])]

    @property
    def embedding_values(self) -> int:
        """With the head's."""
        return self.hidden * self.vocabulary * (1 if self.is_tied else 2)

    def adapter_values(self, lora: LoraConfig) -> int:
        matrices = (matrix for layer in self.layers for matrix in layer.matrices)
        return sum(matrix.copies * matrix.adapter_values(lora) for matrix in matrices)

    def _layer(self, index: int) -> Layer:
        config = self._config
        experts = FAMILIES[config["model_type"]].expert_count(config)
        is_dense = (
            index < config.get("first_k_dense_replace", 0)
            or index in (config.get("mlp_only_layers") or ())
            or (index + 1) % config.get("decoder_sparse_step", 1)
        )
        if is_dense or not experts:
            return Layer(self._attention(), self._mlp(config["intermediate_size"]), [])
        width = config["moe_intermediate_size"]
        shared = width * (config.get("n_shared_experts") or 0)
        routed = self._mlp(width, experts, config["num_experts_per_tok"])
        return Layer(self._attention(), self._mlp(shared) if shared else [], routed)

    def _mlp(self, width: int, copies: int = 1, used: int = 1) -> list[Matrix]:
        inward = [Matrix(f"{n}_proj", width, self.hidden, copies, used) for n in ("gate", "up")]
        return [*inward, Matrix("down_proj", self.hidden, width, copies, used)]

    def _attention(self) -> list[Matrix]:
        config, hidden, queries = self._config, self.hidden, self.heads * self.key_width
        query = [Matrix("q_proj", queries, hidden)]
        if rank := config.get("q_lora_rank"):
            query = [Matrix("q_a_proj", rank, hidden), Matrix("q_b_proj", queries, rank)]
        if self.is_latent:
            rank, rotated = config["kv_lora_rank"], config["qk_rope_head_dim"]
            expanded = self.heads * (self.key_width - rotated + self.value_width)
            keys = [
                Matrix("kv_a_proj_with_mqa", rank + rotated, hidden),
                Matrix("kv_b_proj", expanded, rank),
            ]
        else:
            keys = [Matrix(f"{n}_proj", self.key_heads * self.key_width, hidden) for n in "kv"]
        return [*query, *keys, Matrix("o_proj", hidden, self.heads * self.value_width)]


def structure_of(config: dict[str, Any]) -> ModelStructure | None:
    """None for another family, or for a config that leaves a size to transformers' defaults."""
    try:
        return ModelStructure(config) if config.get("model_type") in FAMILIES else None
    except KeyError:
        return None
