# In: a Dockerfile and the pins, or a registry's image. Out: a .sqsh file that stages run in.


rule image:
    """Asks for image_file."""
    input:
        linked_results,


rule image_file:
    """Build, import or push an image. A push waits for its build."""
    input:
        first=prerequisites(Image),
    output:
        touch(marker(Image)),
    log:
        log_file(),
    localrule: is_local(Image)
    conda:
        ENVIRONMENT
    threads: all_cores()
    resources:
        **resources(Image),
    params:
        command=run_stage,
    shell:
        "{params.command}"
