# In: metrics, replies and grades. Out: report.html, the model cards, a sweep's comparison.

from snaketune.evaluate.stages import Compare, Examples, Generate, GradeReplies, Problems
from snaketune.report.stages import Cards, Report, Sweep
from snaketune.sources.stages import Download
from snaketune.train.stages import Train
from snaketune.weights.stages import BestAdapter, Merge


use rule stage_job as report_page with:
    """Write report.html."""
    input:
        compare=role("compare", Compare),
        train=role("train", Train),
        problems=role("problems", Problems),
        grades=role("grades", GradeReplies),
        replies=role("replies", Generate),
        examples=role("examples", Examples, Generate),
    output:
        touch(marker(Report)),
    localrule: True


use rule stage_job as card_folders with:
    """Put a model card beside the adapter and the merged model."""
    input:
        compare=role("compare", Compare),
        adapter=role("adapter", Train, BestAdapter),
        merged=role("merged", Merge),
        additions=role("additions", Download),
    output:
        touch(marker(Cards)),
    localrule: True


use rule stage_job as sweep_page with:
    """Compare a sweep's runs."""
    input:
        results=role("results", Compare, GradeReplies, Problems),
    output:
        touch(marker(Sweep)),
    localrule: True
