"""The whole pipeline: which steps a config has, and how they feed each other."""

import os
import time
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from snaketune.config.schema import Config
from snaketune.errors import UserError
from snaketune.pipeline.data_steps import add_overlap, add_prepare, add_problems
from snaketune.pipeline.evaluation_steps import add_evaluation
from snaketune.pipeline.graph import Graph
from snaketune.pipeline.image_steps import add_images
from snaketune.pipeline.layout import check_layout
from snaketune.pipeline.preflight_steps import add_preflight
from snaketune.pipeline.report_steps import add_cards, add_report
from snaketune.pipeline.sources import Model, Sources
from snaketune.pipeline.train_steps import add_train, resolve_lora
from snaketune.pipeline.weight_steps import add_cast, add_merges
from snaketune.store.plan import Plan
from snaketune.store.step import Made


@dataclass(frozen=True)
class Pipeline:
    graph: Graph
    plan: Plan
    runs: dict[str, "Pipeline"] = field(default_factory=dict)
    """In a sweep, each run as it would be on its own, by label."""
    model: Model | None = None
    """Of a single run."""


def build_pipeline(config: Config, envs: Path) -> Pipeline:
    store = Path(config.store).expanduser().absolute()
    if store.exists() and not store.is_dir():
        raise UserError(f"store: {store} is a file. Name a folder.")
    graph = Graph()
    sources = Sources(graph, store)

    model = sources.model(config.model)
    check_layout(config, model.config)
    bf16 = add_cast(graph, config, model)
    prepare = add_prepare(graph, config, sources, model)
    problems = add_problems(graph, config, sources, model)
    train = add_train(graph, config, store, envs, model, bf16, prepare)
    merge = add_merges(graph, config, model, train)
    # Like is scored against like: an fp8 export against the fp8 original.
    base = model.weights if config.merge.dtype == "fp8" else bf16
    overlap = add_overlap(graph, config, sources, model, train, store)
    run = {"prepare": prepare, "overlap": overlap, "train": train, "merge": merge}
    compare = add_evaluation(graph, config, base, problems, run)
    add_preflight(graph, config, train)
    add_images(graph, config, store, envs.parent)
    resolved = _resolved(config, model, sources)
    add_report(graph, resolved, compare)
    add_cards(graph, resolved, compare)

    if not model.is_fp8:
        _pass_through_cast(graph, model)
    run_id = f"{time.strftime('%Y%m%d-%H%M%S')}-{os.urandom(3).hex()}"
    plan = Plan(run_id, store, resolved, graph.steps, graph.links, graph.with_cards)
    return Pipeline(graph, plan, model=model)


def _pass_through_cast(graph: Graph, model: Model) -> None:
    """With nothing to cast, the target still fetches the model, and a redo still reaches on."""
    readers = (step for step in graph.steps.values() if step.inputs.get("model") == model.weights)
    graph.skipped["cast"] += [step.product for step in readers]
    if isinstance(model.weights, Made):
        graph.stand_ins["cast"] = [model.weights.product]


def _resolved(config: Config, model: Model, sources: Sources) -> dict[str, Any]:
    """The config that repeats this run anywhere: defaults filled in, revisions pinned."""

    def pin_data(value: Any) -> Any:
        if isinstance(value, list):
            return [pin_data(item) for item in value]
        if not isinstance(value, dict):
            return value
        if isinstance(value.get("source"), str):
            commit = sources.data_commits.get((value["source"], value.get("revision")))
            return value | ({"revision": commit} if commit else {})
        return {key: pin_data(item) for key, item in value.items()}

    filled = {"precision": config.resolved_precision, "lora": resolve_lora(config)}
    resolved = config.model_copy(update=filled).model_dump(mode="json", exclude_none=True)
    if model.commit:
        resolved["model"]["revision"] = model.commit
    return resolved | {section: pin_data(resolved[section]) for section in ("data", "eval")}
