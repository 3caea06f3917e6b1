"""The step behind the `preflight` target."""

from snaketune.config.schema import Config
from snaketune.plan.graph import Graph
from snaketune.store.step import Step


def add_preflight(graph: Graph, config: Config, train: Step) -> None:
    """Checks the allocation that `train` would get."""
