"""Each step's samples, learning rate, validation and checkpoint. All follow from its number."""

import math
from functools import lru_cache

import numpy as np
import xxhash
from numpy.typing import NDArray

from snaketune.train.stages import TrainJob


def seed_for(*parts: object) -> int:
    """A seed that depends on its parts alone, so that no generator's state needs saving."""
    return xxhash.xxh3_64_intdigest("/".join(map(str, parts)).encode()) >> 1


class Schedule:
    """Steps count from 1. An epoch's last step takes the samples that are left."""

    def __init__(self, job: TrainJob, sample_count: int) -> None:
        self._job, self._sample_count, settings = job, sample_count, job.settings
        self._steps_per_epoch = math.ceil(sample_count / settings.samples_per_step)
        by_epochs = settings.epochs and math.ceil(round(settings.epochs * self._steps_per_epoch, 6))
        limits = [int(limit) for limit in (by_epochs, settings.max_steps) if limit]
        self.steps = min(limits, default=self._steps_per_epoch)
        default_warmup = math.ceil(3 * self.steps / 100)
        self._warmup = default_warmup if settings.warmup_steps is None else settings.warmup_steps
        decay_steps = math.ceil(round(settings.decay_fraction * self.steps, 6))
        stable = {"constant": self.steps, "warmup_stable_decay": self.steps - decay_steps}
        self._last_at_the_peak = stable.get(settings.schedule, 0)

    def samples(self, step: int) -> list[int]:
        epoch, index = divmod(step - 1, self._steps_per_epoch)
        order = _shuffled(self._sample_count, seed_for(self._job.seed, "order", epoch))
        size = self._job.settings.samples_per_step
        return order[index * size : (index + 1) * size].tolist()

    def lr(self, step: int) -> float:
        settings = self._job.settings
        peak, floor = settings.lr, settings.final_lr_fraction
        if step <= self._warmup:
            return peak * step / self._warmup
        start = max(1, self._warmup, self._last_at_the_peak)
        progress = max(0, step - start) / max(1, self.steps - start)
        if settings.schedule == "linear":
            return peak * (floor + (1 - floor) * (1 - progress))
        return peak * (floor + (1 - floor) * (1 + math.cos(math.pi * progress)) / 2)

    def validates(self, step: int) -> bool:
        return self._job.settings.validates(step, self.steps)

    def saves(self, step: int) -> bool:
        every = self._job.settings.checkpoint_every_steps
        may_be_best = self._job.keeps_best and self.validates(step)
        return step % every == 0 or step in (*self._job.scored_steps, self.steps) or may_be_best


@lru_cache(maxsize=2)
def _shuffled(count: int, seed: int) -> NDArray[np.intp]:
    # NumPy promises a bit generator's raw stream across versions, but not `permutation`'s.
    return np.argsort(np.random.PCG64(seed).random_raw(count), kind="stable")
