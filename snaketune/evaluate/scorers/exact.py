"""`exact`: the reply is the gold answer, character for character."""

import unicodedata

from snaketune.data.choices import LETTERS
from snaketune.evaluate.scorers.base import Cases, Scorer, Verdict, final_words, verdict_of
from snaketune.evaluate.thinking import past_thinking


class ExactScorer(Scorer):
    def judge(self, cases: Cases) -> list[Verdict]:
        verdicts = []
        for problem, reply in cases:
            said = _normal(final_words(problem, reply) or "")
            golds = [(past_thinking(problem.gold) or problem.gold).strip()]
            golds += [problem.choices[LETTERS.index(problem.gold)]] if problem.choices else []
            verdicts.append(verdict_of(reply, said in map(_normal, golds), said or None))
        return verdicts


def _normal(text: str) -> str:
    """Editors and systems differ in how they store accents and line ends."""
    return unicodedata.normalize("NFC", text.replace("\r\n", "\n"))
