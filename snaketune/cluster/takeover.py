"""What to do about jobs that an earlier Snakemake process left running."""

from snaketune.store.plan import Plan


def await_living_jobs(plan: Plan, on_slurm: bool) -> None:
    """Called before the store is surveyed, and never in a dry run."""
