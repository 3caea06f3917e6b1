"""Frozen weights that stay in fp8, and the two ways to multiply by them.

As published, a weight is dequantised for each use, to the very bf16 that the cast writes.
For fp8 compute it has one scale for each row, and the other operand is rounded to fp8 too.
"""

from dataclasses import dataclass
from typing import Any

import torch
from torch.nn.functional import linear

from snaketune.train.fusion import fusion_is_on, has_own_kernels, is_hopper
from snaketune.train.groups import Groups, copies
from snaketune.weights.tensors.floats import FP8_MAX

FP8 = torch.float8_e4m3fn
_WIDEST_ROW = 2**15
# The scaled matmul takes no other sizes.
COMPUTE_ALIGNMENT = 16
Rounded = tuple[torch.Tensor, torch.Tensor]
"""Codes, and a column of scales."""


@dataclass(frozen=True)
class Fp8Weight:
    codes: torch.Tensor
    """A matrix, or a stack of them."""
    scales: torch.Tensor
    block_height: int
    block_width: int
    computes: bool = False

    def fields(self) -> tuple[torch.Tensor, torch.Tensor, int, int, bool]:
        return self.codes, self.scales, self.block_height, self.block_width, self.computes

    def multiply_groups(
        self, x: torch.Tensor, groups: Groups, rounded: Rounded | None
    ) -> torch.Tensor:
        if not self.computes:
            return groups(x, self._dequantised().to(x.dtype))
        rows, scales = rounded or rounded_rows(x)
        return _scaled_groups(rows, scales, self.codes, self.scales[..., 0], groups)

    def input_gradient_of_groups(self, slope: torch.Tensor, groups: Groups) -> torch.Tensor:
        if not self.computes:
            return groups(slope, self._dequantised().mT.to(slope.dtype))
        experts = torch.repeat_interleave(groups.counts, output_size=len(slope))
        rows, scales = rounded_rows(slope, self.scales[..., 0], experts)
        ones = self.scales.new_ones(len(self.codes), self.codes.shape[2])
        return _scaled_groups(rows, scales, transposed(self.codes), ones, groups)

    def _dequantised(self) -> torch.Tensor:
        return dequantise(self.codes, self.scales, self.block_height, self.block_width)


def dequantise(codes: torch.Tensor, scales: torch.Tensor, height: int, width: int) -> torch.Tensor:
    if codes.is_cuda and fusion_is_on():
        from snaketune.train.kernels import fp8 as kernels

        return kernels.dequantise(codes, scales, height, width)
    rows, columns = codes.shape[-2:]
    spread = scales.repeat_interleave(height, dim=-2)[..., :rows, :]
    return (codes.float() * spread.repeat_interleave(width, dim=-1)[..., :columns]).bfloat16()


def quantise(x: torch.Tensor) -> Rounded:
    exact = x.float()
    scales = (exact.abs().amax(dim=-1, keepdim=True) / FP8_MAX).clamp(min=1e-30)
    return (exact / scales).clamp(-FP8_MAX, FP8_MAX).to(FP8), scales


def scaled_product(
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
    if len(x) and is_hopper(x.device):
        return torch._scaled_grouped_mm(
            *(x, codes.mT, x_scales[:, 0], scales, groups.ends),
            out_dtype=torch.bfloat16,
            use_fast_accum=True,
        )
    runs = zip(x.split(groups.sizes), x_scales.split(groups.sizes), codes, scales, strict=True)
    return torch.cat(
        [scaled_product(rows, s.clone(), matrix, w[:, None]) for rows, s, matrix, w in runs]
    )


def rounded_rows(
    x: torch.Tensor,
    factors: torch.Tensor | None = None,
    choices: torch.Tensor | None = None,
    places: torch.Tensor | None = None,
) -> Rounded:
    """An operand for fp8 compute.

    Each row is first multiplied by `factors`, or by the row of them that `choices` names. With
    `places`, it is rounded once and copied to each of its places.
    """
    fits_registers = x.shape[1] <= _WIDEST_ROW
    run = _rounded_by_kernel if has_own_kernels(x) and fits_registers else _rounded_by_torch
    return run(x, factors, choices, places)


def _rounded_by_torch(x: torch.Tensor, factors: Any, choices: Any, places: Any) -> Rounded:
    if factors is not None:
        x = x * (factors if choices is None else factors[choices])
    codes, scales = quantise(x)
    if places is None:
        return codes, scales
    return copies(places, codes.view(torch.uint8)).view(FP8), copies(places, scales)


@torch.library.custom_op("snaketune::rounded_rows", mutates_args=())
def _rounded_by_kernel(
    x: torch.Tensor,
    factors: torch.Tensor | None,
    choices: torch.Tensor | None,
    places: torch.Tensor | None,
) -> tuple[torch.Tensor, torch.Tensor]:
    from snaketune.train.kernels import fp8 as kernels

    return kernels.quantise(x.contiguous(), factors, choices, places)


@_rounded_by_kernel.register_fake
def _(x: Any, factors: Any, choices: Any, places: Any) -> Any:
    rows = x.shape[0] if places is None else places.numel()
    return x.new_empty(rows, x.shape[1], dtype=FP8), x.new_empty(rows, 1, dtype=torch.float32)


@torch.library.custom_op("snaketune::transposed", mutates_args=())
def transposed(codes: torch.Tensor) -> torch.Tensor:
    """The scaled matmul wants both operands contiguous along the sum, and R1 fits only once."""
    if codes.is_cuda and fusion_is_on():
        from snaketune.train.kernels import fp8 as kernels

        return kernels.transposed(codes)
    return codes.mT.clone(memory_format=torch.contiguous_format)


@transposed.register_fake
def _(codes: torch.Tensor) -> torch.Tensor:
    return codes.new_empty(codes.mT.shape)
