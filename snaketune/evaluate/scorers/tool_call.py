"""`tool_call`: the reply makes the gold calls, in any order, and no others."""

import json
import re
from collections.abc import Sequence
from dataclasses import replace

from snaketune.data.call_syntax import CallSyntax, Untyped, is_same_call
from snaketune.data.prompts import Prompt
from snaketune.data.questions import Question
from snaketune.data.row import BadRow
from snaketune.data.tool_calls import Call
from snaketune.evaluate.records import Problem, Reply
from snaketune.evaluate.scorers.base import Cases, Scorer, Verdict, final_words, verdict_of

_NO_CALL = "[]"
# Many sets spell their calls so, whatever the model does.
_HERMES, _HERMES_CALL = CallSyntax("object", "<tool_call>"), re.compile(r"<tool_call>\s*\{")
_LIKE_A_CALL = re.compile(r'(?is)(?:tool|function)_?call|"arguments"|\A\[?[\w.]+\(.*\)\]?\Z')


class ToolCallScorer(Scorer):
    letters_choices = False

    def gold_of(self, question: Question) -> str:
        """A reply without a call says that none should be made."""
        if question.calls is not None:
            return _as_json(question.calls)
        text = (question.answer or question.solution).strip()
        calls = _HERMES.read(text) if _HERMES_CALL.search(text) else self._syntax.read(text)
        if not calls and (not text or _LIKE_A_CALL.search(text)):
            raise BadRow(
                f"no call can be read in its gold answer {text[:60]!r}. Give the calls as a JSON "
                "list of objects with 'name' and 'arguments', which is empty if none is to be made"
            )
        return _as_json(calls)

    def study(self, golds: Sequence[str]) -> None:
        self._has_calls = any(gold != _NO_CALL for gold in golds)

    def check(self, gold: str, prompt: Prompt) -> str | None:
        if not self._has_calls:
            raise BadRow(
                "neither it nor any other row has a tool call. Give the calls as the last reply's "
                "`tool_calls`, or in a column of that name"
            )
        if any(call["name"] not in prompt.text for call in json.loads(gold)):
            return "tool_missing_from_prompt"
        return "expects_no_call" if gold == _NO_CALL else None

    def judge(self, cases: Cases) -> list[Verdict]:
        return [self._judge(problem, reply) for problem, reply in cases]

    def _judge(self, problem: Problem, reply: Reply) -> Verdict:
        # A model whose own end tokens lack this one goes on, and makes up the result.
        if (end := self._syntax.end) and end in reply.text:
            reply = replace(reply, text=reply.text.partition(end)[0], cut_off=False)
        try:
            if not (said := final_words(problem, reply)):
                return verdict_of(reply, False, None)
            made = self._syntax.read(said)
        except BadRow:
            return verdict_of(reply, False, None)
        left = [Call(**each) for each in json.loads(problem.gold)]
        is_right = len(made) == len(left)
        for call in made:
            place = next((at for at, each in enumerate(left) if is_same_call(each, call)), None)
            is_right = is_right and place is not None
            left = [each for at, each in enumerate(left) if at != place]
        return verdict_of(reply, is_right, _as_json(made))

    @property
    def _syntax(self) -> CallSyntax:
        assert self.scoring.call_syntax
        return self.scoring.call_syntax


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
