"""The shell command that a rule runs."""

import shlex
from dataclasses import dataclass
from pathlib import Path

from snaketune.config.cluster import ClusterConfig
from snaketune.images import container
from snaketune.images.making import IMAGE_FILE
from snaketune.pipeline.image_steps import STAGE_OF_KIND, ready_file
from snaketune.store.plan import Plan
from snaketune.store.product import Product
from snaketune.store.step import Step

_COLOSSALAI_IN_OUR_IMAGES = "/opt/colossalai"
_MODULES = {
    "cast": ["tqdm"],
    "prepare": ["transformers", "jinja2", "pyarrow"],
    "train": ["torch", "transformers", "safetensors"],
    "merge": ["torch", "tqdm", "transformers", "jinja2"],
    "generate": ["torch", "transformers"],
    "grade": ["math_verify"],
}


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
    """The command for one job, after its stage's variables and set-up lines."""
    cluster = ClusterConfig.model_validate(plan.config["cluster"])
    settings = cluster.stage(call.stage) if call.stage else None
    program = [python, str(root / "scripts" / f"{call.script}.py")]
    arguments, assignments = ["--plan", str(plan_file)], []
    if call.step and call.part and log_file:
        # Snakemake clips `threads` to the login node's cores.
        cores = (settings and call.submitted and settings.cpus) or call.threads
        arguments += ["--step", call.step, "--part", call.part, "--cores", str(cores)]
        arguments += ["--log", log_file]
        step = plan.step(call.step)
        if found := _container(cluster, plan, plan_file, step, cores, call.submitted):
            assignments.append(f"{container.VARIABLE}={shlex.quote(found.to_text())}")
            if not _leads_from_the_host(step):
                program = [python, "-m", "snaketune.images.enter", call.script]
    assignments.append(f'PYTHONPATH={shlex.quote(str(root))}"${{PYTHONPATH:+:$PYTHONPATH}}"')
    variables = [
        f"unset {name}" if value is None else f"export {name}={shlex.quote(value)}"
        for name, value in ((settings and settings.environment) or {}).items()
    ]
    # `module` and activation scripts read unset variables.
    setup = ["set +u", *settings.setup] if settings and settings.setup else []
    return "\n".join(
        [*variables, *setup, " ".join([*assignments, shlex.join(program + arguments)])]
    )


def _leads_from_the_host(step: Step) -> bool:
    """Ranks need a leader that has Slurm's commands, and a server's image need not run our code."""
    return STAGE_OF_KIND[step.kind] == "train" or "server" in step.settings


def _container(
    cluster: ClusterConfig, plan: Plan, plan_file: Path, step: Step, cores: int, submitted: bool
) -> container.Container | None:
    stage = STAGE_OF_KIND.get(step.kind)
    if cluster.runtime == "host" or not stage or not (image := cluster.image_for(stage)):
        return None
    if made := step.tools.get("image"):
        file = Product(plan.store, made.product).output / IMAGE_FILE
    elif image.kind == "file":
        file = ready_file(image)
    else:
        return None
    trackers = step.options.get("log_to", [])
    uses_colossalai = step.settings.get("engine") == "colossalai"
    return container.Container(
        runtime=cluster.runtime,
        image=str(file),
        plan=str(plan_file),
        step=step.name,
        cpus=cores,
        with_gpus=stage in ("train", "generate") and cluster.device_for(stage) != "cpu",
        submitted=submitted,
        mounts=cluster.mounts,
        variables=list(cluster.stage(stage).environment or {}),
        packages=_COLOSSALAI_IN_OUR_IMAGES if uses_colossalai and image.kind == "own" else None,
        modules=[] if image.kind == "own" else ["numpy", "xxhash", *_MODULES[stage], *trackers],
    )
