"""Model families, one file each. Other causal models train whole, without expert parallelism."""

import importlib
import pkgutil

from snaketune.models.families.family import Family

FAMILIES: dict[str, Family] = {
    model_type: family
    for found in pkgutil.iter_modules(__path__)
    for family in vars(importlib.import_module(f"{__name__}.{found.name}")).values()
    if isinstance(family, Family)
    for model_type in family.model_types
}
