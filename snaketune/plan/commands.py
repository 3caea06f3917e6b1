"""The shell command that a rule runs."""

import shlex
from dataclasses import dataclass
from pathlib import Path

from snaketune.config.cluster import ClusterConfig
from snaketune.store.plan import Plan


@dataclass(frozen=True)
class Call:
    script: str
    stage: str | None
    step: str | None
    part: str | None
    threads: int
    submitted: bool
    """It runs inside a Slurm job."""


def shell_command(
    root: Path, plan: Plan, plan_file: Path, python: str, call: Call, log_file: str | None
) -> str:
    """The command for one job, after its stage's set-up lines."""
    cluster = ClusterConfig.model_validate(plan.config["cluster"])
    settings = cluster.stage(call.stage) if call.stage else None
    words = [python, str(root / "scripts" / f"{call.script}.py"), "--plan", str(plan_file)]
    if call.step and call.part and log_file:
        # Snakemake clips `threads` to the login node's cores.
        cores = settings.cpus if settings and call.submitted else call.threads
        words += ["--step", call.step, "--part", call.part, "--cores", str(cores)]
        words += ["--log", log_file]
    library = f'PYTHONPATH={shlex.quote(str(root))}"${{PYTHONPATH:+:$PYTHONPATH}}"'
    # `module` and activation scripts read unset variables.
    setup = ["set +u", *settings.setup] if settings and settings.setup else []
    return "\n".join([*setup, f"{library} {shlex.join(words)}"])
