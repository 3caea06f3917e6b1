"""`choice`: the reply picks the right one of a problem's choices, or of the set's labels."""

import re
from collections.abc import Collection, Iterator, Sequence

from snaketune.data.prompts import Prompt
from snaketune.data.row import BadRow
from snaketune.evaluate import answers
from snaketune.evaluate.records import Problem
from snaketune.evaluate.scorers.base import Cases, Scorer, Verdict, final_words, verdict_of
from snaketune.evaluate.scorers.maths import MathScorer

_LONGEST_LABEL = 100
_LETTER = re.compile(r"\(?[A-J]\)?")
_HEDGE = re.compile(r"(?i)\b(?:not|never|neither|nor|if|whether|unless|cannot)\b|n['\u2019]t\b|\?")
_CLAIM = re.compile(r"(?i)(?:\b(?:is|are|was|be|as)|:) (?=(?:an? |the )?([^,;]+?)[.!]?\Z)")


class ChoiceScorer(Scorer):
    def study(self, golds: Sequence[str]) -> None:
        self._labels = set(map(_plain, golds))

    def check(self, gold: str, prompt: Prompt) -> None:
        if "\n" in gold or len(gold) > _LONGEST_LABEL or not _plain(gold):
            raise BadRow(
                f"it has no choices, and its gold answer {gold[:60]!r} is no short label. Give "
                "the label alone, or choose another `scorer`"
            )
        if len(self._labels) == 1 and not _LETTER.fullmatch(gold):
            raise BadRow(
                f"every scored row has the label {gold!r}. The split may hide its labels, or "
                "`limit` may cut a file that is sorted by them"
            )
        if gold == "-1" and "2" in self._labels and "-2" not in self._labels:
            raise BadRow("beside classes that count from 0, its label -1 stands for none")

    def judge(self, cases: Cases) -> list[Verdict]:
        labels = {_plain(problem.gold): problem.gold for problem, _ in cases if not problem.choices}
        has_letters = all(map(_LETTER.fullmatch, labels.values()))

        def is_lettered(problem: Problem) -> bool:
            return bool(problem.choices) or has_letters

        # The grader of maths sets knows the many ways to name a lettered choice.
        lettered = iter(MathScorer(self.scoring).judge([c for c in cases if is_lettered(c[0])]))
        verdicts = []
        for problem, reply in cases:
            if is_lettered(problem):
                verdicts.append(next(lettered))
                continue
            named = _named_label(final_words(problem, reply) or "", labels)
            verdicts.append(verdict_of(reply, named == _plain(problem.gold), labels.get(named)))
        return verdicts


def _named_label(said: str, labels: Collection[str]) -> str:
    """A label must be put forward. A word such as `no` or `other` turns up in any prose."""
    return next((part for part in map(_plain, _put_forward(said)) if part in labels), "")


def _put_forward(said: str) -> Iterator[str]:
    """The most pointed parts first."""
    yield said
    marked = (answers.tagged_answer, answers.marked_answer, answers.answer_line)
    yield from filter(None, (find(said) for find in marked))
    yield answers.stated_answer(answers.without_suppositions(said)) or ""
    said = answers.without_emphasis(said)
    first = re.split(r"(?<=[.!?])\s|\n", said, maxsplit=1)[0]
    for sentence in (answers.last_sentence(said), first):
        sentence = re.sub(r"(?i), not .*| because .*", "", sentence)
        if not _HEDGE.search(sentence):
            yield from _CLAIM.findall(sentence)
    # `1. The review…` starts a list, and `4/5` is a rating.
    opening = re.match(r"(\D+?)(?:[.!\n]|, (?!or\b)| [-–(])|([\d.]+) ?(?:/|out of|stars?\b)", said)
    yield (opening[1] or opening[2]) if opening else ""
    yield "".join(said.splitlines()[-1:])


def _plain(text: str) -> str:
    """`"Card_Lost."` and `card lost` are one label, as are `1.0` and `1`. `A-` is not `A`."""
    words = " ".join(text.casefold().replace("_", " ").split())
    return re.sub(r"(?<=\d)\.0+\Z", "", words.strip("\"'“”\u2018\u2019`*.!。 "))
