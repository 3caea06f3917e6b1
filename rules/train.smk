# In: the model and the prepared samples. Out: a PEFT adapter and the training curve.


rule train:
    input:
        results,


rule train_adapter:
    input:
        earlier_steps,
    output:
        touch(marker("train")),
    log:
        log_file(),
    localrule: INVOCATION.is_local("train")
    conda:
        ENVIRONMENT
    threads: all_cores()
    resources:
        **INVOCATION.resources("train"),
    params:
        command=script("train", stage="train"),
    shell:
        # Training saves on SIGTERM, and the job would end at once if this shell did.
        "trap : TERM USR1\n{params.command}"
