# In: metrics, replies and grades. Out: report.html, the model cards, a sweep's comparison.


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


rule card_folders:
    input:
        earlier_steps,
    output:
        touch(marker("card")),
    log:
        log_file(),
    localrule: True
    conda:
        ENVIRONMENT
    params:
        command=script("card"),
    shell:
        "{params.command}"


rule sweep_page:
    input:
        earlier_steps,
    output:
        touch(marker("sweep")),
    log:
        log_file(),
    localrule: True
    conda:
        ENVIRONMENT
    params:
        command=script("sweep"),
    shell:
        "{params.command}"
