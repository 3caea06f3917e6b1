# What the rules share. The store decides what must run; Snakemake runs it.
#
# Snakemake deletes declared outputs, so it is told of no path in the store. Rules declare empty
# markers in a folder of this invocation's, and input functions leave out what is already valid.

import sys
from pathlib import Path

ROOT = Path(str(workflow.current_basedir)).absolute().parent
sys.path.insert(0, str(ROOT))

from snaketune.pipeline.host import Host
from snaketune.pipeline.schedule import Request

IS_MODULE = not workflow.modifier.is_main_snakefile()

# Each `use rule` reads a module again, and all must share one plan.
if not hasattr(workflow, "snaketune"):
    workflow.snaketune = Host(ROOT, config, workflow.modifier.modify_rulename("*"))
    if workflow.is_main_process:
        workflow.snaketune.begin(
            whole_config=workflow.modifier_stack[0].globals["config"],
            files=[Path(file) for file in workflow.configfiles],
            has_own_rules=Path(str(workflow.main_snakefile)).absolute() != ROOT / "Snakefile",
        )
    else:
        workflow.snaketune.join()
HOST = workflow.snaketune
HOST.check_use(config, workflow.modifier.path_modifier.prefix)
INVOCATION = HOST.invocation

if not IS_MODULE:
    # Jobs read the plan alone, so the config may be edited or removed while they queue.
    workflow.config_settings.configfiles = []
    workflow.config_settings.config_args = []

USES_CONDA = "conda" in {str(method) for method in workflow.deployment_settings.deployment_method}
PYTHON = "python" if USES_CONDA else sys.executable
is_local, resources = INVOCATION.is_local, INVOCATION.resources
ENVIRONMENT = INVOCATION.conda_environment()


wildcard_constraints:
    step=r"[\w.-]+",
    part=r"\d+",


def scheduled():
    """The invocation, knowing its steps. Snakemake reveals the targets only after parsing."""
    if workflow.is_main_process:
        asked = workflow.dag_settings
        files = {rule.name: Path(str(rule.snakefile)) for rule in workflow.rules}
        targets = asked.until or asked.targets or [workflow.default_target]
        forced = [*asked.forcerun, *(targets if asked.forcetargets else ())]
        request = Request(
            targets=as_planned(HOST.targets(targets, files), files),
            redo=as_planned(HOST.our_rules(forced, files), files),
            omit=as_planned(HOST.our_rules(asked.omit_from, files), files),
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


def as_planned(names, files):
    """A working rule stands for the kind of step whose markers it writes."""
    kinds = {
        name: f"kind:{Path(rule.output[0]).parent.name}"
        for rule in workflow.rules
        for name in HOST.our_rules([rule.name], files)
        if rule.output
    }
    return {kinds.get(name, name) for name in names}


def results(wildcards):
    return scheduled().results_marker()


def finished(target="all"):
    """Public: the input for a user's own rule that reads results/NAME/."""
    HOST.wait_for(target)
    return lambda wildcards: HOST.finished_marker(scheduled())


def role(name, *makers):
    """The input `name` of the rule's stage. One of `makers` builds it, or it is a user's file."""

    def markers(wildcards):
        found = scheduled().markers_before(wildcards.step, name)
        unlisted = {Path(path).parent.name for path in found} - {stage.kind for stage in makers}
        assert not unlisted, f"role('{name}') does not list the stage {unlisted}"
        return found

    return markers


def prerequisites(wildcards):
    """What a job waits for apart from its inputs, such as its image."""
    return scheduled().markers_before(wildcards.step, None)


def steps_of_run(wildcards):
    return scheduled().markers_of_run(int(wildcards.run))


def last_steps(wildcards):
    return scheduled().last_markers()


def marker(stage):
    return INVOCATION.marker(stage.kind)


def log_file():
    return INVOCATION.log_file()


def all_cores():
    return max(1, workflow.resource_settings.cores or 1)


def run_stage(wildcards, threads):
    """`python -m snaketune.pipeline.job`, which calls the stage's `run` for one part of a step."""
    submitted = not workflow.is_main_process
    return INVOCATION.command(PYTHON, wildcards.step, wildcards.part, threads, submitted)
