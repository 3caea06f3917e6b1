"""kernels/attention.py as an operator, which autograd and the compiler treat as one node."""

from typing import Any

import torch

WIDTHS = ((64, 64), (128, 128), (192, 128))
"""Of keys and values."""


@torch.library.custom_op("snaketune::attend", mutates_args=())
def attend(
    q: torch.Tensor, k: torch.Tensor, v: torch.Tensor, bounds: torch.Tensor, scale: float
) -> tuple[torch.Tensor, torch.Tensor]:
    from snaketune.train.kernels import attention

    return attention.forward(q.contiguous(), k.contiguous(), v.contiguous(), bounds, scale)


@torch.library.custom_op("snaketune::attend_backward", mutates_args=())
def _attend_backward(tensors: list[torch.Tensor], scale: float) -> list[torch.Tensor]:
    from snaketune.train.kernels import attention

    slope, q, k, v, bounds, output, normalisers = (x.contiguous() for x in tensors)
    return list(attention.backward(slope, q, k, v, output, normalisers, bounds, scale))


@attend.register_fake
def _(q: Any, k: Any, v: Any, *rest: Any) -> Any:
    tokens, heads, _ = q.shape
    return q.new_empty(tokens, heads, v.shape[2]), q.new_empty(heads, tokens, dtype=torch.float32)


@_attend_backward.register_fake
def _(tensors: Any, scale: float) -> Any:
    return [x.new_empty(x.shape) for x in tensors[1:4]]


def _keep(ctx: Any, inputs: Any, output: Any) -> None:
    *tensors, ctx.scale = inputs
    ctx.save_for_backward(*tensors, *output)
    ctx.mark_non_differentiable(output[1])


def _backward(ctx: Any, slope: torch.Tensor, _: Any) -> Any:
    return *_attend_backward([slope, *ctx.saved_tensors], ctx.scale), None, None


attend.register_autograd(_backward, setup_context=_keep)
