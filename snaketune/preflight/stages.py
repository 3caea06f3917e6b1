"""The stage behind the `preflight` target."""

from typing import Self

from snaketune.cluster.launch import launch_ranks
from snaketune.config.cluster import ClusterConfig
from snaketune.config.supervision import Supervision
from snaketune.files import hash_json, write_json
from snaketune.job import Job
from snaketune.stage import Stage


class DistributedStage(Stage):
    """Work for every rank of training's allocation."""

    resources = "train"
    imports = ("torch", "transformers", "safetensors")

    @property
    def starts_on_host(self) -> bool:
        """The ranks need a leader that has Slurm's commands."""
        return True


class CheckAllocation(DistributedStage):
    """Check the allocation that training would get."""

    kind = target = "preflight"

    allocation: str
    """A hash of its resources, so that two clusters' checks never meet."""
    engine: str
    device: str
    nodes: int
    ranks_per_node: int
    supervision: Supervision

    @classmethod
    def on(cls, cluster: ClusterConfig, engine: str) -> Self:
        return cls(
            allocation=hash_json(cluster.stage("train").model_dump(mode="json")),
            engine=engine,
            device=cluster.device_for("train"),
            nodes=cluster.nodes,
            ranks_per_node=cluster.ranks,
            # Asked for by name, it is never skipped and its faults are never mere warnings.
            supervision=cluster.supervision().model_copy(update={"preflight": "enforce"}),
        )

    def run(self, job: Job) -> None:
        logs, file = job.state / "logs", job.state / "stage.json"
        logs.mkdir(parents=True, exist_ok=True)
        write_json(file, self.model_dump(mode="json"))
        program = ["-m", "snaketune.train.preflight_worker", str(file), str(job.output)]
        packages = job.inputs.get("packages")
        launch_ranks(program, self.nodes, self.ranks_per_node, job.cores, logs, packages)
