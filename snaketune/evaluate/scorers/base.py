"""What a scorer does: it reads a set's gold answers before any model runs, and later judges."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import ClassVar

from snaketune.data.call_syntax import CallSyntax
from snaketune.data.prompts import Prompt
from snaketune.data.questions import Question
from snaketune.data.row import BadRow
from snaketune.evaluate.records import Problem, Reply
from snaketune.evaluate.thinking import opens_thinking, past_thinking

Verdict = tuple[str, str | None]
"""The outcome, and the answer that was found."""
Cases = Sequence[tuple[Problem, Reply]]


@dataclass(frozen=True)
class Scoring:
    workers: int = 1
    seconds: float = 10
    call_syntax: CallSyntax | None = None
    function: tuple[Path, str] | None = None


class Scorer:
    letters_choices: ClassVar[bool] = True
    """Whether the gold answer of a problem with choices is the right one's letter."""
    reads_rows: ClassVar[bool] = False
    """Whether each problem must keep its row."""

    def __init__(self, scoring: Scoring) -> None:
        self.scoring = scoring

    def gold_of(self, question: Question) -> str:
        """Raises `BadRow` if it has none."""
        if not (gold := (question.answer or question.solution).strip()):
            raise BadRow("its gold answer is empty")
        return gold

    def study(self, golds: Sequence[str]) -> None:
        """Given all of the set's gold answers that are no choice's letter, before any `check`."""

    def check(self, gold: str, prompt: Prompt) -> str | None:
        """Raises `BadRow` if no right reply could match it. May return a finding to note."""
        return None

    def judge(self, cases: Cases) -> list[Verdict]:
        raise NotImplementedError

    def group(self, answers: Mapping[int, Sequence[str]]) -> dict[tuple[int, str], int]:
        """For each problem's distinct answers, the index of the first that is equal."""
        return {(key, text): at for key, texts in answers.items() for at, text in enumerate(texts)}


def final_words(problem: Problem, reply: Reply) -> str | None:
    """What a reply says after its thinking and its last code output, if it gets that far."""
    said = past_thinking(reply.text, opens_thinking(problem.prompt))
    if said is None or not reply.runs:
        return said and said.strip()
    return min(said, reply.text[reply.runs[-1]["span"][1] :], key=len).strip()


def verdict_of(reply: Reply, is_right: bool, answer: str | None) -> Verdict:
    """A reply that was cut off might have gone on to say something else."""
    if reply.cut_off:
        return "cut_off", answer
    return "correct" if is_right else "unparsable" if answer is None else "wrong", answer
