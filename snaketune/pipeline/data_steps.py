"""The steps that turn data sets into training samples and evaluation problems."""

from pathlib import Path
from typing import Any

from snaketune.config.data import DataSource
from snaketune.config.schema import Config
from snaketune.pipeline.graph import Graph
from snaketune.pipeline.lineage import earlier_samples
from snaketune.pipeline.sources import Model, Sources
from snaketune.store.local import describe_local
from snaketune.store.step import Input, Local, Step

PREPARE_VERSION = 1
PROBLEMS_VERSION = 1
OVERLAP_VERSION = 1
PREPARE_REVISION = 2
PROBLEMS_REVISION = 2
OVERLAP_REVISION = 2


def add_prepare(graph: Graph, config: Config, sources: Sources, model: Model) -> Step:
    settings = config.data.settings() | {
        "max_length": config.train.max_length,
        "trust_remote_code": config.model.trust_remote_code,
    }
    inputs = {"tokenizer": model.tokenizer} | _data_inputs(config.data.sources(), sources)
    # Only then does training depend on the evaluation sets.
    if config.data.overlap == "drop":
        settings["sets"] = _set_settings(config)
        inputs |= _set_inputs(config, sources)
    step = Step("prepare", "prepare", PREPARE_VERSION, settings, inputs, revision=PREPARE_REVISION)
    return graph.add("prepare", step)


def add_problems(graph: Graph, config: Config, sources: Sources, model: Model) -> dict[str, Step]:
    """One step for each evaluation set, by the set's name."""
    steps, sets = {}, _set_inputs(config, sources)
    for name in config.eval.sets:
        settings = config.eval.problem_settings(name) | config.data.chat_settings()
        settings["trust_remote_code"] = config.model.trust_remote_code
        inputs = {"tokenizer": model.tokenizer, "problems": sets[f"sets/{name}"]}
        step = Step(
            graph.name("problems", name),
            "problems",
            PROBLEMS_VERSION,
            settings,
            inputs,
            revision=PROBLEMS_REVISION,
        )
        steps[name] = graph.add("prepare", step)
    return steps


def add_overlap(
    graph: Graph, config: Config, sources: Sources, model: Model, train: Step, store: Path
) -> Step:
    """Look for evaluation problems in all that the model is trained on. Scores depend on it."""
    training = config.data.training_sources()
    readings = [{"name": name} | source.reading() for name, source in training.items()]
    settings: dict[str, Any] = {
        "sources": [{k: v for k, v in each.items() if k != "weight"} for each in readings],
        "sets": _set_settings(config),
    }
    inputs = _data_inputs(training, sources) | _set_inputs(config, sources)
    starts = (model.weights, train.inputs.get("start"))
    folders = [Path(each.path) for each in starts if isinstance(each, Local)]
    for number, samples in enumerate(earlier_samples(folders, store)):
        inputs |= {f"earlier/{number}": describe_local(samples, store), "decoder": model.tokenizer}
        settings["trust_remote_code"] = config.model.trust_remote_code
    step = Step("overlap", "overlap", OVERLAP_VERSION, settings, inputs, revision=OVERLAP_REVISION)
    return graph.add("prepare", step)


def _data_inputs(named: dict[str, DataSource], sources: Sources) -> dict[str, Input]:
    return {
        name: sources.data(
            f"data.{name}", source, "validation" if name == "validation" else "train"
        )
        for name, source in named.items()
    }


def _set_inputs(config: Config, sources: Sources) -> dict[str, Input]:
    return {
        f"sets/{name}": sources.data(f"eval.sets.{name}", source, "test")
        for name, source in config.eval.sets.items()
    }


def _set_settings(config: Config) -> list[dict[str, Any]]:
    names = sorted(config.eval.sets)
    return [{"name": name} | config.eval.problem_settings(name)["source"] for name in names]
