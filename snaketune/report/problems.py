"""The problems and both models' replies, packed so that a page can hold thousands.

The page unpacks the index when it opens, and a chunk of replies only when it shows one.
"""

import base64
import gzip
import json
from collections import defaultdict
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from snaketune.evaluate.records import (
    GRADES,
    REPLIES,
    Grade,
    Problem,
    ProblemSet,
    Reply,
    read_records,
)
from snaketune.evaluate.roles import models_in
from snaketune.report.maths import Typesetter
from snaketune.report.replies import ShownRun, parts_of, shortened

MOST_SAMPLES = 4
MOST_CHARACTERS = 40_000_000
MOST_LATEX_CHARACTERS = 1_500_000
_CHANGED_WEIGHT = 4
_LONGEST_GOLD = 2000
_CHUNK_CHARACTERS = 200_000


@dataclass(frozen=True)
class Packed:
    index: str
    chunks: list[str]
    shortened: int
    """Replies whose middle is left out."""
    omits_samples: bool
    omits_typesetting: bool


@dataclass
class _Entry:
    set_name: str
    number: int
    problem: Problem
    grades: dict[str, list[Grade]]
    texts: dict[tuple[str, int], list[str | ShownRun]] = field(default_factory=dict)
    """By model and sample."""
    is_trained_on: bool = False
    is_maths: bool = True

    def correct(self, model: str) -> int:
        return sum(grade.outcome == "correct" for grade in self.grades[model])

    @property
    def weight(self) -> int:
        """Gained and lost problems are the ones that get read, so they get more room."""
        return _CHANGED_WEIGHT if len(set(map(self.correct, self.grades))) > 1 else 1

    def shown(self, model: str) -> list[Grade]:
        """A few samples: first one of each outcome, led by the commonest."""
        by_outcome: dict[str, list[Grade]] = defaultdict(list)
        for grade in self.grades[model]:
            by_outcome[grade.outcome].append(grade)
        groups = sorted(by_outcome.values(), key=len, reverse=True)
        turns = [(turn, grade) for group in groups for turn, grade in enumerate(group)]
        return [grade for _, grade in sorted(turns, key=lambda turn: turn[0])[:MOST_SAMPLES]]


def pack_problems(inputs: Mapping[str, Path], sets: Mapping[str, Any]) -> Packed:
    """`inputs` has `problems/SET`, and for each model `MODEL/SET` and `replies/MODEL/SET`."""
    entries = [entry for name in sets for entry in _entries(inputs, name, models_in(sets[name]))]
    seen = {name: set(sets[name].get("trained_on", {}).get("places", ())) for name in sets}
    for entry in entries:
        entry.is_trained_on = entry.problem.place in seen[entry.set_name]
        entry.is_maths = sets[entry.set_name].get("scorer", "math") == "math"
    # Read twice, because all replies at once might not fit in memory.
    sizes = [(len(reply.text), entry.weight) for entry, _, reply in _replies(inputs, entries)]
    room = _room(sizes)
    for entry, model, reply in _replies(inputs, entries):
        entry.texts[model, reply.sample] = parts_of(reply, room * entry.weight)

    typesetter = Typesetter(MOST_LATEX_CHARACTERS)
    places: dict[int, list[int]] = {}
    chunks: list[str] = []
    for group in _groups(sorted(entries, key=lambda entry: -entry.weight)):
        places |= {id(entry): [len(chunks), at] for at, entry in enumerate(group)}
        chunks.append(_packed([_details(entry, typesetter) for entry in group]))
    return Packed(
        _packed([_summary(entry) | {"at": places[id(entry)]} for entry in entries]),
        chunks,
        sum(size > room * weight for size, weight in sizes),
        any(len(entry.grades["base"]) > MOST_SAMPLES for entry in entries),
        typesetter.ran_out,
    )


def _entries(inputs: Mapping[str, Path], name: str, models: list[str]) -> list[_Entry]:
    problems = ProblemSet.read(inputs[f"problems/{name}"]).problems
    entries = [
        _Entry(name, number, problem, {model: [] for model in models})
        for number, problem in enumerate(problems)
    ]
    for model in models:
        for grade in read_records(inputs[f"{model}/{name}"] / GRADES, Grade):
            entries[grade.problem].grades[model].append(grade)
    return entries


def _replies(
    inputs: Mapping[str, Path], entries: list[_Entry]
) -> Iterator[tuple[_Entry, str, Reply]]:
    """Those that the page shows."""
    for model in entries[0].grades:
        wanted = {(e.set_name, e.number, g.sample): e for e in entries for g in e.shown(model)}
        for name in dict.fromkeys(entry.set_name for entry in entries):
            with (inputs[f"replies/{model}/{name}"] / REPLIES).open(encoding="utf-8") as file:
                for reply in (Reply(**json.loads(line)) for line in file):
                    if entry := wanted.get((name, reply.problem, reply.sample)):
                        yield entry, model, reply


def _room(sizes: list[tuple[int, int]]) -> int:
    """Characters for a reply of weight 1, so that all together stay within the page's share."""
    room = max(size for size, _ in sizes)
    while sum(min(size, room * weight) for size, weight in sizes) > MOST_CHARACTERS:
        room = room * 9 // 10
    return room


def _groups(entries: list[_Entry]) -> Iterator[list[_Entry]]:
    group, size = [], 0
    for entry in entries:
        group.append(entry)
        parts = (part for reply in entry.texts.values() for part in reply)
        size += len(entry.problem.question) + sum(len(str(part)) for part in parts)
        if size >= _CHUNK_CHARACTERS:
            yield group
            group, size = [], 0
    if group:
        yield group


def _summary(entry: _Entry) -> dict[str, Any]:
    """What the filters need."""
    return {
        "set": entry.set_name,
        "place": entry.problem.place,
        **({"trainedOn": True} if entry.is_trained_on else {}),
        "samples": len(entry.grades["base"]),
        "correct": {model: entry.correct(model) for model in entry.grades},
        "outcomes": {model: _outcomes(grades) for model, grades in entry.grades.items()},
    }


def _outcomes(grades: list[Grade]) -> list[str]:
    failed_runs = (f"code {run}" for grade in grades for run in grade.runs if run != "ok")
    return sorted({*(grade.outcome for grade in grades), *failed_runs})


def _details(entry: _Entry, typesetter: Typesetter) -> dict[str, Any]:
    replies = {
        model: [
            {
                "sample": grade.sample,
                "outcome": grade.outcome,
                "tokens": grade.tokens,
                "answer": grade.answer and _answer(entry, grade.answer[:200], typesetter),
                "text": [
                    piece
                    for part in entry.texts[model, grade.sample]
                    for piece in (typesetter.pieces(part) if isinstance(part, str) else [part])
                ],
            }
            for grade in entry.shown(model)
        ]
        for model in entry.grades
    }
    question, gold = (
        typesetter.pieces(entry.problem.question),
        _answer(entry, shortened(entry.problem.gold, _LONGEST_GOLD), typesetter),
    )
    return {"question": question, "gold": gold, "replies": replies}


def _answer(entry: _Entry, text: str, typesetter: Typesetter) -> list[Any]:
    return typesetter.answer(text) if entry.is_maths else [text]


def _packed(value: Any) -> str:
    """Base64 holds no character that means anything to HTML."""
    text = json.dumps(value, separators=(",", ":"))
    return base64.b64encode(gzip.compress(text.encode(), 6, mtime=0)).decode()
