"""`math`: the reply's final answer equals the gold answer, by math-verify."""

from collections.abc import Mapping, Sequence

from snaketune.data.prompts import Prompt
from snaketune.data.questions import Question
from snaketune.data.row import BadRow
from snaketune.evaluate import judge
from snaketune.evaluate.answers import gold_answer
from snaketune.evaluate.capped import run_capped
from snaketune.evaluate.golds import GoldChecker
from snaketune.evaluate.scorers.base import Cases, Scorer, Verdict
from snaketune.evaluate.thinking import opens_thinking
from snaketune.evaluate.votes import group_answers


class MathScorer(Scorer):
    def gold_of(self, question: Question) -> str:
        if (gold := gold_answer(question.answer, question.solution)) is None:
            raise BadRow(
                f"no final answer in {(question.answer or question.solution)[-60:]!r}. Give it "
                "bare in an 'answer' column, after #### or in \\boxed{}, or choose another `scorer`"
            )
        return gold

    def study(self, golds: Sequence[str]) -> None:
        self._checker = GoldChecker(golds, self.scoring.workers)

    def check(self, gold: str, prompt: Prompt) -> str | None:
        if doubt := self._checker.doubt_about(gold, prompt.row.value):
            raise BadRow(f"the gold answer {gold[:60]!r} {doubt}")
        return None if self._checker.parsable[gold] else "gold_compared_as_text"

    def judge(self, cases: Cases) -> list[Verdict]:
        calls = [
            (each.gold, reply.text, reply.cut_off, opens_thinking(each.prompt), tuple(each.choices))
            for each, reply in cases
        ]
        return judge_all(calls, self.scoring.workers, self.scoring.seconds)

    def group(self, answers: Mapping[int, Sequence[str]]) -> dict[tuple[int, str], int]:
        """Were `0.5` and `1/2` apart, the right answer would win a vote unfairly."""
        return group_answers(answers, self.scoring.workers, self.scoring.seconds)


def judge_all(cases: Sequence[tuple], workers: int, seconds: float) -> list[Verdict]:
    """`judge.grade` of each case, within the caps."""
    distinct = list(dict.fromkeys(cases))
    verdicts = run_capped(judge.grade, distinct, "grade", workers, seconds)
    by_case = dict(zip(distinct, verdicts, strict=True))
    return [by_case[case] or ("timeout", None) for case in cases]
