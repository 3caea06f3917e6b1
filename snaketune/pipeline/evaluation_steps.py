"""The steps that score the base and the tuned model, and the listed checkpoints."""

from dataclasses import replace
from pathlib import Path
from typing import Any

from snaketune.config.schema import Config
from snaketune.evaluate.records import PROMPTS, grader_versions
from snaketune.pipeline.graph import Graph
from snaketune.store.plan import Plan
from snaketune.store.product import Product
from snaketune.store.step import Input, Local, Step
from snaketune.weights.formats import ADAPTER_CONFIG
from snaketune.weights.lora.kept_checkpoint import find_checkpoint

GENERATE_VERSION = 1
GRADE_VERSION = 1
VALIDATE_VERSION = 1
COMPARE_VERSION = 1
CHECKPOINT_VERSION = 1
COMPARE_REVISION = 2


def add_evaluation(
    graph: Graph, config: Config, base: Input, problems: dict[str, Step], run: dict[str, Step]
) -> Step:
    """Score both models. `run` holds the steps `prepare`, `overlap`, `train` and `merge`."""
    inputs: dict[str, Input] = {name: step.output() for name, step in run.items()}
    models = {"base": base, "tuned": run["merge"].output()}
    for number in config.eval.checkpoints:
        models[f"step-{number}"] = _add_checkpoint(graph, number, run)
    for role, model in models.items():
        for name, step in problems.items():
            inputs[f"{role}/{name}"] = _add_scoring(graph, config, (role, name), model, step)
    inputs |= {f"problems/{name}": step.output() for name, step in problems.items()}
    # A model that needs a server does not fit the one device that measures this loss.
    if config.eval.backend == "transformers":
        inputs["held_out"] = _add_held_out_loss(graph, config, run)
    step = Step("compare", "compare", COMPARE_VERSION, {}, inputs, revision=COMPARE_REVISION)
    compare = graph.add("evaluate", step)
    graph.link("metrics.json", compare, "metrics.json")
    return compare


def check_checkpoints_were_kept(plan: Plan) -> None:
    """Where training is over, a missing checkpoint shows before any job is queued."""
    for step in map(plan.step, plan.waits):
        if step.kind == "checkpoint" and not plan.waits[step.name]:
            find_checkpoint(Product(plan.store, step.parents[0]).state, step.settings["step"])


def _add_checkpoint(graph: Graph, number: int, run: dict[str, Step]) -> Input:
    """A checkpoint, merged as the final adapter is. `-R evaluate` redoes neither step."""
    train, merge, label = run["train"], run["merge"], f"step-{number}"
    train.options.setdefault("scored_steps", []).append(number)
    # Checkpoints are not sealed. The final adapter's digest stands for the run that they are of.
    inputs: dict[str, Input] = {"adapter": train.output("adapter")}
    step = Step(f"checkpoint.{label}", "checkpoint", CHECKPOINT_VERSION, {"step": number}, inputs)
    graph.link(f"adapter-{label}", graph.add(None, step))
    merged = replace(merge, name=f"merge.{label}", inputs=merge.inputs | {"adapter": step.output()})
    return graph.add(None, merged).output()


def _add_scoring(
    graph: Graph, config: Config, label: tuple[str, str], model: Input, problems: Step
) -> Input:
    # Revision 1 applied an adapter that lay beside the weights. Other replies of it are sound.
    had_adapter = isinstance(model, Local) and Path(model.path, ADAPTER_CONFIG).exists()
    generate = Step(
        graph.name("generate", *label),
        "generate",
        GENERATE_VERSION,
        config.eval.generation_settings(config.seed, label[0]) | _model_settings(config),
        {"model": model, "problems": replace(problems.output(), only=PROMPTS)},
        config.eval.generation_options() | _device_options(config),
        parts=config.cluster.stages.generate.jobs,
        repeatable=False,
        # Nothing shows which weights a server holds, if the job did not start it.
        reusable=not config.eval.endpoint(label[0]),
        revision=2 if had_adapter else 1,
    )
    inputs: dict[str, Input] = {
        "replies": graph.add("evaluate", generate).output(),
        "problems": problems.output(),
    }
    settings = config.eval.grading_settings() | {"grader": grader_versions()}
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
