"""One merged weight that is not fp8."""

from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from snaketune.errors import UserError
from snaketune.weights import floats
from snaketune.weights.cast import Cast
from snaketune.weights.rounding import Rounding
from snaketune.weights.shards import Source
from snaketune.weights.survival import Tally
from snaketune.weights.tensor_file import Spec
from snaketune.weights.update import Update
from snaketune.weights.weight import Weight

FP16_MAX = 65504


class Merged(NamedTuple):
    """A weight with its update, in the dtype that the cast gives it."""

    spec: Spec
    base: Weight
    update: Update
    rounding: Rounding

    def chunks(self, tally: Tally) -> Iterator[np.ndarray]:
        name, dtype, _ = self.spec
        rounded = self.rounding.for_tensor(name, dtype)
        for tile in self.update.tiles(self.base.cast_strips()):
            base = floats.to_float32(tile.base, dtype)
            values = (base if tile.saved is None else tile.saved) + tile.delta
            if dtype == "F16" and np.abs(values).max() > FP16_MAX:
                raise UserError(f"The merged {name} is too large for fp16. Use a bf16 base.")
            bits = rounded(values)
            change = floats.to_float32(bits, dtype)
            change -= base
            tally.add(name, tile.update(base), change)
            yield bits


def merged(name: str, weight: Weight, update: Update | None, rounding: Rounding) -> Source:
    cast = Cast.of(name, weight)
    return Merged(cast.spec, weight, update, rounding) if update else cast
