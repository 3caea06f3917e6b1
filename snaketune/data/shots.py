"""The solved examples that go before each problem of a few-shot set."""

from collections.abc import Collection
from functools import partial
from itertools import islice
from typing import Any

from snaketune.config.eval_set import GoldKind
from snaketune.data.choices import chosen_letter, likeliest_readings
from snaketune.data.messages import Message, reply
from snaketune.data.questions import Question, read_question
from snaketune.data.row import BadRow
from snaketune.data.shapes import Shapes
from snaketune.data.source import Source
from snaketune.errors import UserError

# Enough to show how the gold answers name their choices.
_SPARE_ROWS = 200


def read_shots(
    source: Source, count: int, problems: Collection[str], gold: GoldKind
) -> list[list[Message]]:
    """The first rows that are not among the `problems`, each as its messages and their reply."""
    read = source.read(partial(_example, source.shapes, "calls" if gold == "calls" else "text"))
    unasked = ((row, each) for row, each in read if each[0].messages[-1].content not in problems)
    rows = list(islice(unasked, count + _SPARE_ROWS))
    if len(rows) < count:
        raise UserError(
            f"`shots` asks for {count} examples, but {source.path} has {len(rows)} that are not "
            "among the set's problems. Ask for fewer, or name other rows in `shots_from`."
        )
    questions = [question for _, (question, _) in rows]
    naming = likeliest_readings(q.choices.readings(q.answer) for q in questions if q.choices)
    shots = []
    for row, (question, said) in rows[:count]:
        try:
            if question.choices and question.answer:
                said = reply(chosen_letter(question.choices, question.answer, naming))
        except BadRow as error:
            raise UserError(f"{row}: {error}.") from None
        shots.append([*(each for each in question.messages if each.role != "system"), said])
    return shots


def _example(shapes: Shapes, gold: GoldKind, value: Any) -> tuple[Question, Message]:
    """The reply is the one that training would take, so a worked solution before a bare answer."""
    question = read_question(shapes, value, gold)
    if question.calls:
        return question, reply("", calls=question.calls)
    worked = question.solution or shapes.row(value).text("response")
    return question, reply(worked or question.answer)
