"""The steps that score the base and the tuned model, and report on them."""

from typing import Any

from snaketune.config.schema import Config
from snaketune.plan.graph import Graph
from snaketune.store.step import Input, Step

GENERATE_VERSION = 1
GRADE_VERSION = 1
VALIDATE_VERSION = 1
COMPARE_VERSION = 1
REPORT_VERSION = 1


def add_evaluation(
    graph: Graph, config: Config, base: Input, problems: dict[str, Step], run: dict[str, Step]
) -> Step:
    """Score both models. `run` holds the steps `prepare`, `overlap`, `train` and `merge`."""
    inputs: dict[str, Input] = {name: step.output() for name, step in run.items()}
    for role, model in {"base": base, "tuned": run["merge"].output()}.items():
        for name, step in problems.items():
            inputs[f"{role}/{name}"] = _add_scoring(graph, config, (role, name), model, step)
    inputs |= {f"problems/{name}": step.output() for name, step in problems.items()}
    # A model that needs a server does not fit the one device that measures this loss.
    if config.eval.backend == "transformers":
        inputs["held_out"] = _add_held_out_loss(graph, config, run)
    compare = graph.add("evaluate", Step("compare", "compare", COMPARE_VERSION, {}, inputs))
    graph.link("metrics.json", compare, "metrics.json")
    return compare


def add_report(graph: Graph, config: Config, compare: Step, shown_config: dict[str, Any]) -> None:
    settings = {"name": config.name, "model": config.model.source, "config": shown_config}
    inputs: dict[str, Input] = {"compare": compare.output()}
    report = graph.add("report", Step("report", "report", REPORT_VERSION, settings, inputs))
    graph.link("report.html", report, "report.html")


def _add_scoring(
    graph: Graph, config: Config, label: tuple[str, str], model: Input, problems: Step
) -> Input:
    generate = Step(
        graph.name("generate", *label),
        "generate",
        GENERATE_VERSION,
        config.eval.generation_settings(config.seed, label[0]) | _model_settings(config),
        {"model": model, "problems": problems.output()},
        config.eval.generation_options() | _device_options(config),
        parts=config.cluster.stages.generate.jobs,
        repeatable=False,
    )
    inputs: dict[str, Input] = {
        "replies": graph.add("evaluate", generate).output(),
        "problems": problems.output(),
    }
    settings = config.eval.grading_settings()
    grade = Step(graph.name("grade", *label), "grade", GRADE_VERSION, settings, inputs)
    return graph.add("evaluate", grade).output()


def _add_held_out_loss(graph: Graph, config: Config, run: dict[str, Step]) -> Input:
    step = Step(
        "validate",
        "validate",
        VALIDATE_VERSION,
        _model_settings(config),
        {"model": run["merge"].output(), "samples": run["prepare"].output("validation")},
        _device_options(config),
        repeatable=False,
    )
    return graph.add("evaluate", step).output()


def _model_settings(config: Config) -> dict[str, Any]:
    return {
        "precision": config.resolved_precision,
        "trust_remote_code": config.model.trust_remote_code,
    }


def _device_options(config: Config) -> dict[str, Any]:
    cluster = config.cluster
    return {"device": cluster.device_for("generate"), "gpus": cluster.gpus_for("generate")}
