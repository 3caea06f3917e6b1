"""Low-rank updates beside frozen weights."""

from typing import Any

import torch
from torch import nn
from torch.nn.functional import dropout, linear

from snaketune.train.spec import Lora


class Update(nn.Module):
    """`scale × B A`, kept in two factors, for one weight or for a stack of experts' weights."""

    def __init__(self, stack: tuple[int, ...], outputs: int, inputs: int, lora: Lora) -> None:
        super().__init__()
        # fp32 whatever the model's precision: in bf16, small steps would round away.
        self.a = nn.Parameter(torch.empty(*stack, lora.rank, inputs, dtype=torch.float32))
        self.b = nn.Parameter(torch.empty(*stack, outputs, lora.rank, dtype=torch.float32))
        self.scale, self.dropout = lora.alpha / lora.rank, lora.dropout

    def forward(self, x: torch.Tensor, multiply: Any = linear) -> torch.Tensor:
        x = dropout(x, self.dropout, self.training)
        return multiply(multiply(x, self.a.to(x.dtype)) * self.scale, self.b.to(x.dtype))


def adapt_linear(layer: nn.Module, outputs: int, inputs: int, lora: Lora) -> None:
    """Add an update to a layer in place, so that its weights keep their checkpoint names."""
    layer.update = Update((), outputs, inputs, lora)
    layer.register_forward_hook(_add_update)


def _add_update(layer: Any, arguments: tuple[torch.Tensor, ...], y: torch.Tensor) -> torch.Tensor:
    return y + layer.update(arguments[0])
