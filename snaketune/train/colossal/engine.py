"""ColossalAI's Booster as an engine: its process mesh, its 1F1B pipeline schedule and its ZeRO."""

from typing import Any

import torch
import torch.distributed as dist
from colossalai.booster import Booster
from colossalai.booster.plugin import HybridParallelPlugin, MoeHybridParallelPlugin
from torch.nn.functional import pad

from snaketune.errors import UserError
from snaketune.models.anatomy import anatomy_of
from snaketune.train.adapter import Factor, factors
from snaketune.train.building import build_network, place_weights
from snaketune.train.colossal.old_transformers import old_config, route_to_stacked_experts
from snaketune.train.colossal.stage import BoostedStage, Stage
from snaketune.train.colossal.stand_ins import run_on_cpu
from snaketune.train.engine import MOMENTS, Engine, new_optimiser, restore_parameter, size_of
from snaketune.train.experts import Experts
from snaketune.train.fitting import fit_to_device
from snaketune.train.memory import Memory
from snaketune.train.network import Decoder, recompute_blocks
from snaketune.train.packing import Pass
from snaketune.train.spec import Spec
from snaketune.weights.checkpoint import Checkpoint


def colossal_engine(spec: Spec, device: torch.device) -> Engine:
    return (ZeroEngine if spec.parallel.zero else ColossalEngine)(spec, device)


class ColossalEngine(Engine):
    def __init__(self, spec: Spec, device: torch.device) -> None:
        if device.type == "cpu":
            run_on_cpu()
        self.device, self.least_passes = device, spec.parallel.pipeline
        self.plugin = plugin = _plugin(spec)
        self.data_group = plugin.dp_group
        self.replica_group = getattr(plugin, "moe_dp_group", plugin.dp_group)
        self.stage = Stage(self._network(spec))
        self.factors = list(factors(self.stage.network))
        if not self.factors:
            raise UserError(
                "One pipeline stage holds no layer in lora.targets. Lower train.parallel.pipeline."
            )
        self.optimiser = new_optimiser(self.factors, spec)
        self.booster = Booster(plugin=plugin)
        wrapped = BoostedStage(self.stage, plugin, self.sum_gradients)
        self.model, self.boosted_optimiser, *_ = self.booster.boost(wrapped, self.optimiser)

    def _network(self, spec: Spec) -> Decoder:
        checkpoint, expert_group = Checkpoint(spec.model), getattr(self.plugin, "ep_group", None)
        config = old_config(checkpoint.config)
        network, self.layers = build_network(spec, checkpoint, expert_group, config)
        assert isinstance(network, Decoder)
        route_to_stacked_experts(network)
        if stages := self.plugin.stage_manager:
            first, end = stages.get_stage_index(stages.distribute_layers(len(network.blocks)))
            network.keep_layers(range(first, end))
        self.model_shape = shape = anatomy_of(checkpoint.config)
        memory = Memory(spec, shape, checkpoint.is_fp8, is_compiled=False) if shape else None
        fit = fit_to_device(spec, self.device, memory, len(network.blocks))
        self.tokens_per_pass = fit.tokens_per_pass
        recompute_blocks(network, fit.recomputed_layers, spec.offload_activations)
        place_weights(network, checkpoint, self.device)
        if expert_group:
            # ZeRO refuses a stage with no expert parameter, as one of dense layers would be.
            network.no_expert = torch.nn.Parameter(torch.empty(0), requires_grad=False)
            experts = [module for module in network.modules() if isinstance(module, Experts)]
            for parameter in (network.no_expert, *(p for e in experts for p in e.parameters())):
                # By this mark ZeRO reduces a gradient among an expert's replicas alone.
                parameter.ep_group = expert_group  # type: ignore[attr-defined]
        return network

    def backward(self, passes: list[Pass], trained_tokens: int) -> torch.Tensor:
        self.model.train()
        return self._run(passes, 1 / trained_tokens)

    @torch.no_grad()
    def evaluate(self, passes: list[Pass]) -> torch.Tensor:
        self.model.eval()
        return self._run(passes, 1)

    def _run(self, passes: list[Pass], loss_scale: float) -> torch.Tensor:
        self.stage.passes, numbers = passes, torch.arange(len(passes))
        summed = torch.zeros((), dtype=torch.float64, device=self.device)

        def scaled(output: dict[str, torch.Tensor], factor: float) -> torch.Tensor:
            summed.add_(output["loss"].detach())
            return output["loss"] * factor

        if schedule := self.plugin.scheduler:
            # It expects as many passes in every step, and divides each loss by their number.
            schedule.num_microbatches, schedule.last_batch_size = len(passes), None
            self.booster.execute_pipeline(
                iter([{"number": numbers}]),
                self.model,
                lambda output, _: scaled(output, loss_scale * len(passes)),
                self.boosted_optimiser,
                return_loss=False,
            )
            return summed
        with self.booster.no_sync(self.model, self.boosted_optimiser):
            for number in numbers:
                loss = scaled(self.model(number), loss_scale)
                if loss.requires_grad:
                    self.booster.backward(loss, self.boosted_optimiser)
        if torch.is_grad_enabled():
            self._reduce_without_pipeline()
        return summed

    def _reduce_without_pipeline(self) -> None:
        self.sum_gradients()

    def sum_gradients(self) -> None:
        # The pipeline calls this after validation too.
        if torch.is_grad_enabled():
            super().sum_gradients()


class ZeroEngine(ColossalEngine):
    """ZeRO-1. The adapter is bf16, and each rank updates its slice of an fp32 master copy."""

    def __init__(self, spec: Spec, device: torch.device) -> None:
        super().__init__(spec, device)
        # We clip in `step`. ZeRO's own norm leaves out the other expert ranks, so it differs by
        # rank, and it hangs when one stage has no expert gradient.
        self.boosted_optimiser._compute_grad_norm = lambda **_: 0.0

    def _reduce_without_pipeline(self) -> None:
        self.boosted_optimiser.sync_dp_grads()

    def _gradient_slices(self, factor: Factor) -> list[torch.Tensor]:
        """ZeRO's own list. It holds the mean over the copies, and our loss needs their sum."""
        key = id(factor.parameter)
        return self.boosted_optimiser.get_partitioned_gradients_by_param_id(0, key)

    def gradient(self, factor: Factor) -> torch.Tensor:
        mean = _unflattened(torch.cat(self._gradient_slices(factor)), factor)
        return mean.float() * size_of(self.copies(factor))

    def step(self, lr: float, gradient_scale: float) -> None:
        for factor in self.factors:
            slices, group = self._gradient_slices(factor), self.copies(factor)
            own = dist.get_rank(group)
            slices[own] = slices[own].float() * (gradient_scale * size_of(group))
        self.optimiser.param_groups[0]["lr"] = lr
        self.boosted_optimiser.step()
        self.boosted_optimiser.zero_grad()

    def state(self, factor: Factor) -> list[torch.Tensor]:
        master, group = self._master(factor), self.copies(factor)
        whole = []
        for own in (master, *(self.optimiser.state[master][name] for name in MOMENTS)):
            slices = [torch.empty_like(own) for _ in range(size_of(group))]
            dist.all_gather(slices, own, group=group)
            whole.append(_unflattened(torch.cat(slices), factor))
        return whole

    def restore(self, factor: Factor, tensors: list[torch.Tensor], step: int) -> None:
        master, group = self._master(factor), self.copies(factor)
        padding = len(master) * size_of(group) - factor.parameter.numel()
        slices = [
            pad(tensor.flatten(), (0, padding)).view(size_of(group), -1) for tensor in tensors
        ]
        own = [rows[dist.get_rank(group)] for rows in slices]
        restore_parameter(self.optimiser, master, own, step)
        factor.parameter.data.copy_(tensors[0])

    def _master(self, factor: Factor) -> torch.Tensor:
        return self.boosted_optimiser.working_to_master_param[id(factor.parameter)]


def _unflattened(flat: torch.Tensor, factor: Factor) -> torch.Tensor:
    return flat[: factor.parameter.numel()].view(factor.parameter.shape)


def _plugin(spec: Spec) -> Any:
    layout = spec.parallel
    options = {
        "tp_size": 1,
        "pp_size": layout.pipeline,
        "zero_stage": layout.zero,
        # The adapter's precision. The frozen weights keep the run's either way.
        "precision": "bf16" if layout.zero else "fp32",
        "microbatch_size": 1,
        "enable_metadata_cache": False,
        "overlap_communication": False,
    }
    if layout.experts > 1:
        return MoeHybridParallelPlugin(ep_size=layout.experts, **options)
    return HybridParallelPlugin(**options)
