"""One merged weight that is not fp8."""

from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from snaketune.errors import UserError
from snaketune.weights.lora.update import Tile, Update
from snaketune.weights.merging import survival
from snaketune.weights.merging.rounding import Rounding
from snaketune.weights.merging.survival import Tally
from snaketune.weights.tensors import floats, kernels
from snaketune.weights.tensors.tensor_file import Spec
from snaketune.weights.tensors.weight import Weight
from snaketune.weights.writing.shards import CastWeight, OutputTensor

FP16_MAX = 65504


class Merged(NamedTuple):
    """A weight with its update, in the dtype that the cast gives it."""

    spec: Spec
    base: Weight
    update: Update
    rounding: Rounding

    def chunks(self, tally: Tally) -> Iterator[np.ndarray]:
        draw = self.rounding.random_bits(self.spec.name)
        for tile in self.update.tiles(self.base.cast_strips()):
            random = draw(tile.base.shape)
            usual = self.spec.dtype == "BF16" and tile.saved is None
            if usual and random is not None and kernels.library():
                bits, terms = kernels.merge_bf16(tile.base, tile.delta, random)
            else:
                bits, terms = self._merge(tile, random)
            tally.add(self.spec.name, terms)
            yield bits

    def _merge(self, tile: Tile, random: np.ndarray | None) -> tuple[np.ndarray, list[float]]:
        name, dtype, _ = self.spec
        base = floats.to_float32(tile.base, dtype)
        values = (base if tile.saved is None else tile.saved) + tile.delta
        if dtype == "F16" and np.abs(values).max() > FP16_MAX:
            raise UserError(f"The merged {name} is too large for fp16. Use a bf16 base.")
        bits = floats.narrow(values, dtype, random)
        change = floats.to_float32(bits, dtype)
        change -= base
        return bits, survival.terms(tile.update(base), change)


def merged(name: str, weight: Weight, update: Update | None, rounding: Rounding) -> OutputTensor:
    cast = CastWeight.of(name, weight)
    return Merged(cast.spec, weight, update, rounding) if update else cast
