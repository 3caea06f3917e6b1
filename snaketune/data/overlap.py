"""Which training samples hold an evaluation problem, by shared runs of words."""

import logging
import re
from collections import Counter, defaultdict
from collections.abc import Iterable, Mapping
from itertools import chain
from pathlib import Path

from snaketune.data.shapes import Sample
from snaketune.data.source import Source
from snaketune.files import write_json

log = logging.getLogger(__name__)

RUN_WORDS = 8
# One shared run is often only a stock phrase.
SHARE_OF_RUNS = 0.5
SHARE_OF_NUMBERS = 0.9
_EXAMPLES_KEPT = 5
# Chinese and Japanese have no spaces, so each character is a word. So is each operator.
_WORD = re.compile(r"[^\W\u2e80-\u9fff]+|[\u2e80-\u9fff+\-*/^=<>]")

_Run = tuple[str, ...]


class ProblemIndex:
    """Holds only the problems, so memory does not grow with the training set."""

    def __init__(self, sets: Mapping[str, Source]) -> None:
        self._problems: list[tuple[str, str, list[str]]] = []
        self._by_run: dict[_Run, list[int]] = defaultdict(list)
        for name, source in sets.items():
            for row, question in source.read(source.shapes.question):
                words = _words(question.messages[-1].content)
                for run in _runs(words):
                    self._by_run[run].append(len(self._problems))
                self._problems.append((name, source.label(row), words))

    def problems_in(self, sample: Sample) -> list[tuple[str, str]]:
        """The set and place of each problem that the sample holds."""
        runs = chain.from_iterable(_runs(_words(text)) for text in sample.texts())
        shared = self._by_run.keys() & runs
        counts = Counter(chain.from_iterable(self._by_run[run] for run in shared))
        found = []
        for index in sorted(counts):
            name, place, words = self._problems[index]
            is_alike = counts[index] >= SHARE_OF_RUNS * (len(words) - RUN_WORDS + 1)
            if is_alike and _has_the_numbers(words, shared):
                found.append((name, place))
        return found


def report_overlap(
    training: Mapping[str, Source], sets: Mapping[str, Source], output: Path
) -> None:
    """Write how many of each set's problems occur in the training rows, and in how many rows."""
    index = ProblemIndex(sets)
    places: dict[str, set[str]] = {name: set() for name in sets}
    examples: dict[str, list[dict[str, str]]] = {name: [] for name in sets}
    rows: Counter[str] = Counter()
    for source_name, source in training.items():
        for row, sample in source.read(source.shapes.sample):
            found = index.problems_in(sample)
            rows.update({name for name, _ in found})
            for name, place in found:
                if place not in places[name] and len(examples[name]) < _EXAMPLES_KEPT:
                    label = f"{source_name}, {source.label(row)}"
                    examples[name].append({"problem": place, "sample": label})
                places[name].add(place)
    overlap = {
        name: {"problems": len(places[name]), "rows": rows[name], "examples": examples[name]}
        for name in sorted(sets)
    }
    write_json(output / "overlap.json", overlap)
    for name in filter(places.get, sets):
        log.warning(
            "%d problems of %s occur in the training data: its %s is in %s",
            *(len(places[name]), name, *examples[name][0].values()),
        )


def _words(text: str) -> list[str]:
    return _WORD.findall(text.lower())


def _runs(words: list[str]) -> Iterable[_Run]:
    """A text shorter than one run counts as a whole, and so matches only its like."""
    if len(words) < RUN_WORDS:
        return [tuple(words)] if words else []
    return zip(*(words[offset:] for offset in range(RUN_WORDS)), strict=False)


def _has_the_numbers(words: list[str], shared: set[_Run]) -> bool:
    """The same wording with other numbers is another problem."""
    starts = [start for start, run in enumerate(_runs(words)) if run in shared]
    covered = {start + offset for start in starts for offset in range(RUN_WORDS)}
    numbers = {place for place, word in enumerate(words) if word[0].isdigit()}
    return len(numbers & covered) >= SHARE_OF_NUMBERS * len(numbers)
