"""The grade step: an outcome for each reply, and which samples of a problem agree."""

import cmath
import itertools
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
    contested = sorted({text for texts in answers.values() if len(texts) > 1 for text in texts})
    rough = run_capped(judge.rough_value, [(t,) for t in contested], "read votes", workers, seconds)
    values = dict(zip(contested, rough, strict=True))
    # Each pair has the caps to itself, so the number of samples never decides a vote.
    candidates = (pair for texts in answers.values() for pair in itertools.combinations(texts, 2))
    pairs = sorted({(a, b) for a, b in candidates if _may_be_equal(values[a], values[b])})
    verdicts = run_capped(judge.are_equal, pairs, "count votes", workers, seconds)
    equal = set(itertools.compress(pairs, verdicts))
    votes: dict[tuple[int, str | None], int] = {}
    for problem, texts in answers.items():
        firsts: dict[str, int] = {}
        for index, text in enumerate(texts):
            group = next((at for first, at in firsts.items() if (first, text) in equal), index)
            if group == index:
                firsts[text] = index
            votes[problem, text] = CORRECT_VOTE + 1 + group
    return votes


def _may_be_equal(first: complex | str | None, second: complex | str | None) -> bool:
    """None stands for an answer that alone takes more than the caps."""
    if isinstance(first, complex) and isinstance(second, complex):
        return cmath.isclose(first, second, rel_tol=1e-3, abs_tol=1e-5)
    return first is not None and second is not None
