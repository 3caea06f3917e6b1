# In: nothing. Out: figures of the allocation that training would get, measured anew each time.


rule preflight:
    input:
        results,
    log:
        INVOCATION.log_file("preflight-figures", 0),
    localrule: True
    conda:
        ENVIRONMENT
    params:
        command=script("preflight"),
    shell:
        "{params.command} 2>&1 | tee {log:q}"


rule preflight_checks:
    input:
        earlier_steps,
    output:
        touch(marker("preflight")),
    log:
        log_file(),
    localrule: INVOCATION.is_local("train")
    conda:
        ENVIRONMENT
    threads: all_cores()
    resources:
        **INVOCATION.resources("train"),
    params:
        command=script("preflight", stage="train"),
    shell:
        "{params.command}"
