# In: the base model, the tuned model and the problems. Out: replies, grades, metrics.json.

from snaketune.data.stages import Overlap, Prepare
from snaketune.evaluate.stages import Compare, Generate, GradeReplies, Problems
from snaketune.sources.stages import Download
from snaketune.train.stages import Train, Validate
from snaketune.weights.stages import Cast, Merge


rule evaluate:
    """Asks for generate, grade, validate and compare."""
    input:
        linked_results,


rule generate:
    """Have the base model, or a merged one, reply to one set."""
    input:
        model=role("model", Download, Cast, Merge),
        problems=role("problems", Problems),
        first=prerequisites(Image),
    output:
        touch(marker(Generate)),
    log:
        log_file(),
    localrule: is_local(Generate)
    conda:
        ENVIRONMENT
    threads: all_cores()
    resources:
        **resources(Generate),
    params:
        command=run_stage,
    shell:
        "{params.command}"


rule grade:
    """Judge those replies against the gold answers."""
    input:
        replies=role("replies", Generate),
        problems=role("problems", Problems),
        first=prerequisites(Image),
    output:
        touch(marker(GradeReplies)),
    log:
        log_file(),
    localrule: is_local(GradeReplies)
    conda:
        ENVIRONMENT
    threads: all_cores()
    resources:
        **resources(GradeReplies),
    params:
        command=run_stage,
    shell:
        "{params.command}"


rule validate:
    """Take the merged model's loss on the validation samples."""
    input:
        model=role("model", Merge),
        samples=role("samples", Prepare),
        first=prerequisites(Image),
    output:
        touch(marker(Validate)),
    log:
        log_file(),
    localrule: is_local(Validate)
    conda:
        ENVIRONMENT
    threads: all_cores()
    resources:
        **resources(Validate),
    params:
        command=run_stage,
    shell:
        "{params.command}"


rule compare:
    """Write metrics.json."""
    input:
        prepare=role("prepare", Prepare),
        overlap=role("overlap", Overlap),
        train=role("train", Train),
        merge=role("merge", Merge),
        grades=role("grades", GradeReplies),
        problems=role("problems", Problems),
        held_out=role("held_out", Validate),
    output:
        touch(marker(Compare)),
    log:
        log_file(),
    localrule: True
    conda:
        ENVIRONMENT
    params:
        command=run_stage,
    shell:
        "{params.command}"
