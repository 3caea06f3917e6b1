"""Store keys outlive releases. If a hash here must change, raise that step's version with it."""

import pytest
import torch
from weights.folders import write_adapter

from snaketune import files
from snaketune.weights.cast import cast
from snaketune.weights.checkpoint import Checkpoint
from snaketune.weights.merge import merge


def digest(folder):
    # The last digit of the statistics may depend on the CPU.
    paths = (p for p in folder.iterdir() if p.is_file() and p.name != "merge_stats.json")
    return files.hash_json({path.name: files.hash_file(path) for path in paths})


def small_integers(rows, columns, salt):
    """Their products add up exactly in any order, so every BLAS gives the same bits."""
    return ((torch.arange(rows * columns) + salt) ** 2 % 23 - 11).float().reshape(rows, columns)


@pytest.fixture
def adapter(tiny_deepseek, tmp_path):
    base, factors = Checkpoint(tiny_deepseek), {}
    for salt, name in enumerate(sorted(base.names)):
        if name.endswith("_proj.weight") and ".layers.4." not in name:
            module, (rows, columns) = name.removesuffix(".weight"), base.shape(name)
            factors[f"{module}.lora_A.weight"] = small_integers(4, columns, salt) / 2**8
            factors[f"{module}.lora_B.weight"] = small_integers(rows, 4, salt) / 2**12
    return write_adapter(tmp_path / "adapter", factors)


def test_the_tiny_deepseek_keeps_its_bytes(tiny_deepseek):
    assert digest(tiny_deepseek) == "969ab7f635fcee506473538cec3012a7"


def test_the_cast_keeps_its_bytes(tiny_deepseek, tmp_path):
    cast(tiny_deepseek, tmp_path)
    assert digest(tmp_path) == "860d40db4f9dbaf44e263c1e594147a0"


@pytest.mark.parametrize(
    ("dtype", "rounding", "expected"),
    [
        ("bf16", "stochastic", "58ec9dd5706ff351c00a6699702db38e"),
        ("bf16", "nearest", "7997a3f249e4544b2202e14b22a55ac5"),
        ("fp8", "stochastic", "2c9774a9e93ab4de19a5173773e82793"),
        ("fp8", "nearest", "5461af49e972d931f5024a74fba4de95"),
    ],
)
def test_merge_and_export_keep_their_bytes(
    dtype, rounding, expected, tiny_deepseek, adapter, tmp_path
):
    merge(tiny_deepseek, adapter, tmp_path / "out", dtype, rounding)
    assert digest(tmp_path / "out") == expected


def test_the_export_of_a_bf16_base_keeps_its_bytes(tiny_deepseek, adapter, tmp_path):
    cast(tiny_deepseek, tmp_path / "bf16")
    merge(tmp_path / "bf16", adapter, tmp_path / "out", "fp8")
    assert digest(tmp_path / "out") == "79b0e91390ef9c9023f0ba73e29dfe87"
