# In: an fp8 checkpoint. Out: the same in bf16. Other checkpoints skip this stage.


rule cast:
    input:
        results,


rule cast_shards:
    input:
        earlier_steps,
    output:
        touch(marker("cast")),
    log:
        log_file(),
    localrule: INVOCATION.is_local("cast")
    conda:
        ENVIRONMENT
    threads: all_cores()
    resources:
        **INVOCATION.resources("cast"),
    params:
        command=script("cast", stage="cast"),
    shell:
        "{params.command}"
