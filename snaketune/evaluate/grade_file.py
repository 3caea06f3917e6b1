"""Grade a user's own file of gold answers and responses."""

import json
import logging
from collections import Counter
from pathlib import Path
from typing import Any

from snaketune.config.data import DataSource
from snaketune.data.cells import text_of
from snaketune.data.row import BadRow, Number
from snaketune.data.source import Source
from snaketune.errors import UserError
from snaketune.evaluate.answers import gold_answer
from snaketune.evaluate.golds import GoldChecker
from snaketune.evaluate.records import OUTCOMES
from snaketune.evaluate.scorers.maths import judge_all
from snaketune.evaluate.thinking import opens_thinking
from snaketune.files import replacing

log = logging.getLogger(__name__)


def grade_file(
    path: Path, output: Path, workers: int, seconds: float, encoding: str | None = None
) -> None:
    rows = list(
        Source(path, DataSource(source=str(path), encoding=encoding), verbatim=True).read(_case)
    )
    checker = GoldChecker([gold for _, (gold, *_) in rows], workers)
    for row, (gold, *_) in rows:
        # A box in the response says nothing of how the gold answer is meant.
        given = {name: c for name, c in row.value.items() if name.strip().lower() != "response"}
        if doubt := checker.doubt_about(gold, given):
            raise UserError(f"{row}: the gold answer {gold[:60]!r} {doubt}.")
    verdicts = judge_all([case for _, case in rows], workers, seconds)
    with replacing(output) as partial, partial.open("w", encoding="utf-8") as file:
        for (row, _), (outcome, answer) in zip(rows, verdicts, strict=True):
            added = {"correct": outcome == "correct", "outcome": outcome, "extracted": answer}
            file.write(_as_json(row.value | added) + "\n")
    counts = Counter(outcome for outcome, _ in verdicts)
    tally = ", ".join(f"{counts[name]:,} {name.replace('_', ' ')}" for name in OUTCOMES)
    log.info("Of %s responses: %s", f"{len(rows):,}", tally)


def _case(value: Any) -> tuple[str, str, bool, bool]:
    if not isinstance(value, dict):
        raise BadRow("it must be an object with 'answer' and 'response'")
    cells = {name.strip().lower(): cell for name, cell in value.items()}
    for name in ("answer", "response"):
        if cells.get(name) is None:
            # A null response is a request that failed, and that is no wrong answer.
            raise BadRow(
                f"'{name}' is missing or null. Its columns are {', '.join(map(repr, value))}"[:300]
            )
    gold = gold_answer(text_of(cells["answer"], "answer"), "")
    if gold is None:
        raise BadRow("'answer' holds no final answer. Give it bare, after #### or in \\boxed{}")
    prompt = cells.get("prompt")
    return (
        gold,
        text_of(cells["response"], "response"),
        str(cells.get("cut_off")).lower() in ("true", "1"),
        isinstance(prompt, str) and opens_thinking(prompt),
    )


def _as_json(value: Any) -> str:
    """Numbers go back out as they were typed."""
    if isinstance(value, Number):
        return str(value)
    if isinstance(value, dict):
        return "{" + ", ".join(f"{json.dumps(k)}: {_as_json(v)}" for k, v in value.items()) + "}"
    if isinstance(value, list):
        return "[" + ", ".join(map(_as_json, value)) + "]"
    return json.dumps(value, default=str)
