"""The fast paths. Each changes transformers' model in place, wherever its structure allows.

A path need not know when it is wrong: proof.py tries each on a small model before every run.
"""

from collections.abc import Callable, Collection
from typing import Any

from torch import nn
from transformers import AttentionInterface

from snaketune.models.experts import fused_experts
from snaketune.models.survey import ModelSurvey, any_expert, is_router
from snaketune.train.distributed import Group
from snaketune.train.formats.base import FrozenWeight
from snaketune.train.model.attention import packed_attention
from snaketune.train.model.blocks import split_attention_and_mlp
from snaketune.train.model.delta_net import pack_delta_nets
from snaketune.train.model.experts import grouped
from snaketune.train.model.head import ChunkedHead
from snaketune.train.model.joining import join_projections, use_project
from snaketune.train.model.latent_attention import keep_latent_layout
from snaketune.train.model.mixers import keep_samples_apart
from snaketune.train.model.network import Network
from snaketune.train.model.whole_layers import compile_layers

TEXT_ALONE = "text decoder alone"
GROUPED_EXPERTS = "grouped experts"
LOCKSTEP = "micro-batches in lockstep"
_ATTENTION = "snaketune_packed"


def _drop_towers(network: Network, survey: ModelSurvey, group: Group) -> None:
    for name in survey.towers:
        parent, _, last = name.rpartition(".")
        setattr(network.hf_model.get_submodule(parent), last, None)


def _group_experts(network: Network, survey: ModelSurvey, group: Group) -> None:
    for block, path in zip(network.blocks, survey.blocks, strict=True):
        for name, experts in fused_experts(block).items():
            block.set_submodule(name, grouped(f"{path}.{name}", experts, group))


def _chunk_loss(network: Network, survey: ModelSurvey, group: Group) -> None:
    network.head = ChunkedHead(network.hf_model.get_submodule(survey.head))


def _pack_attention(network: Network, survey: ModelSurvey, group: Group) -> None:
    network.hands_on_packing = True
    use_packed_attention(network.hf_model)


def use_packed_attention(model: nn.Module) -> None:
    AttentionInterface.register(_ATTENTION, packed_attention)
    for module in model.modules():
        if hasattr(config := getattr(module, "config", None), "_attn_implementation"):
            config._attn_implementation = _ATTENTION  # type: ignore[union-attr]


def _allow_formats(network: Network, survey: ModelSurvey, group: Group) -> None:
    for name, layer in network.hf_model.named_modules():
        if (
            any_expert(name) in survey.plain
            and isinstance(layer, nn.Linear)
            and not is_router(name)
        ):
            use_project(layer)
            network.packable.append(name)
            if not layer.weight.is_meta:
                hold(layer, FrozenWeight(layer.weight.detach()))


def hold(layer: Any, weight: FrozenWeight) -> None:
    """The parameter's place is left empty. Some models still ask it for its type."""
    layer.frozen_weight, dtype = weight, layer.weight.dtype
    layer.weight = nn.Parameter(weight.data.new_empty(0, dtype=dtype), requires_grad=False)


FAST_PATHS: dict[str, Callable[[Network, ModelSurvey, Group], None]] = {
    TEXT_ALONE: _drop_towers,
    GROUPED_EXPERTS: _group_experts,
    "chunked loss": _chunk_loss,
    "packed attention": _pack_attention,
    "latent attention": lambda network, *_: keep_latent_layout(network),
    "packed linear attention": lambda network, *_: pack_delta_nets(network.hf_model),
    "packed weights": _allow_formats,
    "joint projections": lambda network, survey, _: join_projections(network, survey),
    "packed samples": lambda network, *_: keep_samples_apart(network),
    "layer halves": lambda network, *_: split_attention_and_mlp(network),
    "compiled layers": lambda network, *_: compile_layers(network),
    LOCKSTEP: lambda network, *_: setattr(network, "can_interleave", True),
}
"""By the name that the log and the report give. A path may build on those before it."""


def with_fast_paths(
    model: Any, survey: ModelSurvey, names: Collection[str], expert_group: Group = None
) -> Network:
    network = Network(model.requires_grad_(False), survey.blocks)
    for name, apply in FAST_PATHS.items():
        if name in names:
            apply(network, survey, expert_group)
    return network
