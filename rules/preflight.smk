# In: nothing. Out: figures of the allocation that training would get, measured anew each time.

from snaketune.preflight.stages import CheckAllocation
from snaketune.sources.stages import Environment


rule preflight:
    """Asks for preflight_checks."""
    input:
        linked_results,


rule preflight_checks:
    """Check the GPUs and the network."""
    input:
        first=prerequisites(Image, Environment),
    output:
        touch(marker(CheckAllocation)),
    log:
        log_file(),
    localrule: is_local(CheckAllocation)
    conda:
        ENVIRONMENT
    threads: all_cores()
    resources:
        **resources(CheckAllocation),
    params:
        command=run_stage,
    shell:
        "{params.command}"
