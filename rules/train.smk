# In: the model and the prepared samples. Out: a PEFT adapter and the training curve.

from snaketune.data.stages import Prepare
from snaketune.evaluate.stages import Problems
from snaketune.sources.stages import Download, Environment
from snaketune.train.stages import Train
from snaketune.weights.stages import Cast


rule train:
    """Asks for train_adapter."""
    input:
        linked_results,


rule train_adapter:
    """Train the adapter. It also waits for `problems`, so that a bad set costs no training."""
    input:
        model=role("model", Download, Cast),
        train=role("train", Prepare),
        validation=role("validation", Prepare),
        start=role("start"),  # lora.start_from, a user's adapter
        first=prerequisites(Image, Environment, Problems),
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
