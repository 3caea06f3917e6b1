"""Read frozen weights from a checkpoint, in the format that a job holds them in."""

from pkgutil import resolve_name
from typing import Any

import torch

from snaketune.devices import DTYPES
from snaketune.train.formats import choose_format
from snaketune.train.formats.base import FrozenWeight
from snaketune.train.formats.four_bit import Int4, ModelOptNvfp4, Mxfp4, Nvfp4
from snaketune.train.formats.fp8 import Fp8Blocks
from snaketune.train.stages import Train
from snaketune.weights.checkpoint import Checkpoint
from snaketune.weights.parts import Part


class AsPublished(FrozenWeight):
    """Chooses for each weight, since one checkpoint can mix formats."""

    @classmethod
    def read(cls, checkpoint: Checkpoint, parts: list[Part], device: torch.device) -> Any:
        formats: list[type[FrozenWeight]] = [Fp8Blocks, Mxfp4, Int4, Nvfp4, ModelOptNvfp4]
        return next(filter(None, (each.read(checkpoint, parts, device) for each in formats)), None)


def read_frozen(
    job: Train, checkpoint: Checkpoint, parts: list[Part], device: torch.device
) -> FrozenWeight:
    """A stack of these matrices, which have one shape. A plain one has no `scales`."""
    if chosen := choose_format(job, checkpoint.is_quantised):
        for weight_class in (resolve_name(chosen.weight_class), AsPublished):
            if weight := weight_class.read(checkpoint, parts, device):
                return weight
    shape = (len(parts), *checkpoint.matrix_shape(parts[0]))
    stack = torch.empty(shape, dtype=DTYPES[job.precision], device=device)
    for matrix, part in zip(stack, parts, strict=True):
        matrix.copy_(checkpoint.matrix(part))
    return FrozenWeight(stack)
