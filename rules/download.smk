# In: the lock file. Out: checked Hub files, built-in models and data, an engine's packages.


rule download:
    input:
        results,


rule download_files:
    input:
        earlier_steps,
    output:
        touch(marker("download")),
    log:
        log_file(),
    localrule: INVOCATION.is_local("download")
    conda:
        ENVIRONMENT
    resources:
        **INVOCATION.resources("download"),
    params:
        command=script("download", stage="download"),
    shell:
        "{params.command}"


rule environment:
    input:
        earlier_steps,
    output:
        touch(marker("environment")),
    log:
        log_file(),
    localrule: INVOCATION.is_local("download")
    conda:
        ENVIRONMENT
    resources:
        **INVOCATION.resources("download"),
    params:
        command=script("environment", stage="download"),
    shell:
        "{params.command}"
