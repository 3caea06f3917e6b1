"""QLoRA's format: a plain weight rounded to 4-bit NormalFloat, to the values of bitsandbytes."""

from typing import Any

import torch

from snaketune.train.formats.four_bit import FourBit
from snaketune.weights.checkpoint import Checkpoint
from snaketune.weights.parts import Part
from snaketune.weights.tensors.packed import Scheme

# Quantiles of the normal distribution, from the appendix of Dettmers et al. 2023.
_NEGATIVE = (1.0, 0.6961928, 0.52507305, 0.3949175, 0.28444138, 0.18477343, 0.091050036)
_POSITIVE = (0.0795803, 0.1609302, 0.2461123, 0.33791524, 0.44070983, 0.562617, 0.72295684, 1.0)
_BLOCK = 64


class Nf4(FourBit):
    """Each block's scale is its largest magnitude, in fp32."""

    scheme = Scheme("NF4", (*(-value for value in _NEGATIVE), 0.0, *_POSITIVE))

    @classmethod
    def read(cls, checkpoint: Checkpoint, parts: list[Part], device: torch.device) -> Any:
        outputs, inputs = checkpoint.matrix_shape(parts[0])
        if inputs % _BLOCK:
            return None
        data = torch.empty(len(parts), outputs, inputs // 2, dtype=torch.uint8, device=device)
        scales = data.new_empty(len(parts), outputs, inputs // _BLOCK, dtype=torch.float32)
        values = scales.new_tensor(cls.scheme.values)
        midpoints = (values[:-1] + values[1:]) / 2
        for pairs, largest, part in zip(data, scales, parts, strict=True):
            blocks = checkpoint.matrix(part).to(device).reshape(outputs, -1, _BLOCK)
            largest.copy_(blocks.abs().amax(dim=2))
            shares = blocks * largest[..., None].clamp(min=1e-38).reciprocal()
            codes = torch.bucketize(shares, midpoints, out_int32=True).to(torch.uint8).flatten(1)
            pairs.copy_(codes[:, ::2] | codes[:, 1::2] << 4)
        return cls(data, scales, (1, _BLOCK))
