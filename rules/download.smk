# In: the lock file. Out: checked Hub files, built-in models and data, an engine's packages.

from snaketune.sources.stages import Download, Environment


rule download:
    """Asks for download_files and environment."""
    input:
        linked_results,


rule download_files:
    """Fetch a model, a tokenizer or a data set. A local one needs no such step."""
    output:
        touch(marker(Download)),
    log:
        log_file(),
    localrule: is_local(Download)
    conda:
        ENVIRONMENT
    resources:
        **resources(Download),
    params:
        command=run_stage,
    shell:
        "{params.command}"


rule environment:
    """Install the ColossalAI engine's packages."""
    output:
        touch(marker(Environment)),
    log:
        log_file(),
    localrule: is_local(Environment)
    conda:
        ENVIRONMENT
    resources:
        **resources(Environment),
    params:
        command=run_stage,
    shell:
        "{params.command}"
