"""The demos' data: short two-step word problems from five templates."""

import json
import random
from collections.abc import Callable
from pathlib import Path

SPLITS = {"train": 400, "validation": 16, "test": 200}

_NAMES = ("Ada", "Ben", "Cleo", "Dev", "Emma", "Finn", "Gita", "Hugo", "Ines", "Jon", "Kai", "Lena")
_THINGS = ("apples", "books", "coins", "pens", "shells", "stamps", "marbles", "cards")

# A template takes a name, a thing and three numbers, and gives a question and its two steps.
_Step = tuple[int, str, int, int]
_Template = Callable[[str, str, int, int, int], tuple[str, _Step, _Step]]


def _gain_then_lose(who: str, things: str, a: int, b: int, c: int) -> tuple[str, _Step, _Step]:
    start = a + 10
    text = f"{who} has {start} {things}, buys {b} more and gives away {c}. How many are left?"
    return text, (start, "+", b, start + b), (start + b, "-", c, start + b - c)


def _boxes_and_loose(who: str, things: str, a: int, b: int, c: int) -> tuple[str, _Step, _Step]:
    text = f"{who} has {a} boxes of {b} {things} and {c} loose {things}. How many in all?"
    return text, (a, "*", b, a * b), (a * b, "+", c, a * b + c)


def _packs_then_use(who: str, things: str, a: int, b: int, c: int) -> tuple[str, _Step, _Step]:
    packs, size = a + 2, b + 1
    text = f"{who} buys {packs} packs of {size} {things} and loses {c} {things}. How many remain?"
    return text, (packs, "*", size, packs * size), (packs * size, "-", c, packs * size - c)


def _share_then_find(who: str, things: str, a: int, b: int, c: int) -> tuple[str, _Step, _Step]:
    text = (
        f"{a * b} {things} are shared equally by {b} friends. {who}, one of them, then finds "
        f"{c} more. How many does {who} have?"
    )
    return text, (a * b, "/", b, a), (a, "+", c, a + c)


def _daily_total(who: str, things: str, a: int, b: int, c: int) -> tuple[str, _Step, _Step]:
    text = f"Each day {who} sells {a} red and {b} blue {things}. How many are sold in {c} days?"
    return text, (a, "+", b, a + b), (a + b, "*", c, (a + b) * c)


_TEMPLATES: tuple[_Template, ...] = (
    _gain_then_lose,
    _boxes_and_loose,
    _packs_then_use,
    _share_then_find,
    _daily_total,
)


def write_word_problems(folder: Path, split: str) -> None:
    """Write `SPLIT.jsonl`. No two problems, in any split, are built on the same three numbers."""
    rng = random.Random(0)
    triples = [(a, b, c) for a in range(2, 13) for b in range(2, 10) for c in range(2, 10)]
    rng.shuffle(triples)
    _write(folder, split, triples, rng, _in_words)


def write_code_problems(folder: Path, split: str) -> None:
    """With numbers too large to work with unaided, and solutions in NuminaMath-TIR's form."""
    rng = random.Random(0)
    firsts = rng.sample(range(10_000, 100_000), sum(SPLITS.values()))
    triples = [(first, rng.randrange(100, 1000), rng.randrange(100, 1000)) for first in firsts]
    _write(folder, split, triples, rng, _in_python)


def _write(
    folder: Path,
    split: str,
    triples: list[tuple[int, int, int]],
    rng: random.Random,
    work: Callable[[_Step, _Step], str],
) -> None:
    rows = {
        name: [
            _row(_TEMPLATES[index % len(_TEMPLATES)], triples.pop(), rng, work)
            for index in range(size)
        ]
        for name, size in SPLITS.items()
    }
    folder.mkdir(parents=True, exist_ok=True)
    lines = (json.dumps(row) + "\n" for row in rows[split])
    (folder / f"{split}.jsonl").write_text("".join(lines), encoding="utf-8")


def _row(
    template: _Template,
    numbers: tuple[int, int, int],
    rng: random.Random,
    work: Callable[[_Step, _Step], str],
) -> dict[str, str]:
    problem, first, second = template(rng.choice(_NAMES), rng.choice(_THINGS), *numbers)
    answer = str(second[-1])
    solution = f"{work(first, second)} \\boxed{{{answer}}}"
    return {"problem": problem, "solution": solution, "answer": answer}


def _in_words(*steps: _Step) -> str:
    return " ".join(f"{left} {sign} {right} = {result}." for left, sign, right, result in steps)


def _in_python(first: _Step, second: _Step) -> str:
    code = f"print(({first[0]} {first[1]} {first[2]}) {second[1]} {second[2]})".replace("/", "//")
    return f"```python\n{code}\n```\n```output\n{second[3]}\n```\nThe answer is"
