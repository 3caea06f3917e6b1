# In: whatever was built. Out: results/NAME/, which links to it. Every target ends here.


rule link_run:
    """Link one run of a sweep as soon as it ends, since another may yet fail."""
    input:
        steps_of_run,
    output:
        touch(INVOCATION.run_marker()),
    log:
        INVOCATION.log_file("results.run", "{run}"),
    localrule: True
    conda:
        ENVIRONMENT
    params:
        command=link_command,
    shell:
        "{params.command} --run {wildcards.run} 2>&1 | tee {log:q}"


rule link_results:
    """Link all that the targets asked for."""
    input:
        last_steps,
    output:
        touch(INVOCATION.linked_marker),
    log:
        INVOCATION.log_file("results", 0),
    localrule: True
    conda:
        ENVIRONMENT
    params:
        command=link_command,
    shell:
        "{params.command} 2>&1 | tee {log:q}"
