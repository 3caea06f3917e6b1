"""Routed experts: stacked weights, grouped matmuls, and all-to-all between ranks.

Recomputation stops at the last tensor that the backward pass needs. The routing weights are
applied before the down projection, and nothing from there on saves a tensor, so that projection
and the way back are never computed twice.
"""

from collections.abc import Callable
from typing import Any

import torch
import torch.distributed as dist
from torch import nn

from snaketune.train.compiling import compiled
from snaketune.train.formats.base import weight_of
from snaketune.train.kernels.groups import ExpertGroups, Sorting
from snaketune.train.methods.lora import LoraUpdate, updates_of_one_input
from snaketune.train.model.swiglu import fusable_updates, fused_swiglu

Activation = Callable[[torch.Tensor], torch.Tensor]


class StackedLinear(nn.Module):
    """One projection of each expert that this rank holds."""

    def __init__(self, held: range, outputs: int, inputs: int, dtype: torch.dtype) -> None:
        super().__init__()
        self.held = held
        self.weight = nn.Parameter(torch.empty(len(held), outputs, inputs, dtype=dtype), False)
        self.update: LoraUpdate | None = None

    def frozen(self, x: torch.Tensor, groups: ExpertGroups, prepared: Any = None) -> Any:
        return _FrozenProduct.apply(x, self, groups, prepared)


class _FrozenProduct(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: torch.Tensor, layer: Any, groups: ExpertGroups, prepared: Any) -> Any:
        # The layer and not its weight, which FSDP frees in between.
        ctx.layer, ctx.groups = layer, groups
        return weight_of(layer).grouped_forward(x.detach(), prepared, groups)

    @staticmethod
    def backward(ctx: Any, grad_output: torch.Tensor) -> tuple[torch.Tensor, None, None, None]:
        return weight_of(ctx.layer).grouped_backward(grad_output, ctx.groups), None, None, None


class Experts(nn.Module):
    """Stands in for transformers' experts, whose LoRA would build each whole W + BA."""

    def __init__(
        self,
        count: int,
        hidden: int,
        width: int,
        activation: Activation,
        dtype: torch.dtype,
        group: dist.ProcessGroup | None,
    ) -> None:
        super().__init__()
        self.count, self.act_fn, self.group = count, activation, group
        share = count // (group.size() if group else 1)
        first = share * (dist.get_rank(group) if group else 0)
        held = range(first, first + share)
        self.gate_proj = StackedLinear(held, width, hidden, dtype)
        self.up_proj = StackedLinear(held, width, hidden, dtype)
        self.down_proj = StackedLinear(held, hidden, width, dtype)

    def forward(self, x: torch.Tensor, chosen: torch.Tensor, weights: torch.Tensor) -> torch.Tensor:
        """For each token, the weighted sum of its chosen experts' outputs."""
        flat, sorting = chosen.flatten(), Sorting.by(chosen)
        counts = flat.new_zeros(self.count).scatter_add_(0, flat, torch.ones_like(flat))
        weights = weights.reshape(-1, 1).index_select(0, sorting.order)
        if not self.group:
            return self._run(x, sorting, weights, counts)
        (rows,) = sorting.spread(x, readers=1)
        return sorting.collect(self._exchange(rows, weights, counts))

    def _run(
        self, x: torch.Tensor, sorting: Sorting, weights: torch.Tensor, counts: torch.Tensor
    ) -> torch.Tensor:
        groups, inward = ExpertGroups(counts), (self.gate_proj, self.up_proj)
        updates = [layer.update for layer in inward]
        rows = sorting.spread(x, readers=2 + any(updates))
        prepared = weight_of(self.gate_proj).prepare(x.detach(), sorting.places)
        gate, up = (layer.frozen(rows[n], groups, prepared) for n, layer in enumerate(inward))
        del prepared
        if fusable := fusable_updates(self, rows[-1]):
            inner, *added = fused_swiglu(
                rows[-1], gate, up, fusable, groups, weights, groups.offsets
            )
        else:
            into = updates_of_one_input(updates, rows[-1], groups)
            inner = _swiglu(gate, up, *into, weights, self.act_fn)
            del into
            added = [self.down_proj.update(inner, groups)] if self.down_proj.update else []
        del gate, up, rows
        return sorting.collect(self.down_proj.frozen(inner, groups), *added)

    def _exchange(self, rows: torch.Tensor, weights: torch.Tensor, counts: torch.Tensor) -> Any:
        """Send rows to their experts' ranks and back: four collectives, whatever the routing."""
        group: Any = self.group
        arriving = torch.empty_like(counts)
        dist.all_to_all_single(arriving, counts, group=group)
        by_rank = torch.stack([counts, arriving]).view(2, group.size(), -1)
        sent, received = by_rank.sum(dim=2).tolist()
        rows, weights = (_Send.apply(x, sent, received, group) for x in (rows, weights))
        # Rows arrive sorted by sender, and the matmuls need them sorted by expert.
        experts = torch.arange(by_rank.shape[2], device=rows.device).repeat(group.size())
        sorting = Sorting.by(experts.repeat_interleave(arriving, output_size=len(rows))[:, None])
        weights = weights.index_select(0, sorting.order)
        rows = self._run(rows, sorting, weights, by_rank[1].sum(dim=0))
        return _Send.apply(rows, received, sent, group)


@compiled
def _swiglu(
    gate: torch.Tensor,
    up: torch.Tensor,
    gate_update: torch.Tensor | None,
    up_update: torch.Tensor | None,
    weights: torch.Tensor,
    activation: Activation,
) -> torch.Tensor:
    gate = gate if gate_update is None else gate + gate_update
    up = up if up_update is None else up + up_update
    return (activation(gate) * up * weights).to(gate.dtype)


class _Send(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any, rows: torch.Tensor, sent: list[int], received: list[int], group: dist.ProcessGroup
    ) -> torch.Tensor:
        ctx.way_back = (received, sent, group)
        arrived = rows.new_empty(sum(received), rows.shape[1])
        dist.all_to_all_single(arrived, rows.contiguous(), received, sent, group)
        return arrived

    @staticmethod
    def backward(ctx: Any, grad_output: torch.Tensor) -> tuple[torch.Tensor, None, None, None]:
        return _Send.apply(grad_output, *ctx.way_back), None, None, None
