"""Routed experts: stacked weights, grouped matmuls, and all-to-all between ranks."""

from collections.abc import Callable
from functools import cached_property

import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.nn.functional import all_to_all_single
from torch.nn.functional import linear, pad

from snaketune.train.lora import Update

# The grouped kernel needs rows that start on 16 bytes.
_ALIGNMENT = 8


class Groups:
    """Multiplies rows that are sorted by expert, each run of them by its own expert's matrix."""

    def __init__(self, counts: torch.Tensor) -> None:
        self._counts = counts

    def __call__(self, x: torch.Tensor, matrices: torch.Tensor) -> torch.Tensor:
        return self.grouped(x, matrices) if _has_kernel(x) else self.looped(x, matrices)

    def grouped(self, x: torch.Tensor, matrices: torch.Tensor) -> torch.Tensor:
        _, outputs, inputs = matrices.shape
        if inputs % _ALIGNMENT or outputs % _ALIGNMENT:
            x = pad(x, (0, -inputs % _ALIGNMENT))
            matrices = pad(matrices, (0, -inputs % _ALIGNMENT, 0, -outputs % _ALIGNMENT))
        return torch._grouped_mm(x, matrices.transpose(1, 2), offs=self._ends)[:, :outputs]

    def looped(self, x: torch.Tensor, matrices: torch.Tensor) -> torch.Tensor:
        # Empty runs stay in, so that an idle expert's gradient is zero rather than missing.
        runs = zip(x.split(self._sizes), matrices.unbind(), strict=True)
        return torch.cat([linear(rows, matrix) for rows, matrix in runs])

    @cached_property
    def _ends(self) -> torch.Tensor:
        return self._counts.cumsum(0, dtype=torch.int32)

    @cached_property
    def _sizes(self) -> list[int]:
        return self._counts.tolist()


def _has_kernel(x: torch.Tensor) -> bool:
    if not (x.is_cuda and x.dtype == torch.bfloat16 and len(x) and torch.version.cuda):
        return False
    return torch.cuda.get_device_capability(x.device) >= (8, 0)


class StackedLinear(nn.Module):
    """One projection of each expert that this rank holds."""

    def __init__(self, held: range, outputs: int, inputs: int, dtype: torch.dtype) -> None:
        super().__init__()
        self.held = held
        self.weight = nn.Parameter(torch.empty(len(held), outputs, inputs, dtype=dtype), False)
        self.update: Update | None = None

    def forward(self, x: torch.Tensor, groups: Groups) -> torch.Tensor:
        y = groups(x, self.weight)
        return y if self.update is None else y + self.update(x, groups)


class Experts(nn.Module):
    """Stands in for transformers' experts, whose LoRA would build each whole W + BA."""

    def __init__(
        self,
        count: int,
        hidden: int,
        width: int,
        activation: Callable[[torch.Tensor], torch.Tensor],
        dtype: torch.dtype,
        group: dist.ProcessGroup | None,
    ) -> None:
        super().__init__()
        self.count, self.activation, self.group = count, activation, group
        share = count // (group.size() if group else 1)
        first = share * (dist.get_rank(group) if group else 0)
        held = range(first, first + share)
        self.gate_proj = StackedLinear(held, width, hidden, dtype)
        self.up_proj = StackedLinear(held, width, hidden, dtype)
        self.down_proj = StackedLinear(held, hidden, width, dtype)

    def forward(self, x: torch.Tensor, chosen: torch.Tensor, weights: torch.Tensor) -> torch.Tensor:
        """For each token, the weighted sum of its chosen experts' outputs."""
        tokens, choices = chosen.shape
        flat = chosen.flatten()
        order = flat.argsort(stable=True)
        counts = flat.new_zeros(self.count).scatter_add_(0, flat, torch.ones_like(flat))
        rows = x.index_select(0, order // choices)
        rows = self._exchange(rows, counts, self.group) if self.group else self._run(rows, counts)
        rows = rows.index_select(0, order.argsort()).view(tokens, choices, -1)
        return (rows * weights.unsqueeze(-1)).sum(dim=1).to(x.dtype)

    def _run(self, rows: torch.Tensor, counts: torch.Tensor) -> torch.Tensor:
        groups = Groups(counts)
        inner = self.activation(self.gate_proj(rows, groups)) * self.up_proj(rows, groups)
        return self.down_proj(inner, groups)

    def _exchange(
        self, rows: torch.Tensor, counts: torch.Tensor, group: dist.ProcessGroup
    ) -> torch.Tensor:
        """Send rows to their experts' ranks and back: three collectives, whatever the routing."""
        arriving = torch.empty_like(counts)
        dist.all_to_all_single(arriving, counts, group=group)
        by_rank = torch.stack([counts, arriving]).view(2, group.size(), -1)
        sent, received = by_rank.sum(dim=2).tolist()
        rows = _send(rows, sent, received, group)
        # Rows arrive sorted by sender, and the matmuls need them sorted by expert.
        experts = torch.arange(by_rank.shape[2], device=rows.device).repeat(group.size())
        order = experts.repeat_interleave(arriving, output_size=len(rows)).argsort(stable=True)
        rows = self._run(rows.index_select(0, order), by_rank[1].sum(dim=0))
        return _send(rows.index_select(0, order.argsort()), received, sent, group)


def _send(
    rows: torch.Tensor, sent: list[int], received: list[int], group: dist.ProcessGroup
) -> torch.Tensor:
    arrived = rows.new_empty(sum(received), rows.shape[1])
    return all_to_all_single(arrived, rows, received, sent, group)
