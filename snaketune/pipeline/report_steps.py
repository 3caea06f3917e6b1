"""The steps that tell how a run went: its report and its model cards."""

from typing import Any

from snaketune.config.schema import Config
from snaketune.pipeline.graph import Graph
from snaketune.store.step import Input, Step

REPORT_VERSION = 2
CARD_VERSION = 1
REPORT_REVISION = 2
CARD_REVISION = 2
_LAYOUT = ("nodes", "gpus_per_node", "ranks_per_node", "device", "runtime", "network")


def add_report(graph: Graph, resolved: dict[str, Any], compare: Step) -> None:
    """Called once all that the report gives times for is in the graph."""
    inputs: dict[str, Input] = {"compare": compare.output(), "train": compare.inputs["train"]}
    for name, source in compare.inputs.items():
        if name.startswith(("problems/", "base/", "tuned/")):
            inputs[name] = source
        if name.startswith(("base/", "tuned/")):
            inputs[f"replies/{name}"] = graph.maker(source).inputs["replies"]
    timed = graph.ancestors([compare.product])
    options = {
        "config": _shown(resolved),
        "products": {step.name: key for key, step in graph.steps.items() if key in timed},
    }
    step = Step(
        "report",
        "report",
        REPORT_VERSION,
        _departures(resolved),
        inputs,
        options,
        revision=REPORT_REVISION,
    )
    graph.link("report.html", graph.add("report", step), "report.html")


def add_cards(graph: Graph, resolved: dict[str, Any], compare: Step) -> None:
    """The adapter and the merged model again, each with a card. No other step reads these."""
    inputs = {
        "compare": compare.output(),
        "adapter": graph.maker(compare.inputs["train"]).output("adapter"),
        "merged": compare.inputs["merge"],
    }
    options = {"config": _shown(resolved)}
    step = Step(
        "card", "card", CARD_VERSION, _departures(resolved), inputs, options, revision=CARD_REVISION
    )
    graph.add("report", step)
    graph.with_cards = {folder: (step.product, folder) for folder in ("adapter", "merged")}
    if graph.links["export"] == graph.links["merged"]:
        graph.with_cards["export"] = graph.with_cards["merged"]


def _shown(resolved: dict[str, Any]) -> dict[str, Any]:
    """Without what belongs to the site, such as accounts and set-up lines: pages get passed on."""
    cluster = _portable(resolved["cluster"], _LAYOUT)
    stages = resolved["cluster"].get("stages", {})
    if own := {name: kept for name in stages if (kept := _portable(stages[name], ("gpus",)))}:
        cluster["stages"] = own
    return {key: value for key, value in resolved.items() if key != "store"} | {"cluster": cluster}


def _portable(section: dict[str, Any], keys: tuple[str, ...]) -> dict[str, Any]:
    """These keys, and the image without the registry that it is pushed to."""
    kept = {key: value for key, value in section.items() if key in keys}
    if image := section.get("image"):
        source, args = image["source"], image.get("args")
        kept["image"] = {"source": source, "args": args} if args else source
    return kept


def _departures(resolved: dict[str, Any]) -> dict[str, Any]:
    """What the pages are keyed by. Defaults are left out, so a key added later reruns nothing."""
    config = Config.model_validate(resolved | {"cluster": {}})
    speed_only: dict[str, Any] = {"store": True, "train": set(config.train.options())}
    departures = config.model_dump(mode="json", exclude=speed_only, exclude_defaults=True)
    return {key: value for key, value in departures.items() if value != {}}
