"""Generation jobs, as the workflow would hand them over."""

from snaketune.config.evaluation import EvalConfig
from snaketune.evaluate.generation import gather, generate
from snaketune.evaluate.records import REPLIES, Reply, read_records
from snaketune.job import Job


def generation_job(folder, model, problems, config, seed=0, gpus=0, part=0, parts=1):
    config = EvalConfig.model_validate({"sets": ["any"]} | config)
    settings = config.generation_settings(seed) | {"precision": "fp32", "trust_remote_code": False}
    options = config.generation_options() | {"device": "cpu", "gpus": gpus}
    (folder / "state").mkdir(parents=True, exist_ok=True)
    inputs = {"model": model, "problems": problems}
    return Job(inputs, settings, options, folder / "output", folder / "state", 1, part, parts)


def finished(job):
    generate(job)
    gather(job)
    return read_records(job.output / REPLIES, Reply)
