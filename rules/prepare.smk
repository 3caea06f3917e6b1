# In: data sets and the tokenizer. Out: tokens with loss masks; prompts with gold answers;
# the evaluation problems that occur in the training data.


rule prepare:
    input:
        results,


rule prepare_samples:
    input:
        earlier_steps,
    output:
        touch(marker("prepare")),
    log:
        log_file(),
    localrule: INVOCATION.is_local("prepare")
    conda:
        ENVIRONMENT
    threads: all_cores()
    resources:
        **INVOCATION.resources("prepare"),
    params:
        command=script("prepare", stage="prepare"),
    shell:
        "{params.command}"


rule problems:
    input:
        earlier_steps,
    output:
        touch(marker("problems")),
    log:
        log_file(),
    localrule: INVOCATION.is_local("prepare")
    conda:
        ENVIRONMENT
    resources:
        **INVOCATION.resources("prepare"),
    params:
        command=script("prepare", stage="prepare"),
    shell:
        "{params.command}"


rule overlap:
    input:
        earlier_steps,
    output:
        touch(marker("overlap")),
    log:
        log_file(),
    localrule: INVOCATION.is_local("prepare")
    conda:
        ENVIRONMENT
    resources:
        **INVOCATION.resources("prepare"),
    params:
        command=script("prepare", stage="prepare"),
    shell:
        "{params.command}"
