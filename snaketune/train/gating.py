"""SwiGLU with its three updates folded into one kernel, for dense MLPs and for experts."""

from typing import Any

import torch
from torch import nn
from transformers.activations import ACT2FN

from snaketune.train.fusion import has_own_kernels
from snaketune.train.lora import Update, narrow_together

_SILU = type(ACT2FN["silu"])


def foldable_updates(mlp: Any, x: torch.Tensor) -> list[Update]:
    """Those of the gate, up and down projections, or none if the kernel cannot take them."""
    layers = (mlp.gate_proj, mlp.up_proj, mlp.down_proj)
    updates: list[Any] = [getattr(layer, "update", None) for layer in layers]
    is_swiglu = isinstance(mlp.act_fn, _SILU)
    if any(update is None for update in updates) or not (is_swiglu and has_own_kernels(x)):
        return []
    return updates if updates[0].can_fold else []


def gate_and_update(
    x: torch.Tensor,
    gate: torch.Tensor,
    up: torch.Tensor,
    updates: list[Update],
    multiply: Any = nn.functional.linear,
    weights: torch.Tensor | None = None,
    bounds: torch.Tensor | None = None,
) -> tuple[torch.Tensor, torch.Tensor]:
    """From the frozen products of `x`: the down projection's input, and its update's output."""
    of_gate, of_up, of_down = updates
    narrow = narrow_together([of_gate, of_up], x, multiply) * of_gate.scale
    factors = torch.stack([of_gate.b, of_up.b, of_down.a.mT], dim=-3).to(x.dtype)
    if bounds is None:
        factors = factors[None]
        bounds = torch.arange(2, dtype=torch.int32, device=x.device) * x.shape[0]
    inner, narrowed = _gate(gate, up, narrow, factors, weights, bounds)
    return inner, of_down.widen(narrowed, multiply)


@torch.library.custom_op("snaketune::gate", mutates_args=())
def _gate(
    gate: torch.Tensor,
    up: torch.Tensor,
    narrow: torch.Tensor,
    factors: torch.Tensor,
    weights: torch.Tensor | None,
    bounds: torch.Tensor,
) -> tuple[torch.Tensor, torch.Tensor]:
    from snaketune.train.kernels import gating

    return gating.forward(*_contiguous(gate, up, narrow, factors, weights, bounds))


@torch.library.custom_op("snaketune::gate_backward", mutates_args=())
def _gate_backward(
    slopes: list[torch.Tensor], inputs: list[torch.Tensor | None]
) -> list[torch.Tensor]:
    from snaketune.train.kernels import gating

    return gating.backward(*_contiguous(*slopes, *inputs))


def _contiguous(*tensors: torch.Tensor | None) -> list[Any]:
    return [None if tensor is None else tensor.contiguous() for tensor in tensors]


@_gate.register_fake
def _(gate: Any, up: Any, narrow: Any, factors: Any, *rest: Any) -> Any:
    return gate.new_empty(gate.shape), gate.new_empty(gate.shape[0], factors.shape[-1])


@_gate_backward.register_fake
def _(slopes: Any, inputs: Any) -> Any:
    return [x.new_empty(x.shape) for x in inputs[:-1] if x is not None]


def _backward(ctx: Any, *slopes: torch.Tensor) -> Any:
    gradients = _gate_backward(list(slopes), list(ctx.saved_tensors))
    return *gradients, *[None] * (6 - len(gradients))


_gate.register_autograd(
    _backward, setup_context=lambda ctx, inputs, output: ctx.save_for_backward(*inputs)
)
