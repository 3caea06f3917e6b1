"""Decide what the config left open: compiling, the size of a pass, and recomputation."""

import logging

import torch
import torch.distributed as dist

from snaketune.data.samples import Samples
from snaketune.errors import UserError
from snaketune.train.fusion import missing_for_fusion
from snaketune.train.memory import GIB, Fit, Memory
from snaketune.train.packing import default_tokens_per_pass
from snaketune.train.spec import Spec

log = logging.getLogger(__name__)


def wants_fusion(spec: Spec, device: torch.device, has_varlen: bool) -> bool:
    if not (has_varlen if spec.compile is None else spec.compile):
        return False
    missing = missing_for_fusion(device)
    if missing and spec.compile:
        raise UserError(f"train.compile needs {missing}. Install it, or leave train.compile out.")
    if missing:
        log.warning("Training runs uncompiled, and so slower: compiling needs %s", missing)
    return not missing


def fit_to_device(spec: Spec, device: torch.device, memory: Memory | None, layers: int) -> Fit:
    """Every rank gets the same answer, since the number of collectives follows from it."""
    if device.type != "cuda" or memory is None:
        # On a GPU with no estimate to go by, fitting matters more than speed.
        asked = spec.activation_checkpointing
        recomputes = spec.offload_activations or (device.type == "cuda" if asked is None else asked)
        tokens = spec.tokens_per_pass or default_tokens_per_pass(device)
        return Fit(tokens, layers if recomputes else 0)
    card = torch.tensor(torch.cuda.get_device_properties(device).total_memory, device=device)
    if dist.is_initialized():
        dist.all_reduce(card, dist.ReduceOp.MIN)
    lengths = Samples(spec.train).lengths
    fit = memory.fit(card.item(), int(lengths.max()), float(lengths.mean()))
    peak = memory.peak(fit, int(lengths.max()))
    log.info(
        "Passes of %d tokens, %d layers recomputed: an estimated %.1f of the GPU's %.1f GiB",
        *(fit.tokens_per_pass, fit.recomputed_layers, peak / GIB, card.item() / GIB),
    )
    return fit
