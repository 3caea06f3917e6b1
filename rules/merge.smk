# In: the published checkpoint and the adapter. Out: the tuned model, in bf16 or fp8.

from snaketune.sources.stages import Download
from snaketune.train.stages import Train
from snaketune.weights.stages import CheckpointAdapter, Merge


rule merge:
    """Asks for merge_shards, in the type that `merge.dtype` names."""
    input:
        linked_results,


rule export:
    """Asks for merge_shards, in fp8."""
    input:
        linked_results,


rule checkpoint_adapter:
    """Write a checkpoint that `eval.checkpoints` lists as an adapter."""
    input:
        adapter=role("adapter", Train),
    output:
        touch(marker(CheckpointAdapter)),
    log:
        log_file(),
    localrule: is_local(CheckpointAdapter)
    conda:
        ENVIRONMENT
    resources:
        **resources(CheckpointAdapter),
    params:
        command=run_stage,
    shell:
        "{params.command}"


rule merge_shards:
    """Add an adapter to the base model's weights."""
    input:
        base=role("base", Download),
        adapter=role("adapter", Train, CheckpointAdapter),
        companions=role("companions"),  # a local model's licence and the like
        first=prerequisites(Image),
    output:
        touch(marker(Merge)),
    log:
        log_file(),
    localrule: is_local(Merge)
    conda:
        ENVIRONMENT
    threads: all_cores()
    resources:
        **resources(Merge),
    params:
        command=run_stage,
    shell:
        "{params.command}"
