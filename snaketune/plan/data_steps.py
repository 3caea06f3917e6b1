"""The steps that turn data sets into training samples and evaluation problems."""

from typing import Any

from snaketune.config.data import DataSource
from snaketune.config.schema import Config
from snaketune.plan.graph import Graph
from snaketune.plan.sources import Model, Sources
from snaketune.store.step import Input, Step

PREPARE_VERSION = 1
PROBLEMS_VERSION = 1
OVERLAP_VERSION = 1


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
    return graph.add("prepare", Step("prepare", "prepare", PREPARE_VERSION, settings, inputs))


def add_problems(graph: Graph, config: Config, sources: Sources, model: Model) -> dict[str, Step]:
    """One step for each evaluation set, by the set's name."""
    steps, sets = {}, _set_inputs(config, sources)
    for name in config.eval.sets:
        settings = config.eval.problem_settings(name) | config.data.chat_settings()
        settings["trust_remote_code"] = config.model.trust_remote_code
        inputs = {"tokenizer": model.tokenizer, "problems": sets[f"sets/{name}"]}
        step = Step(graph.name("problems", name), "problems", PROBLEMS_VERSION, settings, inputs)
        steps[name] = graph.add("prepare", step)
    return steps


def add_overlap(graph: Graph, config: Config, sources: Sources) -> Step:
    """Look for evaluation problems in the training rows. Only the report depends on it."""
    training = config.data.training_sources()
    readings = [{"name": name} | source.reading() for name, source in training.items()]
    settings = {
        "sources": [{k: v for k, v in each.items() if k != "weight"} for each in readings],
        "sets": _set_settings(config),
    }
    inputs = _data_inputs(training, sources) | _set_inputs(config, sources)
    return graph.add("prepare", Step("overlap", "overlap", OVERLAP_VERSION, settings, inputs))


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
