"""A step's speed: tokens a second, the share of the GPUs' arithmetic that it uses, peak memory."""

from collections.abc import Sequence

import torch
import torch.distributed as dist

from snaketune.data.samples import Samples
from snaketune.models.anatomy import Anatomy
from snaketune.train.engine import size_of, world
from snaketune.train.memory import GIB
from snaketune.train.metrics import Row
from snaketune.train.spec import Lora

# Dense bf16 TFLOP/s by the makers' data sheets. The first name that matches counts.
_PEAKS = {
    "H100 PCIe": 756,
    "H100 NVL": 835,
    "H200 NVL": 835,
    "H100": 989,
    "H200": 989,
    "H800": 989,
    "A100": 312,
    "GB200": 2500,
    "B200": 2250,
    "L40S": 362,
    "MI300X": 1307,
}


class Throughput:
    def __init__(self, model: Anatomy | None, lora: Lora, device: torch.device) -> None:
        self._model, self._lora, self._device = model, lora, device
        name = torch.cuda.get_device_name(device) if device.type == "cuda" else ""
        self._peak = next((rate * 1e12 for card, rate in _PEAKS.items() if card in name), None)

    def figures(self, samples: Samples, chosen: Sequence[int], seconds: float) -> Row:
        """Every rank calls this."""
        tokens = int(samples.lengths[chosen].sum())
        row: Row = {"tokens": tokens, "tokens_per_second": round(tokens / seconds, 1)}
        if self._model and self._peak:
            work = model_flops(self._model, self._lora, samples, chosen)
            row["flop_use"] = round(work / (seconds * self._peak * size_of(world())), 4)
        if self._device.type == "cuda":
            peak = torch.tensor(torch.cuda.max_memory_allocated(), device=self._device)
            if dist.is_initialized():
                dist.all_reduce(peak, dist.ReduceOp.MAX)
            row["peak_memory_gib"] = round(peak.item() / GIB, 2)
        return row


def model_flops(model: Anatomy, lora: Lora, samples: Samples, chosen: Sequence[int]) -> float:
    """What LoRA needs: frozen weights get no gradient, and recomputation does not count."""
    lengths = samples.lengths[chosen].astype(float)
    each_token = sum(
        matrix.used * (4 * matrix.values + 6 * matrix.adapter_values(lora.targets, lora.rank))
        for layer in model.layers
        for matrix in layer.matrices
    )
    each_pair = 3 * len(model.layers) * model.heads * (model.key_width + model.value_width)
    head = 4 * model.hidden * model.vocabulary * int(samples.trained_counts[chosen].sum())
    return float(each_token * lengths.sum() + each_pair * (lengths**2).sum() + head)


def summarise(rows: list[Row]) -> Row:
    """Medians, which the steps that compile do not move."""
    summary: Row = {}
    for name in ("tokens_per_second", "flop_use", "peak_memory_gib"):
        values = sorted(row[name] for row in rows if name in row)
        place = -1 if name == "peak_memory_gib" else len(values) // 2
        summary[name] = values[place] if values else None
    return summary
