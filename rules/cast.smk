# In: an fp8 checkpoint. Out: the same in bf16. Other checkpoints skip this stage.

from snaketune.sources.stages import Download
from snaketune.weights.stages import Cast


rule cast:
    """Asks for cast_shards."""
    input:
        linked_results,


rule cast_shards:
    """Write an fp8 model as bf16."""
    input:
        model=role("model", Download),
        first=prerequisites(Image),
    output:
        touch(marker(Cast)),
    log:
        log_file(),
    localrule: is_local(Cast)
    conda:
        ENVIRONMENT
    threads: all_cores()
    resources:
        **resources(Cast),
    params:
        command=run_stage,
    shell:
        "{params.command}"
