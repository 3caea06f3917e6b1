"""Where each step of a config stands, and why it will run."""

import re
import time
from collections.abc import Iterator
from dataclasses import dataclass
from datetime import timedelta
from pathlib import Path
from typing import Any

from snaketune.cluster import slurm
from snaketune.pipeline.build import Pipeline
from snaketune.pipeline.changes import Changes
from snaketune.pipeline.schedule import Request, schedule
from snaketune.store.product import Product
from snaketune.store.step import Step
from snaketune.store.survey import Survey

_PROGRESS = re.compile(r": ([^:\n]+), ([\d:]+ left)$", re.MULTILINE)


@dataclass(frozen=True)
class Status:
    step: str
    state: str
    """cached, running, queued, partial, failed or missing."""
    notes: list[str]
    will_run: bool


def statuses(pipeline: Pipeline, jobs: dict[str, list[slurm.JobStatus]]) -> Iterator[Status]:
    """Of the steps that `all` is made from. `jobs` holds the living Slurm jobs, by product."""
    graph, plan = pipeline.graph, pipeline.plan
    survey, changes = Survey(plan), Changes(plan)
    schedule(graph, plan, Request(), survey)
    wanted = graph.ancestors(plan.goals)
    for name, step in plan.steps.items():
        product, will_run = Product(plan.store, name), step.name in plan.waits
        if not (will_run or name in wanted or product.folder.exists() or name in jobs):
            continue
        state, notes = _state(step, product, survey, jobs.get(name, []))
        if state == "missing" and will_run and not notes:
            notes = changes.of(step)
        elif state == "cached" and not step.reusable:
            notes = ["every run does it afresh"]
        elif state == "cached" and will_run:
            notes = ["runs again if an input is rebuilt with other bytes"]
        elif state not in ("cached", "running", "queued") and not will_run:
            notes.append("not needed now")
        yield Status(step.name, state, notes, will_run)


def _state(
    step: Step, product: Product, survey: Survey, jobs: list[slurm.JobStatus]
) -> tuple[str, list[str]]:
    latest = list({attempt["part"]: attempt for attempt in product.attempts()}.values())
    begun = {attempt["slurm_job"] for attempt in latest}
    queued = [_describe_queued(j) for j in jobs if j.state == "PENDING" or j.job not in begun]
    if running := [attempt for attempt in latest if attempt["outcome"] == "running"]:
        return "running", [_describe_running(step, product, each) for each in running] + queued
    if queued:
        return "queued", queued
    if survey.is_valid(product.name):
        return "cached", []
    if damaged := product.damaged_files():
        return "partial", [f"{_short(damaged[0])} was changed or lost"]
    if survey.is_outdated(product.name):
        return "missing", ["this snaketune corrects it"]
    if product.sealed_as():
        return "missing", ["runs again unless the bytes that it read are the same"]
    if failed := [attempt for attempt in latest if attempt["outcome"] == "failed"]:
        error = str(failed[-1]["error"]).strip().partition("\n")[0]
        return "failed", [error, f"log: {_short(product.log_file(failed[-1]['part']))}"]
    if not product.folder.exists():
        return "missing", []
    if cut := [attempt for attempt in latest if attempt["outcome"] != "done"]:
        return "partial", [_describe_cut(step, product, attempt) for attempt in cut]
    if len(latest) < step.parts:
        return "partial", [f"{len(latest)} of {step.parts} jobs done"]
    return "partial", ["awaits repair"]


def _describe_running(step: Step, product: Product, attempt: dict[str, Any]) -> str:
    job = f"job {attempt['slurm_job']}" if attempt["slurm_job"] else f"pid {attempt['pid']}"
    elapsed = timedelta(seconds=max(0, int(time.time() - attempt["started"])))
    progress = progress_of(product, attempt)
    return ", ".join([f"{_part(step, attempt)}{job} on {attempt['host']} for {elapsed}", *progress])


def _describe_queued(job: slurm.JobStatus) -> str:
    return f"job {job.job}, {f'pending: {job.reason}' if job.state == 'PENDING' else 'starting'}"


def _describe_cut(step: Step, product: Product, attempt: dict[str, Any]) -> str:
    job = f"job {attempt['slurm_job']} " if attempt["slurm_job"] else ""
    said = [f"{_part(step, attempt)}{job}{attempt['outcome']}", *progress_of(product, attempt)[:1]]
    if newest := product.checkpoints.newest():
        said.append(f"resumes after step {newest}")
    return ", ".join(said)


def _part(step: Step, attempt: dict[str, Any]) -> str:
    return f"part {attempt['part'] + 1} of {step.parts}: " if step.parts > 1 else ""


def progress_of(product: Product, attempt: dict[str, Any]) -> list[str]:
    """What is done and the time left, from the last progress line in the job's logs."""
    # Training under torchrun reports through its first rank.
    logs = [product.log_file(attempt["part"]), product.state / "logs/rank-0.log"]
    for log in sorted(filter(Path.exists, logs), key=lambda log: -log.stat().st_mtime):
        with log.open("rb") as file:
            file.seek(max(0, log.stat().st_size - 8192))
            if found := _PROGRESS.findall(file.read().decode(errors="replace")):
                return list(found[-1])
    return []


def _short(path: Path) -> Path:
    return path.relative_to(Path.cwd()) if path.is_relative_to(Path.cwd()) else path
