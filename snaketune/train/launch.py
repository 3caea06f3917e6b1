"""Run a training job: in this process for one rank, and under torchrun for more."""

from snaketune.cluster.launch import launch_ranks
from snaketune.job import Job
from snaketune.train.spec import Spec


def launch_training(job: Job) -> None:
    spec = Spec.from_job(job)
    spec.logs.mkdir(parents=True, exist_ok=True)
    # FSDP, which does the offloading, needs a process group even for one rank.
    if (
        spec.nodes * spec.ranks_per_node == 1
        and spec.engine == "torch"
        and not spec.offload_parameters
    ):
        from snaketune.train.rank import train

        train(spec, alone=True)
        return
    job_file = job.state / "job.json"
    job.write(job_file)
    program = ["-m", "snaketune.train.worker", str(job_file)]
    launch_ranks(program, spec.nodes, spec.ranks_per_node, spec.cores, spec.logs, spec.packages)
