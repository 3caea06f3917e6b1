"""How frozen weights are held. base.py has the interface; planning reads this file, so no torch."""

from typing import NamedTuple

from snaketune.train.stages import Train


class WeightFormat(NamedTuple):
    weight_class: str
    """A subclass of `FrozenWeight`."""
    bytes_per_value: float


FP8_BLOCKS = WeightFormat("snaketune.train.formats.fp8:Fp8Blocks", 1)
FP8_COMPUTE = WeightFormat("snaketune.train.formats.fp8:Fp8Compute", 1)


def choose_format(stage: Train, is_fp8: bool) -> WeightFormat | None:
    """None leaves them plain parameters in the run's precision, which FSDP and ColossalAI need."""
    settings = stage.settings
    if settings.engine != "torch" or stage.uses_fsdp:
        return None
    if settings.fp8_compute:
        return FP8_COMPUTE
    return FP8_BLOCKS if is_fp8 and settings.frozen_weights != "bf16" else None
