"""Random shapes, block sizes and shard splits, against plain torch."""

import json
import shutil
import tempfile
from contextlib import contextmanager
from pathlib import Path
from unittest.mock import patch

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from weights import folders
from weights.folders import load, same_bits

from snaketune.weights.cast import cast
from snaketune.weights.checkpoint import Checkpoint
from snaketune.weights.merge import merge
from snaketune.weights.tensors import kernels, tensor_file, weight
from snaketune.weights.writing import shards

seeded = settings(max_examples=60, derandomize=True, deadline=None, database=None)
sides = st.integers(1, 300) | st.sampled_from([127, 128, 129, 192, 256])
block_sides = st.integers(1, 140) | st.sampled_from([1, 32, 128])


@st.composite
def models(draw, stacks=((), (), (3,))):
    """Tensors, the same spread over shards, their block size, and limits that cut them finely."""
    torch.manual_seed(draw(st.integers(0, 1000)))
    block = draw(st.tuples(block_sides, block_sides))
    scale_dtype = draw(st.sampled_from([torch.float32, torch.bfloat16, torch.float8_e8m0fnu]))
    tensors = {"norm": torch.randn(draw(sides)).bfloat16(), "steps": torch.tensor(7)}
    for number in range(draw(st.integers(1, 3))):
        shape = (*draw(st.sampled_from(stacks)), draw(sides), draw(sides))
        # Magnitudes that differ by row and column show a scale that is applied to the wrong block.
        values = torch.randn(shape) * torch.randn(shape[-2], 1).exp() * torch.randn(shape[-1]).exp()
        pair = folders.quantise(values, block, scale_dtype)
        tensors[f"p{number}.weight"], tensors[f"p{number}.weight_scale_inv"] = pair
    files = {}
    for name, tensor in tensors.items():
        files.setdefault(draw(st.integers(0, 3)), {})[name] = tensor
    limits = [draw(st.sampled_from([500, 5000, 1 << 20])) for _ in range(3)]
    return tensors, list(files.values()), block, limits


@contextmanager
def scratch(limits):
    with (
        patch.object(tensor_file, "VALUES_PER_STRIP", limits[0]),
        patch.object(weight, "VALUES_PER_TILE", limits[1]),
        patch.object(shards, "SMALLEST_SPLIT_BYTES", limits[2]),
        tempfile.TemporaryDirectory() as folder,
    ):
        yield Path(folder)


def values_of(tensors, name, block):
    scale = tensors.get(f"{name}_scale_inv")
    return tensors[name] if scale is None else folders.dequantise(tensors[name], scale, block)


@seeded
@given(models(), st.integers(-300, 300), st.integers(-300, 300))
def test_the_cast_and_any_slice_of_it_equal_plain_torch(model, start, stop):
    tensors, files, block, limits = model
    with scratch(limits) as folder:
        base = folders.write_model(folder / "in", files, folders.block_config(block))
        cast(base, folder / "out")
        written, reader = load(folder / "out"), Checkpoint(base)
        assert set(written) == set(reader.names) == set(Checkpoint(folder / "out").names)
        for name in (name for name in tensors if "scale" not in name):
            expected = values_of(tensors, name, block)
            expected = expected.bfloat16() if "weight" in name else expected
            assert same_bits(written[name], expected) and same_bits(reader.read(name), expected)
            if expected.dim():
                assert same_bits(reader.read(name, slice(start, stop)), expected[start:stop])


@seeded
@given(models(stacks=[()]), st.sampled_from(["bf16", "fp8"]), st.sampled_from([1e-3, 1, 100]))
def test_merged_values_lie_within_one_step_however_the_base_is_split(model, dtype, size):
    tensors, files, block, limits = model
    factors = folders.lora("p0", tensors["p0.weight"].shape, size)
    with scratch(limits) as folder:
        adapter = folders.write_adapter(folder / "adapter", factors)
        for name, layout in [("split", files), ("single", tensors)]:
            base = folders.write_model(folder / name, layout, folders.block_config(block))
            merge(base, adapter, folder / f"{name}-merged", dtype)
        written, other = load(folder / "split-merged"), load(folder / "single-merged")
        assert written.keys() == other.keys()
        assert all(same_bits(written[name], other[name]) for name in written)
        Checkpoint(folder / "split-merged")

        before = values_of(tensors, "p0.weight", block)
        before = before.bfloat16() if dtype == "bf16" else before
        wanted = before + folders.delta(factors, "p0")
        step = wanted.abs() / (128 if dtype == "bf16" else 8)
        if dtype == "fp8":
            step += folders.spread(written["p0.weight_scale_inv"], wanted.shape, block) * 2**-9
        error = (values_of(written, "p0.weight", block) - wanted).abs()
        assert torch.all(error <= step + 1e-6 * (size + before.abs()))


@pytest.mark.skipif(not shutil.which("cc"), reason="no C compiler")
@seeded
@given(models(stacks=[()]), st.sampled_from(["bf16", "fp8"]), st.sampled_from([0, 1e-3, 100]))
def test_the_compiled_kernels_and_numpy_write_the_same_bytes(model, dtype, size):
    assert kernels.library()
    tensors, files, block, limits = model
    factors = folders.lora("p0", tensors["p0.weight"].shape, size)
    with scratch(limits) as folder:
        base = folders.write_model(folder / "base", files, folders.block_config(block))
        adapter = folders.write_adapter(folder / "adapter", factors)
        merge(base, adapter, folder / "c", dtype)
        with patch.object(kernels, "library", lambda: None):
            merge(base, adapter, folder / "numpy", dtype)
        compiled, plain = folders.contents(folder / "c"), folders.contents(folder / "numpy")
        stats = [json.loads(each.pop("merge_stats.json"))["total"] for each in (compiled, plain)]
        assert compiled == plain and stats[0] == pytest.approx(stats[1], rel=1e-4, abs=2e-4)
