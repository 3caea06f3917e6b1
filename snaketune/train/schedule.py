"""Which samples and which learning rate each step has. Both follow from the step's number."""

import math
from functools import lru_cache

import numpy as np
import xxhash
from numpy.typing import NDArray

from snaketune.train.spec import Spec


def seed_for(*parts: object) -> int:
    """A seed that depends on its parts alone, so that no generator's state needs saving."""
    return xxhash.xxh3_64_intdigest("/".join(map(str, parts)).encode()) >> 1


class Schedule:
    """Steps count from 1. An epoch's last step takes the samples that are left."""

    def __init__(self, spec: Spec, sample_count: int) -> None:
        self._spec, self._sample_count = spec, sample_count
        self._steps_per_epoch = math.ceil(sample_count / spec.samples_per_step)
        by_epochs = spec.epochs and math.ceil(round(spec.epochs * self._steps_per_epoch, 6))
        self.steps = int(
            min(filter(None, [by_epochs, spec.max_steps]), default=self._steps_per_epoch)
        )
        default_warmup = math.ceil(3 * self.steps / 100)
        self._warmup = default_warmup if spec.warmup_steps is None else spec.warmup_steps

    def samples(self, step: int) -> list[int]:
        epoch, index = divmod(step - 1, self._steps_per_epoch)
        order = _shuffled(self._sample_count, seed_for(self._spec.seed, "order", epoch))
        size = self._spec.samples_per_step
        return order[index * size : (index + 1) * size].tolist()

    def lr(self, step: int) -> float:
        peak, floor = self._spec.lr, self._spec.final_lr_fraction
        if step <= self._warmup:
            return peak * step / self._warmup
        start = max(1, self._warmup)
        progress = (step - start) / max(1, self.steps - start)
        return peak * (floor + (1 - floor) * (1 + math.cos(math.pi * progress)) / 2)


@lru_cache(maxsize=2)
def _shuffled(count: int, seed: int) -> NDArray[np.intp]:
    # NumPy promises a bit generator's raw stream across versions, but not `permutation`'s.
    return np.argsort(np.random.PCG64(seed).random_raw(count), kind="stable")
