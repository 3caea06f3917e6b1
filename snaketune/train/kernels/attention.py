"""Causal attention over packed samples, on Hopper's own matrix and copy instructions.

Tensors are (tokens, heads, width). No kernel adds atomically, so results repeat exactly.
"""

import math
from typing import Any, NamedTuple

import torch
from triton.tools.tensor_descriptor import TensorDescriptor

from snaketune.train.kernels import flash
from snaketune.train.kernels.tiles import slot_count


class _Tiling(NamedTuple):
    own: int
    """The rows whose result one program writes."""
    other: int
    """The rows that it meets in each turn of its loop."""
    warps: int
    stages: int


# By the keys' width: for the output, the queries' gradient and the keys'. Timed on an H200.
_TILINGS = {
    64: (_Tiling(64, 32, 4, 3), _Tiling(64, 32, 4, 3), _Tiling(64, 32, 4, 3)),
    128: (_Tiling(64, 64, 4, 3), _Tiling(64, 64, 4, 2), _Tiling(64, 32, 4, 3)),
    192: (_Tiling(64, 64, 4, 2), _Tiling(64, 32, 4, 3), _Tiling(64, 32, 4, 3)),
    256: (_Tiling(64, 64, 4, 1), _Tiling(128, 32, 8, 3), _Tiling(128, 32, 8, 3)),
    512: (_Tiling(64, 64, 8, 1), _Tiling(64, 32, 8, 1), _Tiling(64, 32, 8, 1)),
}
# From this width on, the registers cannot hold the keys' and the values' gradients at once.
_TWO_PASSES = 256


class Parts(NamedTuple):
    """Slices of the widths of `dense` tensors. Queries and keys may be wider than the values."""

    q: torch.Tensor
    q_rest: torch.Tensor | None
    k: torch.Tensor
    k_rest: torch.Tensor | None
    v: torch.Tensor


def dense(x: torch.Tensor) -> torch.Tensor:
    """`contiguous` alone would leave a single head any stride."""
    return x.contiguous().view(x.shape)


def _parts(q: torch.Tensor, k: torch.Tensor, v: torch.Tensor) -> Parts:
    if (main := v.shape[2]) == q.shape[2]:
        return Parts(q, None, k, None, v)
    return Parts(q[..., :main], q[..., main:], k[..., :main], k[..., main:], v)


@torch.library.custom_op("snaketune::attention", mutates_args=())
def forward(
    q: torch.Tensor,
    k: torch.Tensor,
    v: torch.Tensor,
    cu_seqlens: torch.Tensor,
    sinks: torch.Tensor | None,
    scale: float,
    window: int,
    cap: float,
) -> tuple[torch.Tensor, torch.Tensor]:
    """The output, and the base-2 logarithm of each softmax's sum, as (heads, tokens).

    The sinks get no gradient. A window or a soft cap of 0 is none.
    """
    parts = _parts(dense(q), dense(k), dense(v))
    return Attention(parts, cu_seqlens, scale, window, cap).forward(sinks)


@torch.library.custom_op("snaketune::attention_backward", mutates_args=())
def backward(
    tensors: list[torch.Tensor], scale: float, window: int, cap: float
) -> list[torch.Tensor]:
    grad, q, k, v, cu_seqlens, output, lses = map(dense, tensors)
    gradients = [torch.empty_like(x) for x in (q, k, v)]
    attention = Attention(_parts(q, k, v), cu_seqlens, scale, window, cap)
    attention.backward(grad, output, lses, _parts(*gradients))
    return gradients


def _new_outputs(q: Any, k: Any, v: Any, *rest: Any) -> Any:
    tokens, heads, _ = q.shape
    return q.new_empty(tokens, heads, v.shape[2]), q.new_empty(heads, tokens, dtype=torch.float32)


def _save(ctx: Any, inputs: Any, output: Any) -> None:
    ctx.scoring = inputs[5:]
    ctx.save_for_backward(*inputs[:4], *output)
    ctx.mark_non_differentiable(output[1])


def _gradients(ctx: Any, grad_output: torch.Tensor, _: Any) -> Any:
    return *backward([grad_output, *ctx.saved_tensors], *ctx.scoring), *[None] * 5


forward.register_fake(_new_outputs)
forward.register_autograd(_gradients, setup_context=_save)
backward.register_fake(lambda tensors, *scoring: [x.new_empty(x.shape) for x in tensors[1:4]])


class Attention:
    def __init__(
        self, parts: Parts, cu_seqlens: torch.Tensor, scale: float, window: int = 0, cap: float = 0
    ) -> None:
        self._parts, (q, q_rest, k, k_rest, v) = parts, parts
        self._tokens, self._samples = len(q), len(cu_seqlens) - 1
        self._shared = (cu_seqlens, self._samples, len(q), scale, scale * math.log2(math.e))
        widths = (v.shape[2], 0 if q_rest is None else q_rest.shape[2])
        steps = (0 if x is None else x.stride(1) for x in (q_rest, k, k_rest, v))
        self._sizes, self._scoring = (q.shape[1], v.shape[1], *widths, *steps), (window, cap)
        self._tilings, self._has_two_passes = _TILINGS[sum(widths)], sum(widths) >= _TWO_PASSES
        # A micro-batch starts with its longest samples, so taking heads in bands starts the longest
        # programs first. Without grouped queries, that would push the keys out of the cache.
        self._band = v.shape[1] if q.shape[1] > v.shape[1] else 1

    def forward(self, sinks: torch.Tensor | None = None) -> tuple[torch.Tensor, torch.Tensor]:
        q, q_rest, k, k_rest, v = self._parts
        output, lses = _new_outputs(q, k, v)
        read = [q_rest, q], [k_rest, k, v]
        self._launch(flash.attend, self._tilings[0], *read, output, lses, sinks)
        return output, lses

    def backward(
        self, grad: torch.Tensor, output: torch.Tensor, lses: torch.Tensor, into: Parts
    ) -> None:
        q, q_rest, k, k_rest, v = self._parts
        queries, keys, deltas = [q_rest, q, grad], [k_rest, k, v], torch.empty_like(lses)
        _, for_queries, for_keys = self._tilings
        whole = (output, lses, deltas, into.q, into.q_rest)
        self._launch(flash.attend_queries, for_queries, queries, keys, *whole)
        halves = [(into.k, into.k_rest, None), (None, None, into.v)]
        for written in halves if self._has_two_passes else [(into.k, into.k_rest, into.v)]:
            self._launch(flash.attend_keys, for_keys, keys, queries, lses, deltas, *written)

    def _launch(
        self, kernel: Any, tiling: _Tiling, own: list[Any], other: list[Any], *whole: Any
    ) -> None:
        slots = slot_count(self._tokens, self._samples, tiling.own)
        kernel[self._band, slots, own[-1].shape[1] // self._band](
            *(_tiles(x, tiling.own) for x in own),
            *(_tiles(x, tiling.other) for x in other),
            *whole,
            *self._shared,
            *(*self._sizes, tiling.own, tiling.other, *self._scoring),
            num_warps=tiling.warps,
            num_stages=tiling.stages,
        )


def _tiles(x: torch.Tensor | None, rows: int) -> TensorDescriptor | None:
    """All of a token's heads as one row, with whatever lies between them."""
    if x is None:
        return None
    (tokens, heads, width), (row, step, _) = x.shape, x.stride()
    return TensorDescriptor(x, [tokens, (heads - 1) * step + width], [row, 1], [rows, width])
