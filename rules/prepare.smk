# In: data sets and the tokenizer. Out: tokens with loss masks; prompts with gold answers;
# the evaluation problems that occur in the training data.

from snaketune.data.stages import Overlap, Prepare
from snaketune.evaluate.stages import Problems
from snaketune.sources.stages import Download


rule prepare:
    """Asks for prepare_samples, problems and overlap."""
    input:
        linked_results,


rule prepare_samples:
    """Turn the training data into tokens with a loss mask."""
    input:
        tokenizer=role("tokenizer", Download),
        sources=role("sources", Download),
        set_files=role("set_files", Download),  # evaluation sets, if data.overlap drops them
        first=prerequisites(Image),
    output:
        touch(marker(Prepare)),
    log:
        log_file(),
    localrule: is_local(Prepare)
    conda:
        ENVIRONMENT
    threads: all_cores()
    resources:
        **resources(Prepare),
    params:
        command=run_stage,
    shell:
        "{params.command}"


rule problems:
    """Turn one evaluation set into prompts with gold answers."""
    input:
        tokenizer=role("tokenizer", Download),
        problems=role("problems", Download),
        first=prerequisites(Image),
    output:
        touch(marker(Problems)),
    log:
        log_file(),
    localrule: is_local(Problems)
    conda:
        ENVIRONMENT
    resources:
        **resources(Problems),
    params:
        command=run_stage,
    shell:
        "{params.command}"


rule overlap:
    """Find the evaluation problems that the model is trained on."""
    input:
        sources=role("sources", Download),
        set_files=role("set_files", Download),
        earlier=role("earlier"),  # the samples of the runs that this one goes on from
        decoder=role("decoder", Download),  # the tokenizer that reads those
        first=prerequisites(Image),
    output:
        touch(marker(Overlap)),
    log:
        log_file(),
    localrule: is_local(Overlap)
    conda:
        ENVIRONMENT
    resources:
        **resources(Overlap),
    params:
        command=run_stage,
    shell:
        "{params.command}"
