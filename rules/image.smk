# In: a Dockerfile and the pins, or a registry's image. Out: a .sqsh file that stages run in.


rule image:
    input:
        results,


rule image_file:
    input:
        earlier_steps,
    output:
        touch(marker("image")),
    log:
        log_file(),
    localrule: INVOCATION.is_local("image")
    conda:
        ENVIRONMENT
    threads: all_cores()
    resources:
        **INVOCATION.resources("image"),
    params:
        command=script("image", stage="image"),
    shell:
        "{params.command}"
