"""Linear layers with their updates, with as few passes over memory as the matmuls allow.

Layers that read the same input share one narrow matmul. The frozen matmul then adds onto the
update's result in place, and so do the gradients of the input. lora.py holds the plain form.
"""

from collections.abc import Sequence
from typing import Any

import torch

from snaketune.train.fp8 import Fp8Weight, dequantise, rounded_rows, scaled_product, transposed

_LowRank = tuple[torch.Tensor, torch.Tensor] | tuple[None, None]


def project(x: torch.Tensor, layers: Sequence[Any], updated: bool = True) -> list[torch.Tensor]:
    weights = tuple(getattr(layer, "fp8", layer.weight) for layer in layers)
    if len({_kind(weight) for weight in weights}) > 1:
        return [project(x, [layer], updated)[0] for layer in layers]
    updates: list[Any] = [getattr(layer, "update", None) if updated else None for layer in layers]
    # With dropout, each update has an input of its own.
    joint = [u if u is not None and not u.dropout else None for u in updates]
    narrowing = [u.a * u.scale for u in joint if u is not None]
    a = torch.cat(narrowing).to(x.dtype) if narrowing else None
    bs = [None if u is None else u.b.to(x.dtype) for u in joint]
    outputs = []
    fields = [weight.fields() if isinstance(weight, Fp8Weight) else weight for weight in weights]
    products = _products(x.flatten(0, -2), a, fields, bs)
    for y, layer, update in zip(products, layers, updates, strict=True):
        y = y.view(*x.shape[:-1], layer.out_features)
        y = y if layer.bias is None else y + layer.bias
        outputs.append(y + update(x) if update is not None and update.dropout else y)
    return outputs


def _kind(weight: Any) -> str:
    if not isinstance(weight, Fp8Weight):
        return "plain"
    return "computes" if weight.computes else "stored"


# As one node. Were the compiler to look inside, recomputation would keep these outputs.
@torch.compiler.allow_in_graph
def _products(x: torch.Tensor, a: Any, fields: list[Any], bs: list[Any]) -> Any:
    weights = [each if isinstance(each, torch.Tensor) else Fp8Weight(*each) for each in fields]
    return _Projections.apply(x, a, weights, *bs)


class _Projections(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: torch.Tensor, a: Any, weights: Any, *bs: Any) -> Any:
        narrow: Any = None if a is None else x @ a.t()
        ctx.weights = weights
        ctx.save_for_backward(None if a is None else x, a, narrow, *bs)
        rounded = rounded_rows(x) if _kind(weights[0]) == "computes" else None
        outputs = []
        for weight, b, part in zip(weights, bs, _parts(narrow, bs), strict=True):
            update: Any = (None, None) if b is None else (part, b.t())
            if rounded is None:
                outputs.append(_sum([x], [weight], False, update))
            else:
                outputs.append(_fp8_sum(*rounded, weight.codes, weight.scales, *update))
        return tuple(outputs)

    @staticmethod
    def backward(ctx: Any, *slopes: torch.Tensor) -> Any:
        x, a, narrow, *bs = ctx.saved_tensors
        triples = list(zip(slopes, bs, _parts(narrow, bs), strict=True))
        of_bs = [None if b is None else slope.t() @ part for slope, b, part in triples]
        of_narrow: Any = None
        if a is not None:
            of_narrow = torch.cat([slope @ b for slope, b, _ in triples if b is not None], dim=1)
        of_x = None
        if ctx.needs_input_grad[0]:
            of_x = _input_gradient(list(slopes), ctx.weights, (of_narrow, a))
        return of_x, None if a is None else of_narrow.t() @ x, None, *of_bs


def _parts(narrow: Any, bs: Sequence[Any]) -> list[Any]:
    """Each update's columns."""
    parts, start = [], 0
    for b in bs:
        parts.append(None if b is None else narrow[:, start : start + b.shape[1]])
        start += 0 if b is None else b.shape[1]
    return parts


def _input_gradient(slopes: list[torch.Tensor], weights: Any, update: _LowRank) -> torch.Tensor:
    if _kind(weights[0]) != "computes":
        return _sum(slopes, weights, True, update)
    terms = []
    for slope, weight in zip(slopes, weights, strict=True):
        # The weight's scales now lie along the sum, so they move into the other operand.
        codes, scales = rounded_rows(slope, weight.scales.t())
        ones = scales.new_ones(weight.codes.shape[1], 1)
        terms.append(_fp8_sum(codes, scales, transposed(weight.codes), ones, *update))
        update = (None, None)
    return sum(terms[1:], terms[0])


def _sum(xs: list[torch.Tensor], weights: Any, backward: bool, update: _LowRank) -> torch.Tensor:
    if _kind(weights[0]) == "plain":
        return _exact_sum(xs, list(weights), [], [], backward, *update)
    codes, scales = [w.codes for w in weights], [w.scales for w in weights]
    blocks = [size for w in weights for size in (w.block_height, w.block_width)]
    return _exact_sum(xs, codes, scales, blocks, backward, *update)


# Operators, because the compiler would undo the adding in place and keep the dequantised weight.
@torch.library.custom_op("snaketune::exact_sum", mutates_args=())
def _exact_sum(
    xs: list[torch.Tensor],
    weights: list[torch.Tensor],
    scales: list[torch.Tensor],
    blocks: list[int],
    backward: bool,
    narrow: torch.Tensor | None,
    wide: torch.Tensor | None,
) -> torch.Tensor:
    total: Any = None if narrow is None or wide is None else narrow @ wide
    for index, (x, weight) in enumerate(zip(xs, weights, strict=True)):
        if scales:
            weight = dequantise(weight, scales[index], *blocks[2 * index : 2 * index + 2])
        weight = weight.to(x.dtype) if backward else weight.to(x.dtype).t()
        total = x @ weight if total is None else total.addmm_(x, weight)
    return total


@_exact_sum.register_fake
def _(xs: Any, weights: Any, scales: Any, blocks: Any, backward: bool, *update: Any) -> Any:
    return xs[0].new_empty(xs[0].shape[0], weights[0].shape[1 if backward else 0])


@torch.library.custom_op("snaketune::fp8_sum", mutates_args=())
def _fp8_sum(
    x: torch.Tensor,
    x_scales: torch.Tensor,
    codes: torch.Tensor,
    scales: torch.Tensor,
    narrow: torch.Tensor | None,
    wide: torch.Tensor | None,
) -> torch.Tensor:
    total = scaled_product(x, x_scales, codes, scales)
    return total if narrow is None or wide is None else total.addmm_(narrow, wide)


@_fp8_sum.register_fake
def _(x: Any, x_scales: Any, codes: Any, *rest: Any) -> Any:
    return x.new_empty(x.shape[0], codes.shape[0], dtype=torch.bfloat16)
