# In: the metrics. Out: report.html.


rule report:
    input:
        results,


rule report_page:
    input:
        earlier_steps,
    output:
        touch(marker("report")),
    log:
        log_file(),
    localrule: True
    conda:
        ENVIRONMENT
    params:
        command=script("report"),
    shell:
        "{params.command}"
