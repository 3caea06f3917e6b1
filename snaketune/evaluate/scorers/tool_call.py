"""`tool_call`: the reply makes the gold calls, in any order, and no others."""

import json
from collections.abc import Sequence

from snaketune.data.call_syntax import Untyped, is_same_call
from snaketune.data.questions import Question
from snaketune.data.row import BadRow
from snaketune.data.tool_calls import Call
from snaketune.evaluate.records import Problem, Reply
from snaketune.evaluate.scorers.base import Cases, Scorer, Verdict, final_words, verdict_of

_NO_CALL = "[]"


class ToolCallScorer(Scorer):
    letters_choices = False

    def gold_of(self, question: Question) -> str:
        """A reply without a call says that none should be made."""
        return _as_json(question.calls or self._calls_in(question.answer or question.solution))

    def study(self, golds: Sequence[str]) -> None:
        self._has_calls = any(gold != _NO_CALL for gold in golds)

    def check(self, gold: str, row: object) -> None:
        if not self._has_calls:
            raise BadRow(
                "neither it nor any other row has a tool call. Give the calls as the last reply's "
                "`tool_calls`, or in a column of that name"
            )

    def judge(self, cases: Cases) -> list[Verdict]:
        return [self._judge(problem, reply) for problem, reply in cases]

    def _judge(self, problem: Problem, reply: Reply) -> Verdict:
        try:
            if not (said := final_words(problem, reply)):
                return verdict_of(reply, False, None)
            made = self._calls_in(said)
        except BadRow:
            return verdict_of(reply, False, None)
        left = [Call(**each) for each in json.loads(problem.gold)]
        is_right = len(made) == len(left)
        for call in made:
            place = next((at for at, each in enumerate(left) if is_same_call(each, call)), None)
            is_right = is_right and place is not None
            left = [each for at, each in enumerate(left) if at != place]
        return verdict_of(reply, is_right, _as_json(made))

    def _calls_in(self, text: str) -> list[Call]:
        assert self.scoring.call_syntax
        return self.scoring.call_syntax.read(text)


def _as_json(calls: Sequence[Call]) -> str:
    listed = [
        {
            "name": call.name,
            "arguments": {
                key: value.as_value() if isinstance(value, Untyped) else value
                for key, value in sorted(call.arguments.items())
            },
        }
        for call in calls
    ]
    return json.dumps(sorted(listed, key=str), ensure_ascii=False)
