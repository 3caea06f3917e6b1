"""`choice`: the reply picks the right one of a problem's choices, or of the set's labels."""

import re
from collections.abc import Iterable, Sequence
from typing import Any

from snaketune.data.row import BadRow
from snaketune.evaluate import answers
from snaketune.evaluate.records import Problem
from snaketune.evaluate.scorers.base import Cases, Scorer, Verdict, final_words, verdict_of
from snaketune.evaluate.scorers.maths import MathScorer

_LONGEST_LABEL = 100
_DENIED = r"(?:\bno[nt]|n t|\bnever|\bneither|\bnor|\bthan) (?:an? |the )?"


class ChoiceScorer(Scorer):
    def check(self, gold: str, row: Any) -> None:
        if "\n" in gold or len(gold) > _LONGEST_LABEL or not _words(gold):
            raise BadRow(
                f"it has no choices, and its gold answer {gold[:60]!r} is no short label. Give "
                "the label alone, or choose another `scorer`"
            )

    def judge(self, cases: Cases) -> list[Verdict]:
        labels = {_words(problem.gold): problem.gold for problem, _ in cases if not problem.choices}
        has_letters = all(re.fullmatch(r"\(?[A-J]\)?", label) for label in labels.values())

        def is_lettered(problem: Problem) -> bool:
            return bool(problem.choices) or has_letters

        # The grader of maths sets knows the many ways to name a lettered choice.
        lettered = iter(MathScorer(self.scoring).judge([c for c in cases if is_lettered(c[0])]))
        verdicts = []
        for problem, reply in cases:
            if is_lettered(problem):
                verdicts.append(next(lettered))
                continue
            named = named_label(final_words(problem, reply) or "", list(labels))
            verdicts.append(
                verdict_of(reply, named == _words(problem.gold), labels.get(named or ""))
            )
        return verdicts


def named_label(said: str, labels: Sequence[str]) -> str | None:
    """From the most pointed part of the reply that names any. Naming several picks none."""
    pointed = (answers.tagged_answer, answers.marked_answer, answers.answer_line)
    parts = [*(find(said) for find in pointed), answers.stated_answer(said)]
    for part in filter(None, [*parts, said]):
        if named := _labels_in(_words(part), labels):
            return named.pop() if len(named) == 1 else None
    return None


def _labels_in(words: str, labels: Iterable[str]) -> set[str]:
    """The longest first, so that `very negative` is not also `negative`."""
    named = set()
    for label in sorted(labels, key=len, reverse=True):
        # Chinese and Japanese put no spaces around a word.
        whole = rf"(?<![a-z0-9à-ӿ-]){re.escape(label)}(?![a-z0-9à-ӿ])"
        words, count = re.subn(whole, "|", re.sub(_DENIED + whole, "|", words))
        named |= {label} if count else set()
    return named


def _words(text: str) -> str:
    """`Card_Lost.` and `card lost` are one label. The signs of `-1` and `C++` stay."""
    return " ".join(re.findall(r"(?<!\w)-\d+|[^\W_]+[+#]*", text.casefold()))
