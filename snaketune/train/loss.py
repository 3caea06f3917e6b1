"""The head and the cross-entropy together, a chunk of rows at a time.

The head is frozen, so each chunk's gradient is finished in the forward pass and no logits are kept.
"""

import math
from typing import Any

import torch
from torch.nn.functional import linear

from snaketune.train.fusion import fused
from snaketune.train.memory import LOSS_ROWS


def summed_loss(hidden: torch.Tensor, head: torch.Tensor, targets: torch.Tensor) -> torch.Tensor:
    return _ChunkedLoss.apply(hidden, head, targets)


class _ChunkedLoss(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any, hidden: torch.Tensor, head: torch.Tensor, targets: torch.Tensor
    ) -> torch.Tensor:
        loss = hidden.new_zeros((), dtype=torch.float32)
        gradient = torch.empty_like(hidden)
        count = max(1, math.ceil(len(hidden) / LOSS_ROWS))
        chunks = (tensor.tensor_split(count) for tensor in (hidden, targets, gradient))
        for rows, wanted, into in zip(*chunks, strict=True):
            losses, slopes = _cross_entropy(linear(rows, head), wanted.clone())
            loss += losses.sum()
            if ctx.needs_input_grad[0]:
                torch.mm(slopes, head, out=into)
            del slopes
        ctx.save_for_backward(gradient)
        return loss

    @staticmethod
    def backward(ctx: Any, factor: torch.Tensor) -> tuple[torch.Tensor, None, None]:
        (gradient,) = ctx.saved_tensors
        # In fp32: a factor rounded to bf16 would tilt the whole step.
        return (gradient.float() * factor).to(gradient.dtype), None, None


@fused
def _cross_entropy(
    logits: torch.Tensor, targets: torch.Tensor
) -> tuple[torch.Tensor, torch.Tensor]:
    """Each row's loss, and its gradient by the logits."""
    exact = logits.float()
    normaliser = exact.logsumexp(dim=1, keepdim=True)
    is_target = torch.arange(exact.shape[1], device=exact.device) == targets[:, None]
    slopes = (exact - normaliser).exp() - is_target.float()
    return normaliser - exact.gather(1, targets[:, None]), slopes.to(logits.dtype)
