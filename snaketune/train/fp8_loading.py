"""Give a network's linear layers fp8 weights, from the checkpoint's own or by rounding."""

from operator import itemgetter
from typing import Any

import torch
from torch import nn

from snaketune.errors import UserError
from snaketune.train.building import check_stored, stored_names
from snaketune.train.experts import StackedLinear
from snaketune.train.fp8 import COMPUTE_ALIGNMENT, FP8, Fp8Weight, quantise
from snaketune.train.network import Decoder
from snaketune.weights.checkpoint import Checkpoint

_CodesAndScales = tuple[torch.Tensor, torch.Tensor]


@torch.no_grad()
def load_fp8(
    network: Decoder, checkpoint: Checkpoint, device: torch.device, computes: bool
) -> None:
    """Before the other weights are placed. The head and the routers keep their precision."""
    if computes and device.type == "cuda" and torch.cuda.get_device_capability(device) < (8, 9):
        raise UserError(
            "train.fp8_compute needs a GPU with fp8 units, and "
            f"{torch.cuda.get_device_name(device)} has none. Leave it out."
        )
    for path, layer in network.named_modules():
        if not isinstance(layer, nn.Linear | StackedLinear) or layer is network.lm_head:
            continue
        names, shape = stored_names(path, layer), layer.weight.shape
        rounds = computes and not any(size % COMPUTE_ALIGNMENT for size in shape[-2:])
        blocks = {checkpoint.block(name) for name in names}
        if not rounds and (len(blocks) > 1 or None in blocks):
            continue
        for name in names:
            check_stored(checkpoint, name, shape[-2:])
        read = _rounded if rounds else _as_published
        codes, scales = zip(*(read(checkpoint, name, device) for name in names), strict=True)
        height, width = (1, shape[-1]) if rounds else blocks.pop() or (0, 0)
        join: Any = torch.stack if isinstance(layer, StackedLinear) else itemgetter(0)
        layer.fp8 = Fp8Weight(join(codes).view(FP8), join(scales), height, width, rounds)
        layer.register_parameter("weight", None)


def _as_published(checkpoint: Checkpoint, name: str, device: torch.device) -> _CodesAndScales:
    codes, scales = checkpoint.read_fp8(name)
    return codes.to(device), scales.to(device)


def _rounded(checkpoint: Checkpoint, name: str, device: torch.device) -> _CodesAndScales:
    codes, scales = quantise(checkpoint.read(name).to(device))
    return codes.view(torch.uint8), scales
