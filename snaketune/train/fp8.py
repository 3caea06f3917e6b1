"""Frozen weights that stay in fp8, and the two ways to multiply by them.

As published, a weight is dequantised for each use, to the very bf16 that the cast writes.
For fp8 compute it has one scale for each row, and the other operand is rounded to fp8 too.
"""

from dataclasses import dataclass
from typing import Any

import torch
from torch import nn
from torch.nn.functional import linear

from snaketune.train.fusion import fused, fusion_is_on
from snaketune.train.groups import Groups

FP8 = torch.float8_e4m3fn
_LARGEST = 448.0
# The scaled matmul takes no other sizes.
COMPUTE_ALIGNMENT = 16


@dataclass(frozen=True)
class Fp8Weight:
    codes: torch.Tensor
    """A matrix, or a stack of them."""
    scales: torch.Tensor
    block_height: int
    block_width: int
    computes: bool = False

    def multiply(self, x: torch.Tensor) -> torch.Tensor:
        if self.computes:
            return _ScaledProduct.apply(x, self.codes, self.scales)
        return _dequantised_product(x, self.codes, self.scales, *self._block, False)

    def multiply_groups(self, x: torch.Tensor, groups: Groups, backward: bool) -> torch.Tensor:
        if not self.computes:
            matrices = self.dequantised().to(x.dtype)
            return groups(x, matrices.mT if backward else matrices)
        if not backward:
            rows, scales = _quantised_rows(x)
            return _scaled_groups(rows, scales, self.codes, self.scales[..., 0], groups)
        experts = torch.repeat_interleave(groups.counts, output_size=len(x))
        rows, scales = _quantised_gradient(x, experts, self.scales[..., 0])
        ones = self.scales.new_ones(len(self.codes), self.codes.shape[2])
        return _scaled_groups(rows, scales, _transposed(self.codes), ones, groups)

    def dequantised(self) -> torch.Tensor:
        return dequantise(self.codes, self.scales, *self._block)

    @property
    def _block(self) -> tuple[int, int]:
        return self.block_height, self.block_width


class Fp8Linear(nn.Linear):
    fp8: Fp8Weight
    """Takes the place of `weight`."""

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        y = self.fp8.multiply(x.reshape(-1, x.shape[-1])).view(*x.shape[:-1], self.out_features)
        return y if self.bias is None else y + self.bias


def dequantise(codes: torch.Tensor, scales: torch.Tensor, height: int, width: int) -> torch.Tensor:
    if codes.is_cuda and fusion_is_on():
        from snaketune.train import fp8_kernels

        return fp8_kernels.dequantise(codes, scales, height, width)
    rows, columns = codes.shape[-2:]
    spread = scales.repeat_interleave(height, dim=-2)[..., :rows, :]
    return (codes.float() * spread.repeat_interleave(width, dim=-1)[..., :columns]).bfloat16()


def quantise(x: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
    """Codes, and a column of scales."""
    exact = x.float()
    scales = (exact.abs().amax(dim=-1, keepdim=True) / _LARGEST).clamp(min=1e-30)
    return (exact / scales).clamp(-_LARGEST, _LARGEST).to(FP8), scales


# An operator, so that the compiler cannot keep the bf16 weight for the backward pass.
@torch.library.custom_op("snaketune::dequantised_product", mutates_args=())
def _dequantised_product(
    x: torch.Tensor,
    codes: torch.Tensor,
    scales: torch.Tensor,
    height: int,
    width: int,
    backward: bool,
) -> torch.Tensor:
    weight = dequantise(codes, scales, height, width).to(x.dtype)
    return x @ weight if backward else linear(x, weight)


@_dequantised_product.register_fake
def _(x: Any, codes: Any, scales: Any, height: int, width: int, backward: bool) -> torch.Tensor:
    return x.new_empty(x.shape[0], codes.shape[1 if backward else 0])


def _remember_weight(ctx: Any, inputs: tuple[Any, ...], output: torch.Tensor) -> None:
    ctx.save_for_backward(*inputs[1:3])
    ctx.block = inputs[3:5]


def _input_gradient(ctx: Any, gradient: torch.Tensor) -> tuple[torch.Tensor | None, ...]:
    return _dequantised_product(gradient, *ctx.saved_tensors, *ctx.block, True), *[None] * 5


_dequantised_product.register_autograd(_input_gradient, setup_context=_remember_weight)


class _ScaledProduct(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: torch.Tensor, codes: torch.Tensor, scales: torch.Tensor) -> Any:
        ctx.save_for_backward(codes, scales)
        return _scaled(*quantise(x), codes, scales).to(x.dtype)

    @staticmethod
    def backward(ctx: Any, gradient: torch.Tensor) -> tuple[torch.Tensor, None, None]:
        codes, scales = ctx.saved_tensors
        # The weight's scales now lie along the sum, so they move into the other operand.
        rows, ones = quantise(gradient * scales.T), scales.new_ones(codes.shape[1], 1)
        return _scaled(*rows, _transposed(codes), ones).to(gradient.dtype), None, None


def _scaled(
    x: torch.Tensor, x_scales: torch.Tensor, codes: torch.Tensor, scales: torch.Tensor
) -> torch.Tensor:
    if not (x.is_cuda and len(x)):
        return (linear(x.float(), codes.float()) * x_scales * scales.T).bfloat16()
    return torch._scaled_mm(
        x, codes.T, x_scales, scales.view(1, -1), out_dtype=torch.bfloat16, use_fast_accum=True
    )


def _scaled_groups(
    x: torch.Tensor, x_scales: Any, codes: torch.Tensor, scales: torch.Tensor, groups: Groups
) -> torch.Tensor:
    # The grouped kernel exists only for Hopper.
    if x.is_cuda and len(x) and torch.cuda.get_device_capability(x.device)[0] == 9:
        return torch._scaled_grouped_mm(
            *(x, codes.mT, x_scales[:, 0], scales, groups.ends),
            out_dtype=torch.bfloat16,
            use_fast_accum=True,
        )
    runs = zip(x.split(groups.sizes), x_scales.split(groups.sizes), codes, scales, strict=True)
    return torch.cat([_scaled(rows, s.clone(), matrix, w[:, None]) for rows, s, matrix, w in runs])


_quantised_rows = fused(quantise)


@fused
def _quantised_gradient(
    gradient: torch.Tensor, experts: torch.Tensor, scales: torch.Tensor
) -> tuple[torch.Tensor, torch.Tensor]:
    return quantise(gradient * scales[experts])


@torch.library.custom_op("snaketune::transposed", mutates_args=())
def _transposed(codes: torch.Tensor) -> torch.Tensor:
    """The scaled matmul wants both operands contiguous along the sum, and R1 fits only once."""
    if codes.is_cuda and fusion_is_on():
        from snaketune.train import fp8_kernels

        return fp8_kernels.transposed(codes)
    return codes.mT.clone(memory_format=torch.contiguous_format)


@_transposed.register_fake
def _(codes: torch.Tensor) -> torch.Tensor:
    return codes.new_empty(codes.mT.shape)
