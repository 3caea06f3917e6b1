"""Rounding merged values, so that updates far below one step of the format survive."""

from typing import NamedTuple

import numpy as np
import xxhash

from snaketune.weights import floats


class Rounding(NamedTuple):
    mode: str
    seed: int = 0

    def for_tensor(self, name: str, dtype: str) -> "Rounder":
        """The random bits depend on the seed and the name alone, not on who writes the tensor."""
        entropy = xxhash.xxh3_128_intdigest(f"{self.seed}:{name}".encode())
        return Rounder(dtype, np.random.SFC64(entropy) if self.mode == "stochastic" else None)


class Rounder(NamedTuple):
    dtype: str
    generator: np.random.BitGenerator | None

    def __call__(self, values: np.ndarray) -> np.ndarray:
        """The bits of the tensor's next values. Overwrites `values`."""
        if self.generator is None or self.dtype == "F32":
            return floats.narrow(values, self.dtype)
        # Raw bits are the only stream that numpy promises to keep the same across releases.
        random = self.generator.random_raw(-(-values.size // 4)).view(np.uint16)
        return floats.narrow(values, self.dtype, random[: values.size].reshape(values.shape))
