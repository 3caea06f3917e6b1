"""Jobs that another Snakemake process submitted, dead or alive, for a product that we need too.

A job is named after its product and its store, so Slurm's queue is the only record there is.
"""

from collections.abc import Collection

from snaketune.cluster import slurm
from snaketune.files import hash_json
from snaketune.store.plan import Plan
from snaketune.store.product import Product
from snaketune.store.survey import Survey


def job_name(product: Product, prefix: str = "") -> str:
    name = f"{product.name}-{hash_json(str(product.store.resolve()))[:6]}"
    return f"{prefix}_{name}" if prefix else name


def others_jobs(name: str, ours: Collection[str]) -> list[str]:
    return [status.job for status in slurm.living(f"--name={name}") if status.job not in ours]


def is_built(plan: Plan, product: Product) -> bool:
    """Whether the jobs that we waited for made what this plan asks for."""
    is_redo_owed = product.name in plan.redo and not (product.stamp() or {}).get("redone_by")
    return not is_redo_owed and Survey(plan).is_valid(product.name)
