"""Build the network that is trained, and fill in this rank's part of its weights."""

import logging
from typing import Any

import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.tensor import DTensor
from transformers import AttentionInterface, AutoModelForCausalLM
from transformers.activations import ACT2FN

from snaketune.devices import DTYPES
from snaketune.errors import UserError
from snaketune.models.families import FAMILIES
from snaketune.models.loading import load_config, load_model
from snaketune.train.adapter import AdaptedLayers, attach_adapter
from snaketune.train.attention import packed_attention
from snaketune.train.experts import Experts, StackedLinear
from snaketune.train.lora import Update
from snaketune.train.network import Decoder, Network, WholeModel
from snaketune.train.spec import Spec
from snaketune.weights.checkpoint import Checkpoint

log = logging.getLogger(__name__)
_ATTENTION = "snaketune_packed"
_EMBEDDING, _HEAD = "model.embed_tokens.weight", "lm_head.weight"


def build_network(
    spec: Spec, checkpoint: Checkpoint, expert_group: dist.ProcessGroup | None, config: Any = None
) -> tuple[Network, AdaptedLayers]:
    """A known family comes back without storage, to be divided first and then loaded."""
    network: Network
    if family := FAMILIES.get(checkpoint.config.get("model_type", "")):
        expert_count = family.expert_count(checkpoint.config)
        config = config or load_config(spec.model)
        with torch.device("meta"):
            network = _decoder(config, expert_count, DTYPES[spec.precision], expert_group)
            layers = attach_adapter(network, spec, network.lm_head)
    else:
        # On the CPU, since it may fit the GPUs only once it is sharded.
        cpu = torch.device("cpu")
        model = load_model(spec.model, cpu, DTYPES[spec.precision], spec.trust_remote_code)
        network = WholeModel(model.requires_grad_(False))
        layers = attach_adapter(model, spec, model.get_output_embeddings())
        _check_mergeable(model, layers, checkpoint)
    return network, layers


def _decoder(
    config: Any, expert_count: int, dtype: torch.dtype, group: dist.ProcessGroup | None
) -> Decoder:
    AttentionInterface.register(_ATTENTION, packed_attention)
    model = AutoModelForCausalLM.from_config(config, trust_remote_code=False)
    model.config._attn_implementation = _ATTENTION
    # Two parameters even when tied, so that either can be sharded or dropped alone.
    model.lm_head.weight = nn.Parameter(torch.empty_like(model.lm_head.weight))
    for parameter in model.parameters():
        parameter.data = parameter.data.to(dtype)
    for layer in model.model.layers:
        if hasattr(layer.mlp, "experts"):
            sizes = (expert_count, config.hidden_size, config.moe_intermediate_size)
            layer.mlp.experts = Experts(*sizes, ACT2FN[config.hidden_act], dtype, group)
    return Decoder(model)


def _check_mergeable(model: Any, layers: AdaptedLayers, checkpoint: Checkpoint) -> None:
    stored = set(checkpoint.names)
    for name in layers.names:
        weight = f"{name}.weight"
        if not {weight, weight.removeprefix(f"{model.base_model_prefix}.")} & stored:
            raise UserError(
                f"transformers' layer {name} has another name in the checkpoint, so its update "
                "could not be merged. Leave it out of lora.targets."
            )
    if any("experts" in name and tensor.dim() == 3 for name, tensor in model.named_parameters()):
        log.warning("This model's routed experts stay frozen: snaketune does not know its family")


@torch.no_grad()
def place_weights(
    network: Network, checkpoint: Checkpoint, device: torch.device, offload: bool = False
) -> None:
    """Give the network its storage, reading only what this rank holds of each weight."""
    home = torch.device("cpu") if offload else device
    if isinstance(network, Decoder):
        _load(network, checkpoint, home)
    # FSDP moves what it manages. The adapter and the buffers stay on the device.
    for module in network.modules():
        if not any(isinstance(p, DTensor) for p in module.parameters(recurse=False)):
            module._apply(lambda tensor: tensor.to(device), recurse=False)
            continue
        for name, buffer in module.named_buffers(recurse=False):
            setattr(module, name, buffer.to(device))


def _load(network: Decoder, checkpoint: Checkpoint, device: torch.device) -> None:
    rotary = network.model.rotary_emb
    # A router's bias decides between near ties, so it is never rounded.
    for buffer in network.buffers():
        buffer.data = buffer.data.float()
    network.to_empty(device=device)
    network.model.rotary_emb = type(rotary)(rotary.config)
    is_tied = _HEAD not in checkpoint.weights and rotary.config.tie_word_embeddings
    for path, module in network.named_modules():
        if isinstance(module, Update) or module is network.model.rotary_emb:
            continue
        own = [*module.named_parameters(path, False), *module.named_buffers(path, False)]
        for name, tensor in own:
            local, rows = _own_rows(tensor)
            if isinstance(module, StackedLinear):
                for target, source in zip(local, stored_names(path, module)[rows], strict=True):
                    check_stored(checkpoint, source, target.shape)
                    target.copy_(checkpoint.read(source))
            else:
                source = _EMBEDDING if is_tied and name == _HEAD else name
                check_stored(checkpoint, source, tensor.shape)
                local.copy_(checkpoint.read(source, rows))
    embedding, head = network.model.embed_tokens, network.lm_head
    if is_tied and embedding and head and not isinstance(head.weight, DTensor):
        head.weight = embedding.weight


def _own_rows(tensor: torch.Tensor) -> tuple[torch.Tensor, slice]:
    if not isinstance(tensor, DTensor):
        return tensor, slice(None)
    # FSDP cuts the first dimension as torch.chunk does.
    mesh, local = tensor.device_mesh, tensor.to_local()
    first = min(len(tensor), mesh.get_local_rank() * -(-len(tensor) // mesh.size()))
    return local, slice(first, first + len(local))


def stored_names(path: str, layer: nn.Module) -> list[str]:
    """The checkpoint's names for a linear layer's weight, or for each of a stack's."""
    if not isinstance(layer, StackedLinear):
        return [f"{path}.weight"]
    experts, _, projection = path.rpartition(".")
    return [f"{experts}.{expert}.{projection}.weight" for expert in layer.held]


def check_stored(checkpoint: Checkpoint, name: str, shape: torch.Size) -> None:
    if name not in checkpoint.weights:
        raise UserError(f"{checkpoint.folder} lacks {name}, which its config.json calls for.")
    if checkpoint.shape(name) != tuple(shape):
        raise UserError(
            f"{name} in {checkpoint.folder} has shape {list(checkpoint.shape(name))}, but its "
            f"config.json calls for {list(shape)}."
        )
