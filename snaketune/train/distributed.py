"""Collectives that also work for a single rank without a process group."""

from typing import Any

import torch
import torch.distributed as dist

Group = dist.ProcessGroup | None
"""None stands for this rank alone."""


def world() -> Group:
    return dist.group.WORLD if dist.is_initialized() else None


def rank_in(group: Group) -> int:
    return 0 if group is None else dist.get_rank(group)


def size_of(group: Group) -> int:
    return 1 if group is None else group.size()


def all_reduce(value: Any, device: torch.device, op: Any = dist.ReduceOp.SUM) -> float:
    """Of one number from each rank."""
    tensor = torch.as_tensor(value, device=device)
    if dist.is_initialized():
        dist.all_reduce(tensor, op)
    return tensor.item()
