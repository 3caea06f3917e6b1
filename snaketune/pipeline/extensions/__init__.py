"""Each module here adds stages to every run, through its `join(graph, config)`."""

from importlib import import_module
from pkgutil import iter_modules

from snaketune.config.schema import Config
from snaketune.pipeline.graph import Graph


def join_all(graph: Graph, config: Config) -> None:
    for module in iter_modules(__path__, f"{__name__}."):
        import_module(module.name).join(graph, config)
