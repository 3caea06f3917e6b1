"""For the few jobs that need more of a product than its output."""

from snaketune.job import Job
from snaketune.store.product import Product


def product_named(job: Job, name: str) -> Product:
    """A product in the store that the job writes to."""
    return Product(job.output.parents[1], name)


def product_behind(job: Job, input_name: str) -> Product:
    return product_named(job, job.inputs[input_name].relative_to(job.output.parents[1]).parts[0])
