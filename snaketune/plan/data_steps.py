"""The steps that turn data sets into training samples and evaluation problems."""

from snaketune.config.schema import Config
from snaketune.plan.graph import Graph
from snaketune.plan.sources import Model, Sources
from snaketune.store.step import Step

PREPARE_VERSION = 1
PROBLEMS_VERSION = 1


def add_prepare(graph: Graph, config: Config, sources: Sources, model: Model) -> Step:
    settings = config.data.settings() | {
        "max_length": config.train.max_length,
        "trust_remote_code": config.model.trust_remote_code,
    }
    inputs = {"tokenizer": model.tokenizer}
    for name, source in config.data.sources().items():
        split = "validation" if name == "validation" else "train"
        inputs[name] = sources.data(f"data.{name}", source, split)
    return graph.add("prepare", Step("prepare", "prepare", PREPARE_VERSION, settings, inputs))


def add_problems(graph: Graph, config: Config, sources: Sources, model: Model) -> dict[str, Step]:
    """One step for each evaluation set, by the set's name."""
    steps = {}
    for name, source in config.eval.sets.items():
        settings = config.eval.problem_settings(name) | {
            "trust_remote_code": config.model.trust_remote_code
        }
        problems = sources.data(f"eval.sets.{name}", source, "test")
        inputs = {"tokenizer": model.tokenizer, "problems": problems}
        step = Step(graph.name("problems", name), "problems", PROBLEMS_VERSION, settings, inputs)
        steps[name] = graph.add("prepare", step)
    return steps
