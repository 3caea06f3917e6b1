"""The grade step: an outcome for each reply, and which samples of a problem agree."""

from collections import defaultdict
from collections.abc import Sequence

from snaketune.evaluate import judge
from snaketune.evaluate.capped import run_capped
from snaketune.evaluate.records import CORRECT_VOTE, Grade, ProblemSet, Reply

Verdict = tuple[str, str | None]


def judge_all(
    cases: Sequence[tuple[str, str, bool, bool]], workers: int, seconds: float
) -> list[Verdict]:
    """`judge.grade` of each case, within the caps."""
    distinct = list(dict.fromkeys(cases))
    verdicts = run_capped(judge.grade, distinct, "grade", workers, seconds)
    by_case = dict(zip(distinct, verdicts, strict=True))
    return [by_case[case] or ("timeout", None) for case in cases]


def grade_replies(
    problem_set: ProblemSet, replies: Sequence[Reply], workers: int, seconds: float
) -> list[Grade]:
    problems, opens = problem_set.problems, problem_set.opens_thinking
    cases = [(problems[each.problem].gold, each.text, each.cut_off, opens) for each in replies]
    judged = list(zip(replies, judge_all(cases, workers, seconds), strict=True))
    votes = _wrong_votes(judged, workers, seconds)
    return [
        Grade(
            reply.problem,
            reply.sample,
            outcome,
            answer,
            CORRECT_VOTE if outcome == "correct" else votes.get((reply.problem, answer)),
            reply.tokens,
        )
        for reply, (outcome, answer) in judged
    ]


def _wrong_votes(
    judged: list[tuple[Reply, Verdict]], workers: int, seconds: float
) -> dict[tuple[int, str | None], int]:
    """Number the wrong answers. Were `0.5` and `1/2` apart, the right one would win unfairly."""
    answers: dict[int, list[str]] = defaultdict(list)
    for reply, (outcome, answer) in judged:
        if outcome != "correct" and answer is not None and answer not in answers[reply.problem]:
            answers[reply.problem].append(answer)
    contested = [problem for problem, texts in answers.items() if len(texts) > 1]
    calls = [(answers[problem],) for problem in contested]
    groups = run_capped(judge.group_equal, calls, "count votes", workers, seconds) if calls else []
    firsts = dict(zip(contested, groups, strict=True))
    return {
        (problem, text): CORRECT_VOTE + 1 + first
        for problem, texts in answers.items()
        # Past the caps, only answers with the same text vote together.
        for text, first in zip(texts, firsts.get(problem) or range(len(texts)), strict=True)
    }
