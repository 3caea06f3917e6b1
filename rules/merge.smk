# In: the published checkpoint and the adapter. Out: the tuned model, in bf16 or fp8.


rule merge:
    input:
        results,


rule export:
    input:
        results,


rule merge_shards:
    input:
        earlier_steps,
    output:
        touch(marker("merge")),
    log:
        log_file(),
    localrule: INVOCATION.is_local("merge")
    conda:
        ENVIRONMENT
    threads: all_cores()
    resources:
        **INVOCATION.resources("merge"),
    params:
        command=script("merge", stage="merge"),
    shell:
        "{params.command}"
