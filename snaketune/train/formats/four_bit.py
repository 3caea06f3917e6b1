"""Frozen weights that stay in 4 bits. Each use decodes them to the bf16 that the cast writes."""

from typing import Any, ClassVar

import torch
from torch.nn.functional import embedding, pad

from snaketune.train.compiling import uses_triton
from snaketune.train.formats.base import FrozenWeight, from_fields
from snaketune.train.operators import operator
from snaketune.weights.checkpoint import Checkpoint
from snaketune.weights.parts import Part
from snaketune.weights.tensors import packed
from snaketune.weights.tensors.packed import Scheme


class FourBit(FrozenWeight):
    """`data` has two codes in each byte, and `scales` are in the dtype that they were published in.

    A global scale follows each row of `scales`, as the four bytes of an aligned float32.
    """

    scheme: ClassVar[Scheme]

    @classmethod
    def read(cls, checkpoint: Checkpoint, parts: list[Part], device: torch.device) -> Any:
        packing, *others = {checkpoint.packing(part.name) for part in parts}
        if others or not packing or packing.scheme != cls.scheme:
            return None
        # Otherwise the groups would lie along the outputs.
        if any(part.transposed != packing.transposed for part in parts):
            return None
        outputs, inputs = checkpoint.matrix_shape(parts[0])
        data = torch.empty(len(parts), outputs, inputs // 2, dtype=torch.uint8, device=device)
        all_scales = []
        for matrix, part in zip(data, parts, strict=True):
            codes, scales, factor = checkpoint.read_packed(part.name, part.expert or 0)
            matrix.copy_(codes[part.outputs])
            scales = scales[part.outputs].to(device)
            all_scales.append(
                with_global_scale(scales, factor) if cls.scheme.global_scale else scales
            )
        return cls(data, torch.stack(all_scales), (1, packing.width))

    @property
    def shape(self) -> tuple[int, ...]:
        return (*self.data.shape[:-1], 2 * self.data.shape[-1])

    def decode(self) -> torch.Tensor:
        return _decode(type(self).__name__, self.data, self.scales, self.block[1])


class Mxfp4(FourBit):
    scheme = packed.MXFP4


class Int4(FourBit):
    scheme = packed.INT4


class Nvfp4(FourBit):
    scheme = packed.NVFP4


class ModelOptNvfp4(FourBit):
    scheme = packed.MODELOPT_NVFP4


def with_global_scale(scales: torch.Tensor, factor: float) -> torch.Tensor:
    tail = scales.new_full((*scales.shape[:-1], 1), factor, dtype=torch.float32)
    return torch.cat([pad(scales, (0, -scales.shape[-1] % 4)), tail.view(torch.uint8)], dim=-1)


def plain_decode(data: Any, scales: Any, width: int, scheme: Scheme) -> torch.Tensor:
    table = torch.tensor(scheme.values, dtype=torch.float32, device=data.device)
    pairs = torch.stack([table.repeat(16), table.repeat_interleave(16)], dim=1)
    values = embedding(data.int(), pairs).view(*data.shape[:-1], -1, width)
    if scheme.global_scale:
        factor = scales.view(torch.float32)[..., -1:]
        scales = scales[..., : values.shape[-2]].view(torch.float8_e4m3fn).float()
        scales = scales / factor if scheme.global_scale == "divides" else scales * factor
    elif scales.dtype == torch.uint8:
        # The exponent 0 stands for 2**-127, which is subnormal.
        scales = (scales.int() << 23).clamp(min=1 << 22).view(torch.float32)
    return values.mul_(scales[..., None]).flatten(-2).bfloat16()


def _new_values(name: str, data: Any, *rest: Any) -> Any:
    return data.new_empty(from_fields(name, data).shape, dtype=torch.bfloat16)


# An operator, so that it runs the same inside a compiled graph.
@operator("decode_four_bit", _new_values)
def _decode(name: str, data: torch.Tensor, scales: torch.Tensor, width: int) -> torch.Tensor:
    weight: Any = from_fields(name, data)
    if uses_triton(data):
        from snaketune.train.kernels import four_bit as kernels

        return kernels.decode(data, scales, width, weight.scheme)
    return plain_decode(data, scales, width, weight.scheme)
