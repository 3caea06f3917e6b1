"""The steps that make container images, and which steps run inside them."""

from pathlib import Path

from snaketune.config.schema import Config
from snaketune.plan.graph import Graph


def add_images(graph: Graph, config: Config, store: Path, root: Path) -> None:
    """Called once a run's other steps are in the graph."""
