"""A layer like Llama's as two halves, attention and MLP, each compiled and recomputed alone.

Recomputing a half then leaves out its last projection, whose result no gradient needs.
"""

import math
from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch.utils.checkpoint import checkpoint

from snaketune.train.compiling import compiled
from snaketune.train.model.attention import Packing
from snaketune.train.model.experts import Experts
from snaketune.train.model.network import Network, override
from snaketune.train.torch_private import tree_map

_AROUND_ATTENTION = {"input_layernorm", "post_attention_layernorm", "mlp"}
_MIXTURES = (
    {"experts", "gate"},
    {"experts", "router"},
    {"experts", "gate", "shared_experts"},
    {"experts", "gate", "shared_expert", "shared_expert_gate"},
)


def split_attention_and_mlp(network: Network) -> None:
    for block in network.blocks:
        is_linear = getattr(getattr(block, "linear_attn", None), "reads_packing", False)
        attention = "linear_attn" if is_linear else "self_attn"
        if network.hands_on_packing and _children(block) == {attention, *_AROUND_ATTENTION}:
            is_grouped = isinstance(getattr(block.mlp, "experts", None), Experts)
            block.is_usual_mixture = is_grouped and _children(block.mlp) in _MIXTURES
            if block.is_usual_mixture or not hasattr(block.mlp, "experts"):
                override(block, _Halves)


def _children(module: Any) -> set[str]:
    return {name for name, _ in module.named_children()}


class _Halves:
    recomputes = False
    slice_rows = 0
    """Unless it is 0, a recomputed MLP takes no more rows than this at once."""

    def forward(
        self: Any,
        hidden: torch.Tensor,
        *,
        position_embeddings: Any,
        packing: Packing,
        attention_mask: None = None,
        position_ids: torch.Tensor | None = None,
        **unused: Any,
    ) -> torch.Tensor:
        recomputes = self.recomputes and torch.is_grad_enabled()
        # Without the batch dimension, the first one is the only one that varies.
        positional = {"position_embeddings": position_embeddings, "position_ids": position_ids}
        positional = tree_map(lambda x: None if x is None else x[0], positional)
        # With a Python loop over the samples, each batch would need a graph of its own.
        attend = _compiled_attention_half if packing.uses_varlen else _attention_half
        rows = attend(hidden.flatten(0, -2), positional, packing, self, recomputes)
        mlp = _mixture_half if self.is_usual_mixture else _mlp_half
        if not self.recomputes or not 0 < self.slice_rows < len(rows):
            return mlp(rows, self, recomputes)[None]
        # Copies, since a graph that took a view would hold for one size of its base alone.
        slices = rows.tensor_split(math.ceil(len(rows) / self.slice_rows))
        return torch.cat([mlp(each.clone(), self, recomputes) for each in slices])[None]


def slice_long_samples(network: Network, rows: int) -> None:
    """Not for experts that span ranks, which must all call them equally often."""
    for block in network.blocks:
        if isinstance(block, _Halves):
            block.slice_rows = rows


def _run(half: Callable[[torch.Tensor], Any], rows: torch.Tensor, recomputes: bool) -> Any:
    return checkpoint(half, rows, use_reentrant=False) if recomputes else half(rows)


def _attention_half(
    rows: torch.Tensor, positional: Any, packing: Packing, block: Any, recomputes: bool
) -> torch.Tensor:
    def half(rows: torch.Tensor) -> torch.Tensor:
        x = block.input_layernorm(rows.unsqueeze(0))
        if hasattr(block, "linear_attn"):
            return rows + block.linear_attn(x, packing=packing).squeeze(0)
        output, _ = block.self_attn(
            hidden_states=x,
            attention_mask=None,
            packing=packing,
            **tree_map(lambda x: None if x is None else x[None], positional),
        )
        return rows + output.squeeze(0)

    return _run(half, rows, recomputes)


@compiled
def _mlp_half(rows: torch.Tensor, block: Any, recomputes: bool) -> torch.Tensor:
    def half(rows: torch.Tensor) -> torch.Tensor:
        return rows + block.mlp(block.post_attention_layernorm(rows.unsqueeze(0))).squeeze(0)

    return _run(half, rows, recomputes)


_compiled_attention_half = compiled(_attention_half)


def _mixture_half(rows: torch.Tensor, block: Any, recomputes: bool) -> torch.Tensor:
    return _run(partial(_mixture, block), rows, recomputes)


def _mixture(block: Any, rows: torch.Tensor) -> torch.Tensor:
    # The routed experts come last, so that their recomputation can stop early.
    rows, *routing = _all_but_routed(rows, block)
    return rows + block.mlp.experts(*routing)


@compiled
def _all_but_routed(rows: torch.Tensor, block: Any) -> tuple[torch.Tensor, ...]:
    x, mlp = block.post_attention_layernorm(rows), block.mlp
    _, weights, chosen = (mlp.gate if hasattr(mlp, "gate") else mlp.router)(x)
    if hasattr(mlp, "shared_experts"):
        rows = rows + mlp.shared_experts(x)
    if hasattr(mlp, "shared_expert"):
        rows = rows + mlp.shared_expert_gate(x).sigmoid() * mlp.shared_expert(x)
    return rows, x, chosen, weights
