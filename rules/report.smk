# In: metrics, replies and grades. Out: report.html, the model cards, a sweep's comparison.

from snaketune.evaluate.stages import Compare, Generate, GradeReplies, Problems
from snaketune.report.stages import Cards, Report, Sweep
from snaketune.train.stages import Train
from snaketune.weights.stages import Merge


rule report:
    """Asks for report_page, card_folders and sweep_page."""
    input:
        linked_results,


rule report_page:
    """Write report.html."""
    input:
        compare=role("compare", Compare),
        train=role("train", Train),
        problems=role("problems", Problems),
        grades=role("grades", GradeReplies),
        replies=role("replies", Generate),
    output:
        touch(marker(Report)),
    log:
        log_file(),
    localrule: True
    conda:
        ENVIRONMENT
    params:
        command=run_stage,
    shell:
        "{params.command}"


rule card_folders:
    """Put a model card beside the adapter and the merged model."""
    input:
        compare=role("compare", Compare),
        adapter=role("adapter", Train),
        merged=role("merged", Merge),
    output:
        touch(marker(Cards)),
    log:
        log_file(),
    localrule: True
    conda:
        ENVIRONMENT
    params:
        command=run_stage,
    shell:
        "{params.command}"


rule sweep_page:
    """Compare a sweep's runs."""
    input:
        results=role("results", Compare, GradeReplies, Problems),
    output:
        touch(marker(Sweep)),
    log:
        log_file(),
    localrule: True
    conda:
        ENVIRONMENT
    params:
        command=run_stage,
    shell:
        "{params.command}"
