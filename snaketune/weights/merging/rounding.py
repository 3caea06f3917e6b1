"""The random bits of stochastic rounding, which lets updates far below one step survive."""

import math
from collections.abc import Callable
from typing import NamedTuple

import numpy as np
import xxhash


class Rounding(NamedTuple):
    mode: str
    seed: int = 0

    def random_bits(self, name: str) -> Callable[[tuple[int, ...]], np.ndarray | None]:
        """Draws 16 bits for each of a tensor's next values, or None when rounding to nearest.

        They depend on the seed and the name alone, not on who writes the tensor.
        """
        generator = np.random.SFC64(xxhash.xxh3_128_intdigest(f"{self.seed}:{name}".encode()))

        def draw(shape: tuple[int, ...]) -> np.ndarray | None:
            if self.mode == "nearest":
                return None
            # Raw bits are the only stream that numpy promises to keep the same across releases.
            count = math.prod(shape)
            return generator.random_raw(math.ceil(count / 4)).view(np.uint16)[:count].reshape(shape)

        return draw
