# In: the base model, the tuned model and the problems. Out: replies, grades, metrics.json.


rule evaluate:
    input:
        results,


rule checkpoint_adapter:
    input:
        earlier_steps,
    output:
        touch(marker("checkpoint")),
    log:
        log_file(),
    localrule: INVOCATION.is_local("merge")
    conda:
        ENVIRONMENT
    resources:
        **INVOCATION.resources("merge"),
    params:
        command=script("checkpoint", stage="merge"),
    shell:
        "{params.command}"


rule generate:
    input:
        earlier_steps,
    output:
        touch(marker("generate")),
    log:
        log_file(),
    localrule: INVOCATION.is_local("generate")
    conda:
        ENVIRONMENT
    threads: all_cores()
    resources:
        **INVOCATION.resources("generate"),
    params:
        command=script("generate", stage="generate"),
    shell:
        "{params.command}"


rule grade:
    input:
        earlier_steps,
    output:
        touch(marker("grade")),
    log:
        log_file(),
    localrule: INVOCATION.is_local("grade")
    conda:
        ENVIRONMENT
    threads: all_cores()
    resources:
        **INVOCATION.resources("grade"),
    params:
        command=script("grade", stage="grade"),
    shell:
        "{params.command}"


rule validate:
    input:
        earlier_steps,
    output:
        touch(marker("validate")),
    log:
        log_file(),
    localrule: INVOCATION.is_local("generate")
    conda:
        ENVIRONMENT
    threads: all_cores()
    resources:
        **INVOCATION.resources("generate"),
    params:
        command=script("validate", stage="generate"),
    shell:
        "{params.command}"


rule compare:
    input:
        earlier_steps,
    output:
        touch(marker("compare")),
    log:
        log_file(),
    localrule: True
    conda:
        ENVIRONMENT
    params:
        command=script("compare"),
    shell:
        "{params.command}"
