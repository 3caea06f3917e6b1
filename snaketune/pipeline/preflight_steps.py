"""The step behind the `preflight` target."""

from typing import Any

from snaketune.config.schema import Config
from snaketune.files import hash_json
from snaketune.pipeline.graph import Graph
from snaketune.store.step import Step

PREFLIGHT_VERSION = 1


def add_preflight(graph: Graph, config: Config, train: Step) -> None:
    """Checks the allocation that `train` would get. The schedule redoes it whenever it is asked."""
    options = options_for(config)
    # Here the allocation is what changes the result, so that two clusters' checks never meet.
    resources = config.cluster.stage("train").model_dump(mode="json", exclude_none=True)
    # These belong to the site, and settings go into a manifest that a shared store shows to others.
    private = ("environment", "setup")
    resources |= {key: hash_json(resources[key]) for key in private if resources.get(key)}
    settings = {"engine": config.train.engine, "resources": resources, **options}
    name, tools = graph.name("preflight"), dict(train.tools)
    graph.add(
        "preflight",
        Step(name, "preflight", PREFLIGHT_VERSION, settings, {}, options, tools, reusable=False),
    )


def options_for(config: Config) -> dict[str, Any]:
    cluster = config.cluster
    return {
        "device": cluster.device_for("train"),
        "nodes": cluster.nodes,
        "ranks_per_node": cluster.ranks,
        # Asked for by name, it is never skipped and its faults are never mere warnings.
        "oversight": cluster.oversight() | {"preflight": "enforce"},
    }
