"""The `torch` engine: data parallel, FSDP2 and expert parallel, in any combination.

Ranks are neighbours within a shard group and within an expert group, so both stay inside a node
when they fit one. FSDP shards only the frozen weights. The adapter is small, so each rank keeps
whole what it uses, and its gradients are summed once a step.
"""

import math
import os

import torch
from torch import nn
from torch.distributed.device_mesh import DeviceMesh, init_device_mesh
from torch.distributed.fsdp import CPUOffloadPolicy, OffloadPolicy, fully_shard

from snaketune.devices import DTYPES
from snaketune.models.anatomy import anatomy_of
from snaketune.train.adapter import factors
from snaketune.train.attention import has_varlen_kernel
from snaketune.train.blocks import run_in_halves
from snaketune.train.building import build_network, place_weights
from snaketune.train.engine import Engine, new_optimiser, size_of, world
from snaketune.train.experts import Experts
from snaketune.train.fitting import fit_to_device, wants_fusion
from snaketune.train.fp8_loading import load_fp8
from snaketune.train.fusion import is_hopper, set_fusion
from snaketune.train.memory import Memory
from snaketune.train.network import Decoder, recompute_blocks
from snaketune.train.packing import Pass
from snaketune.train.spec import Spec
from snaketune.weights.checkpoint import Checkpoint


class TorchEngine(Engine):
    def __init__(
        self, spec: Spec, device: torch.device, checkpoint: Checkpoint | None = None
    ) -> None:
        self.device = device
        _avoid_fragmentation(device)
        self.data_group = self.replica_group = world()
        expert_group = None
        if spec.parallel.experts > 1:
            mesh = self._mesh(spec.parallel.experts)
            self.replica_group, expert_group = mesh.get_group("outer"), mesh.get_group("inner")

        checkpoint = checkpoint or Checkpoint(spec.model)
        self.network, self.layers = build_network(spec, checkpoint, expert_group)
        self.model_shape = anatomy_of(checkpoint.config)
        self._choose_paths(spec, checkpoint)
        if spec.uses_fsdp:
            self._shard(spec)
        elif isinstance(self.network, Decoder) and (spec.keeps_fp8 or spec.fp8_compute):
            load_fp8(self.network, checkpoint, device, spec.fp8_compute)
        place_weights(self.network, checkpoint, device, spec.offload_parameters)
        self.factors = list(factors(self.network.named))
        self.optimiser = new_optimiser(self.factors, spec)

    def backward(self, passes: list[Pass], trained_tokens: int) -> torch.Tensor:
        self.network.train()
        summed = torch.zeros((), dtype=torch.float64, device=self.device)
        for batch in passes:
            loss = self.network(batch)
            (loss / trained_tokens).backward()
            summed += loss.detach()
        for factor in self.factors:
            # A layer that no token reached, in a model that skips idle experts.
            if factor.parameter.grad is None:
                factor.parameter.grad = torch.zeros_like(factor.parameter)
        self.sum_gradients()
        return summed

    @torch.no_grad()
    def evaluate(self, passes: list[Pass]) -> torch.Tensor:
        self.network.eval()
        return torch.stack([self.network(batch) for batch in passes]).double().sum()

    def _choose_paths(self, spec: Spec, checkpoint: Checkpoint) -> None:
        network, device, shape = self.network, self.device, self.model_shape
        decoder = network if isinstance(network, Decoder) else None
        if decoder:
            dtype = DTYPES[spec.precision]
            decoder.uses_varlen = has_varlen_kernel(decoder.model.config, device, dtype)
        is_compiled = decoder is not None and wants_fusion(spec, device, decoder.uses_varlen)
        set_fusion(is_compiled)
        traits = (checkpoint.is_fp8, is_compiled, is_hopper(device))
        self.memory = Memory(spec, shape, *traits) if shape else None
        self.fit = fit = fit_to_device(spec, device, self.memory, len(network.blocks))
        self.tokens_per_pass = fit.tokens_per_pass if network.can_pack else 0
        # Offloading wraps whole blocks: a compiled half would send its weights to the host too.
        by_halves = fit.recomputed_layers if decoder and not spec.offload_activations else 0
        if decoder:
            run_in_halves(decoder, by_halves)
        recompute_blocks(network, fit.recomputed_layers - by_halves, spec.offload_activations)

    def _mesh(self, *sizes: int) -> DeviceMesh:
        """All ranks as (outer, inner) or (outer, middle, inner), given all sizes but the first."""
        names = ("outer", "middle", "inner") if len(sizes) == 2 else ("outer", "inner")
        outer = size_of(world()) // math.prod(sizes)
        return init_device_mesh(self.device.type, (outer, *sizes), mesh_dim_names=names)

    def _shard(self, spec: Spec) -> None:
        shard, experts = spec.parallel.shard, spec.parallel.experts
        policy = OffloadPolicy()
        if spec.offload_parameters:
            policy = CPUOffloadPolicy(pin_memory=self.device.type == "cuda")
        adapter = {parameter for parameter in self.network.parameters() if parameter.requires_grad}

        def shard_over(module: nn.Module, mesh: DeviceMesh) -> None:
            fully_shard(module, mesh=mesh, offload_policy=policy, ignored_params=adapter)

        if experts > 1:
            # Each rank's experts are sharded among the ranks of its group that hold the same ones.
            holders = self._mesh(max(1, shard // experts), experts)["middle"]
            for module in list(self.network.modules()):
                if isinstance(module, Experts):
                    shard_over(module, holders)
        group = self._mesh(shard)["inner"]
        for module in [*self.network.blocks, self.network]:
            shard_over(module, group)


def _avoid_fragmentation(device: torch.device) -> None:
    """Passes and routing vary in size, which would leave the allocator with unusable blocks."""
    is_users_choice = {"PYTORCH_ALLOC_CONF", "PYTORCH_CUDA_ALLOC_CONF"} & os.environ.keys()
    if device.type == "cuda" and torch.version.cuda and not is_users_choice:
        torch._C._accelerator_setAllocatorSettings("expandable_segments:True")
