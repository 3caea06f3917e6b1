"""`exact`: the reply is the gold answer, character for character."""

import unicodedata

from snaketune.evaluate.scorers.base import Cases, Scorer, Verdict, final_words, verdict_of


class ExactScorer(Scorer):
    def judge(self, cases: Cases) -> list[Verdict]:
        verdicts = []
        for problem, reply in cases:
            said = _normal(final_words(problem, reply) or "")
            verdicts.append(verdict_of(reply, said == _normal(problem.gold), said or None))
        return verdicts


def _normal(text: str) -> str:
    """Editors and systems differ in how they store accents and line ends."""
    return unicodedata.normalize("NFC", text.replace("\r\n", "\n"))
