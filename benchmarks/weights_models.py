"""Checkpoints and adapters with R1's real widths and random values, made at disk speed."""

import math
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
from model_sizes import R1_WIDTHS, deepseek_shards

from snaketune import files
from snaketune.builtin.tiny_deepseek import CONFIG
from snaketune.weights.checkpoint import Checkpoint, write_index
from snaketune.weights.tensors import floats
from snaketune.weights.tensors.tensor_file import FP8, Spec, header_bytes

RANK, TARGETS = 8, ["gate_proj", "up_proj", "down_proj"]
POOL = 1 << 24


def write_model(folder: Path, layers: int, experts: int, shards: int) -> Path:
    """MoE layers only, in fp8. An expert is 44 MB, and a layer's attention 187 MB."""
    config = CONFIG | R1_WIDTHS | {"num_hidden_layers": layers, "n_routed_experts": experts}
    config |= {"first_k_dense_replace": 0, "num_nextn_predict_layers": 0, "n_group": 1}
    layout = deepseek_shards(config, shards)

    random = np.random.default_rng(0)
    normal = random.standard_normal(POOL, np.float32)
    block_maxima = floats.narrow(random.uniform(0.05, 0.15, POOL).astype(np.float32), "BF16")
    pools = {
        FP8: floats.narrow(np.clip(normal * 112, -448, 448), FP8),
        "BF16": floats.narrow(normal * np.float32(0.02), "BF16"),
        "F32": floats.to_float32(block_maxima, "BF16") / np.float32(floats.FP8_MAX),
    }
    files.write_json(folder / "config.json", config)
    with ThreadPoolExecutor() as threads:
        list(threads.map(lambda name: _write(folder / name, layout[name], pools), layout))
    write_index(folder, [(spec, name) for name, held in layout.items() for spec in held])
    return folder


def write_adapter(folder: Path, model: Path) -> Path:
    """Rank 8 on every expert, with an update of about 0.5% of the weights."""
    base, specs = Checkpoint(model), []
    for name in base.names:
        module = name.removesuffix(".weight")
        if module.endswith(tuple(TARGETS)):
            rows, columns = base.shape(name)
            specs.append(Spec(f"base_model.model.{module}.lora_A.weight", "F32", (RANK, columns)))
            specs.append(Spec(f"base_model.model.{module}.lora_B.weight", "F32", (rows, RANK)))
    config = {"peft_type": "LORA", "r": RANK, "lora_alpha": 16, "target_modules": TARGETS}
    files.write_json(folder / "adapter_config.json", config)
    values = np.random.default_rng(1).standard_normal(POOL, np.float32) * np.float32(0.0045)
    _write(folder / "adapter_model.safetensors", specs, {"F32": values})
    return folder


def _write(path: Path, specs: list[Spec], pools: dict[str, np.ndarray]) -> None:
    """Each tensor is cut from random places in a pool of values, so no two are alike."""
    random = np.random.default_rng(list(path.name.encode()))
    with path.open("wb") as file:
        file.write(header_bytes(specs))
        for spec in specs:
            count = math.prod(spec.shape)
            for done in range(0, count, POOL // 2):
                start = random.integers(POOL // 2)
                file.write(pools[spec.dtype][start : start + min(POOL // 2, count - done)].data)
