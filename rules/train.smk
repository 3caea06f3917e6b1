# In: the model and the prepared samples. Out: a PEFT adapter and the training curve.

from snaketune.data.stages import Prepare
from snaketune.sources.stages import Download
from snaketune.train.stages import Train
from snaketune.weights.stages import Cast


rule train:
    input:
        results,


rule train_adapter:
    """Train the adapter. It also waits for `problems`, so that a bad set costs no training."""
    input:
        model=role("model", Download, Cast),
        train=role("train", Prepare),
        validation=role("validation", Prepare),
        start=role("start"),
        software_and_problems=prerequisites,
    output:
        touch(marker(Train)),
    log:
        log_file(),
    localrule: is_local(Train)
    conda:
        ENVIRONMENT
    threads: all_cores()
    resources:
        **resources(Train),
    params:
        command=run_stage,
    shell:
        "{params.command}"
