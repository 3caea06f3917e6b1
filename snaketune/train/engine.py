"""What the loop asks of an engine, and the parts that both engines do alike."""

from abc import ABC, abstractmethod

import torch
import torch.distributed as dist

from snaketune.models.anatomy import Anatomy
from snaketune.train.adapter import AdaptedLayers, Factor
from snaketune.train.packing import Pass
from snaketune.train.spec import Spec

MOMENTS = ("exp_avg", "exp_avg_sq")
Group = dist.ProcessGroup | None
"""None stands for this rank alone."""


class Engine(ABC):
    device: torch.device
    factors: list[Factor]
    """The adapter's parameters on this rank."""
    layers: AdaptedLayers
    optimiser: torch.optim.Optimizer
    data_group: Group
    """The ranks that hold the same layers, each with samples of its own."""
    replica_group: Group
    """Those of them that also hold the same experts."""
    model_shape: Anatomy | None
    tokens_per_pass: int
    """0 gives each sample a pass of its own."""
    least_passes: int = 1

    @abstractmethod
    def backward(self, passes: list[Pass], trained_tokens: int) -> torch.Tensor:
        """Leave the gradients of the step's mean loss. Returns this rank's share of the sum."""

    @abstractmethod
    def evaluate(self, passes: list[Pass]) -> torch.Tensor:
        """This rank's share of the summed loss, without dropout."""

    def gradient(self, factor: Factor) -> torch.Tensor:
        assert factor.parameter.grad is not None
        return factor.parameter.grad

    def gradient_norm(self) -> float:
        """Over the whole adapter, with each tensor counted once."""
        squares = torch.zeros((), dtype=torch.float64, device=self.device)
        if gradients := [self.gradient(factor) for factor in self.owned_factors()]:
            squares += torch.stack(torch._foreach_norm(gradients)).double().square().sum()
        return total(squares) ** 0.5

    def step(self, lr: float, gradient_scale: float) -> None:
        if gradient_scale != 1:
            torch._foreach_mul_([self.gradient(factor) for factor in self.factors], gradient_scale)
        self.optimiser.param_groups[0]["lr"] = lr
        self.optimiser.step()
        self.optimiser.zero_grad()

    def state(self, factor: Factor) -> list[torch.Tensor]:
        """The whole fp32 value and its two moments. Every rank calls this for each factor."""
        moments = self.optimiser.state[factor.parameter]
        return [factor.parameter.detach(), *(moments[name] for name in MOMENTS)]

    def restore(self, factor: Factor, tensors: list[torch.Tensor], step: int) -> None:
        """Set what `state` gave after `step` steps; before the first, the value alone."""
        restore_parameter(self.optimiser, factor.parameter, tensors, step)

    def copies(self, factor: Factor) -> Group:
        """The ranks that hold the same factor."""
        return self.replica_group if factor.is_expert else self.data_group

    def owned_factors(self) -> list[Factor]:
        """Those that this rank is the first to hold, and so counts and saves."""
        return [factor for factor in self.factors if rank_in(self.copies(factor)) == 0]

    def sum_gradients(self) -> None:
        """An expert's gradient is summed over its replicas only: other ranks hold other experts."""
        for is_expert, group in ((False, self.data_group), (True, self.replica_group)):
            gradients = [self.gradient(f) for f in self.factors if f.is_expert == is_expert]
            if gradients and size_of(group) > 1:
                flat = torch.cat([gradient.flatten() for gradient in gradients])
                dist.all_reduce(flat, group=group)
                pieces = flat.split([gradient.numel() for gradient in gradients])
                for gradient, piece in zip(gradients, pieces, strict=True):
                    gradient.copy_(piece.view_as(gradient))


def new_optimiser(factors: list[Factor], spec: Spec) -> torch.optim.AdamW:
    first, second = spec.betas
    return torch.optim.AdamW(
        [{"params": [factor.parameter for factor in factors]}],
        lr=spec.lr,
        betas=(first, second),
        weight_decay=spec.weight_decay,
        fused=factors[0].parameter.is_cuda,
    )


@torch.no_grad()
def restore_parameter(
    optimiser: torch.optim.Optimizer, target: torch.Tensor, tensors: list[torch.Tensor], step: int
) -> None:
    value, *moments = tensors
    target.copy_(value)
    if moments:
        placed = (moment.to(target.device, copy=True) for moment in moments)
        optimiser.state[target] = dict(zip(MOMENTS, placed, strict=True))
        optimiser.state[target]["step"] = torch.tensor(float(step), device=target.device)


def total(value: torch.Tensor) -> float:
    """The sum over all ranks."""
    if dist.is_initialized():
        dist.all_reduce(value)
    return value.item()


def rank_in(group: Group) -> int:
    return 0 if group is None else dist.get_rank(group)


def size_of(group: Group) -> int:
    return 1 if group is None else group.size()


def world() -> Group:
    return dist.group.WORLD if dist.is_initialized() else None
