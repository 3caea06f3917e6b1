"""Generation jobs, as the workflow would hand them over."""

from dataclasses import replace
from typing import NamedTuple

from snaketune.config.evaluation import EvalConfig
from snaketune.evaluate.records import REPLIES, Reply, read_records
from snaketune.evaluate.stages import Generate
from snaketune.job import Job
from snaketune.store.step import Local


class Generation(NamedTuple):
    stage: Generate
    job: Job

    def run(self, **job):
        self.stage.run(replace(self.job, **job))

    def but(self, parts=1, **fields):
        return Generation(self.stage.model_copy(update=fields), replace(self.job, parts=parts))

    @property
    def state(self):
        return self.job.state


def generate_stage(model, problems, config):
    settings = EvalConfig.model_validate({"sets": ["any"]} | config)
    inputs = {"model": Local(model, ""), "problems": Local(problems, "")}
    on_the_cpu = {"precision": "fp32", "trust_remote_code": False, "device": "cpu", "gpus": 0}
    return Generate(
        **inputs, **on_the_cpu, settings=settings, endpoint=settings.server.base, seed=0
    )


def generation_job(folder, model, problems, config):
    (folder / "state").mkdir(parents=True, exist_ok=True)
    job = Job({}, folder / "output", folder / "state")
    return Generation(generate_stage(model, problems, config), job)


def finished(generation):
    generation.run()
    generation.stage.finish(generation.job)
    return read_records(generation.job.output / REPLIES, Reply)
