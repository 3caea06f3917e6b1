"""Decide which steps must run for what was asked."""

from collections.abc import Collection
from dataclasses import dataclass

from snaketune.errors import UserError
from snaketune.pipeline.graph import TARGETS, Graph
from snaketune.pipeline.turns import wait_in_turn
from snaketune.stage import Stage
from snaketune.store.plan import Plan
from snaketune.store.survey import Survey

_OF_TRAINING = ("preflight", "train", "merge", "export")


@dataclass(frozen=True)
class Request:
    """What the command line asks for, in rule names."""

    targets: Collection[str] = ()
    redo: Collection[str] = ()
    omit: Collection[str] = ()
    redo_all: bool = False


def schedule(graph: Graph, plan: Plan, request: Request, survey: Survey) -> None:
    """Fill in the plan's goals, what it redoes, and what each step waits for."""
    goals = {goal for name in request.targets or ["all"] for goal in _goals(graph, name)}
    # As in Snakemake, a rule that is redone is a target too.
    goals |= {goal for name in request.redo if name in TARGETS for goal in graph.goals(name)}
    for name in {*request.targets, *request.redo} & set(_OF_TRAINING):
        if not graph.goals(name):
            raise UserError(f"There is no '{name}' to run, because the config has no data.train.")
    if any(graph.steps[product].kind == "generate" for product in graph.ancestors(goals)):
        goals.update(graph.guards)
    omitted = graph.followers(_products(graph, request.omit))
    wanted = graph.ancestors(goals) - omitted
    if omitted:
        goals = wanted - {need for product in wanted for need in graph.steps[product].needs}
    redo = wanted if request.redo_all else wanted & graph.followers(_products(graph, request.redo))
    redo = redo | {product for product in wanted if not graph.steps[product].reusable}

    running = redo | {goal for goal in goals if not survey.is_valid(goal)}
    while True:
        needs = {need for product in running for need in graph.steps[product].needs}
        # These may come out with other bytes, so their followers must look again.
        uncertain = [product for product in running if not graph.steps[product].repeatable]
        more = {need for need in needs if not survey.is_valid(need)}
        more |= graph.followers(uncertain) & wanted
        if more <= running:
            break
        running |= more

    if refused := running & graph.refused.keys():
        raise graph.refused[min(refused)]
    plan.goals, plan.redo = sorted(goals), sorted(redo)
    steps = [step for product, step in graph.steps.items() if product in running]
    checks = {step.product for step in steps if step.stage and Stage.class_of(step).guards_training}
    for step in steps:
        waits = running & {*step.needs, *(checks if step.kind == "train" else ())}
        plan.waits[step.name] = sorted(graph.steps[product].name for product in waits)
    wait_in_turn(plan)


def _goals(graph: Graph, rule: str) -> list[str]:
    return graph.goals(rule) if rule in (*TARGETS, "all") else sorted(_products(graph, [rule]))


def _products(graph: Graph, rules: Collection[str]) -> set[str]:
    """The products of stage targets, or of working rules, which come as `kind:KIND`."""
    found: set[str] = set()
    for rule in rules:
        if rule in TARGETS:
            found.update(graph.members[rule], graph.skipped.get(rule, ()))
        else:
            kind = rule.removeprefix("kind:")
            found.update(product for product, step in graph.steps.items() if step.kind == kind)
    return found
