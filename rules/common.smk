# What the rules share. The store decides what must run; Snakemake runs it.
#
# Snakemake deletes declared outputs, so it is told of no path in the store. Rules declare empty
# markers in a folder of this invocation's, and input functions leave out what is already valid.

import sys
from pathlib import Path

ROOT = Path(str(workflow.current_basedir)).absolute().parent
sys.path.insert(0, str(ROOT))

from snaketune.plan.invocation import Invocation
from snaketune.plan.schedule import Request

if workflow.is_main_process:
    INVOCATION = Invocation.begin(ROOT, config, workflow.config_settings.configfiles)
    # Jobs read the plan alone, so the config may be edited or removed while they queue.
    workflow.config_settings.configfiles = []
    workflow.config_settings.config_args = []
else:
    INVOCATION = Invocation.join(ROOT)

USES_CONDA = "conda" in {str(method) for method in workflow.deployment_settings.deployment_method}
ENVIRONMENT = INVOCATION.conda_environment()


wildcard_constraints:
    step=r"[\w.-]+",
    part=r"\d+",


def scheduled():
    """The invocation, knowing its steps. Snakemake reveals the targets only after parsing."""
    if workflow.is_main_process:
        asked = workflow.dag_settings
        targets = asked.until or asked.targets
        request = Request(
            targets=targets,
            redo={*asked.forcerun, *(targets if asked.forcetargets else ())},
            omit=asked.omit_from,
            # A picture of the workflow shows every stage, cached or not.
            redo_all=asked.forceall or not {"--dag", "--rulegraph"}.isdisjoint(sys.argv),
        )
        # Without an executor, Snakemake only lists or draws.
        dry_run = workflow.executor_plugin is None or workflow.dryrun
        INVOCATION.schedule(request, dry_run, on_slurm=not dry_run and workflow.non_local_exec)
        # One run that diverges should not stop the others of a sweep.
        if INVOCATION.is_sweep and not dry_run:
            workflow.execution_settings.keep_going = True
    return INVOCATION


def results(wildcards):
    return scheduled().results_marker()


def earlier_steps(wildcards):
    return scheduled().markers_before(wildcards.step)


def steps_of_run(wildcards):
    return scheduled().markers_of_run(int(wildcards.run))


def last_steps(wildcards):
    return scheduled().last_markers()


def marker(kind):
    return INVOCATION.marker(kind)


def log_file():
    return INVOCATION.log_file()


def all_cores():
    return max(1, workflow.resource_settings.cores or 1)


def script(name, stage=None):
    """The command that runs scripts/NAME.py for one part of a planned step."""

    def command(wildcards, threads):
        return INVOCATION.command(
            name,
            stage,
            step=wildcards.get("step"),
            part=wildcards.get("part"),
            python="python" if USES_CONDA else sys.executable,
            threads=threads,
            submitted=not workflow.is_main_process,
        )

    return command
