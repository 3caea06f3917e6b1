"""The grade step: an outcome for each reply, and which samples of a problem agree."""

from collections import defaultdict
from collections.abc import Sequence
from pathlib import Path

from snaketune.data.call_syntax import CallSyntax
from snaketune.evaluate.records import CORRECT_VOTE, Grade, ProblemSet, Reply
from snaketune.evaluate.scorers import open_scorer
from snaketune.evaluate.scorers.base import Scorer, Scoring, Verdict


def grade_replies(
    problem_set: ProblemSet,
    replies: Sequence[Reply],
    workers: int,
    seconds: float,
    function: tuple[Path, str] | None = None,
) -> list[Grade]:
    syntax = CallSyntax(**problem_set.call_syntax) if problem_set.call_syntax else None
    scorer = open_scorer(problem_set.scorer, Scoring(workers, seconds, syntax, function))
    verdicts = scorer.judge([(problem_set.problems[reply.problem], reply) for reply in replies])
    judged = list(zip(replies, verdicts, strict=True))
    votes = _wrong_votes(scorer, judged)
    return [
        Grade(
            reply.problem,
            reply.sample,
            outcome,
            answer,
            CORRECT_VOTE if outcome == "correct" else votes.get((reply.problem, answer)),
            reply.tokens,
            [run["outcome"] for run in reply.runs],
        )
        for reply, (outcome, answer) in judged
    ]


def _wrong_votes(
    scorer: Scorer, judged: list[tuple[Reply, Verdict]]
) -> dict[tuple[int, str | None], int]:
    answers: dict[int, dict[str, None]] = defaultdict(dict)
    for reply, (outcome, answer) in judged:
        if outcome != "correct" and answer is not None:
            answers[reply.problem][answer] = None
    groups = scorer.group({key: list(texts) for key, texts in answers.items()})
    return {key: CORRECT_VOTE + 1 + group for key, group in groups.items()}
