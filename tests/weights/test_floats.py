import numpy as np
import pytest
import torch

from snaketune.weights.tensors import floats

TORCH = {"F8_E4M3": torch.float8_e4m3fn, "BF16": torch.bfloat16, "F16": torch.float16}


def every_value(dtype):
    width = TORCH[dtype].itemsize
    bits = np.arange(256**width).astype(f"u{width}")
    return bits, torch.from_numpy(bits).view(TORCH[dtype]).float().numpy()


@pytest.mark.parametrize("dtype", TORCH)
def test_every_code_widens_as_in_torch_and_only_nan_is_nan(dtype):
    bits, values = every_value(dtype)
    numbers = ~np.isnan(values)
    assert floats.to_float32(bits[numbers], dtype).tobytes() == values[numbers].tobytes()
    assert not floats.has_nan(bits[numbers], dtype)
    assert all(floats.has_nan(np.array([0, code], bits.dtype), dtype) for code in bits[~numbers])


@pytest.mark.parametrize("scale", [0, 1e-42, 1e-30, 3e-4, 1 + 2**-8, 255.9, 256, 1e30])
def test_scaling_is_one_float32_multiplication(scale):
    codes, values = every_value("F8_E4M3")
    numbers, scale = ~np.isnan(values), np.float32(scale)
    assert floats.scaled_fp8(codes[numbers], scale).tobytes() == (values[numbers] * scale).tobytes()


@pytest.mark.parametrize("dtype", TORCH)
def test_nearest_rounds_as_torch_does_with_ties_and_subnormals(dtype):
    _, values = every_value(dtype)
    steps = np.unique(values[np.isfinite(values)]).astype(np.float64)
    between = [steps[:-1] + share * np.diff(steps) for share in (0, 0.3, 0.5, 0.51)]
    values = np.concatenate(between).astype(np.float32)
    expected = torch.from_numpy(values).to(TORCH[dtype]).view(torch.uint8).numpy()
    assert floats.narrow(values, dtype).tobytes() == expected.tobytes()


@pytest.mark.parametrize("dtype", TORCH)
@pytest.mark.parametrize("value", [1.0, -1.0003, 0.999, 3e-3, -2e-6, 447.0])
def test_stochastic_rounding_averages_to_the_value_over_all_random_bits(dtype, value):
    values = np.full(1 << 16, value, np.float32)
    bits = floats.narrow(values.copy(), dtype, np.arange(1 << 16).astype(np.uint16))
    rounded = floats.to_float32(bits, dtype).astype(np.float64)
    assert int(bits.max()) - int(bits.min()) <= 1
    assert abs(rounded.mean() - values[0]) <= max(np.ptp(rounded) / 2**16, 1e-12)
