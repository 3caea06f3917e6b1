"""Compare answers with math-verify. Any call may hang or eat memory, so run it in `capped`."""

import cmath
import logging
import math
import re
from contextlib import suppress
from functools import lru_cache
from typing import Any, Literal
from zlib import crc32

from math_verify import LatexExtractionConfig, parse, verify
from sympy import Basic, Expr, Float, UnevaluatedExpr

from snaketune.evaluate.answers import (
    after_thinking,
    answer_line,
    as_latex,
    marked_answer,
    respell_numbers,
)

# It warns that its own time limit is off. That limit is an alarm, which compiled code ignores.
logging.getLogger("math_verify").setLevel(logging.ERROR)

_WORDS = re.compile(r"[^\W\d_]+(?:[ '-][^\W\d_]+)*")
_TEXT_COMMAND = re.compile(r"\\(?:text(?:bf|rm|it)?|mathrm|mbox)\{([^{}]*)\}")
_UNFINISHED_HASHES = re.compile(r"####[^\n]{0,200}\Z")
_CLOCK_TIME = re.compile(r"\d?\d:[0-5]\d")
# Up to this length, letters may be a product of variables, whose order does not matter.
_LONGEST_PRODUCT = 3


def grade(gold: str, reply: str, cut_off: bool, opens_thinking: bool) -> tuple[str, str | None]:
    """The outcome, and the answer that was found in the reply."""
    said = after_thinking(reply, opens_thinking) or ""
    answer = marked_answer(_UNFINISHED_HASHES.sub("", said) if cut_off else said)
    # Where a reply was cut off, its last number is only where it happened to be.
    if answer is None and not cut_off:
        answer = _unmarked_answer(said)
    if answer is not None and are_equal(gold, answer):
        return "correct", answer
    if cut_off:
        return "cut_off", answer
    return "wrong" if answer is not None and is_parsable(answer) else "unparsable", answer


def are_equal(gold: str, answer: str) -> bool:
    """Not symmetric: `x = 5` answers the gold `5`, but `5` does not answer every equation."""
    gold_words, words = _as_words(gold), _as_words(answer)
    if gold.strip() == answer.strip() or (gold_words and gold_words == words):
        return True
    if gold_words and words and len(gold_words) > _LONGEST_PRODUCT:
        return False
    if _CLOCK_TIME.fullmatch(gold) and _CLOCK_TIME.fullmatch(answer):
        return gold.zfill(5) == answer.zfill(5)  # math-verify would divide them.
    expected, given = _parse(gold), _parse(answer)
    places = _decimal_places(expected + given)
    return verify(expected, given, float_rounding=places, timeout_seconds=None)


def is_parsable(answer: str) -> bool:
    """If not, it can only be compared letter by letter."""
    return bool(_as_words(answer)) or any(not isinstance(each, str) for each in _parse(answer))


def rough_value(answer: str) -> complex | Literal["none"]:
    """Its value at one arbitrary point. Answers whose values are far apart are not equal."""
    value = next(iter(_parse(answer)), None)
    # To math-verify, 9% equals both 9 and 0.09. Words and lone letters compare as text.
    if not isinstance(value, Expr) or value.has(UnevaluatedExpr) or _as_words(answer):
        return "none"
    point = {each: 1 + crc32(str(each).lower().encode()) / 2**32 for each in value.free_symbols}
    try:
        number = complex(value.subs(point).doit().evalf())
    except Exception:  # SymPy raises all sorts.
        return "none"
    return number if cmath.isfinite(number) else "none"


def _unmarked_answer(said: str) -> str | None:
    line = answer_line(said)
    if line and (len(line.split()) == 1 or _as_words(line)):
        return line
    for text in filter(None, (line, said)):
        found = parse(respell_numbers(text), parsing_timeout=None)
        if found and isinstance(found[-1], str):
            return _with_percent(found)
    # A reply of a word or an expression is its own answer.
    return said.strip().removesuffix(".") if len(said.split()) == 1 else None


def _with_percent(found: list[Any]) -> str:
    """math-verify's text of a match lacks the percent sign that it read."""
    is_percent = "UnevaluatedExpr" in {
        type(part).__name__ for part in getattr(found[0], "args", ())
    }
    return found[-1] + "\\%" if is_percent and "%" not in found[-1] else found[-1]


@lru_cache(maxsize=1024)
def _parse(answer: str) -> list[Any]:
    # Bare, a fifth of MATH's answers do not parse. In a box, all do.
    boxed = f"\\boxed{{{as_latex(answer)}}}"
    return parse(boxed, [LatexExtractionConfig(boxed_match_priority=0)], parsing_timeout=None)


def _as_words(answer: str) -> str | None:
    plain = _TEXT_COMMAND.sub(r"\1", answer).strip(" .$")
    return plain.casefold() if _WORDS.fullmatch(plain) else None


def _decimal_places(parsed: list[Any]) -> int:
    """Six, or enough for four digits of the smallest number: 1e-7 is not 4e-7, nor 0."""
    values = [each for each in parsed if isinstance(each, Basic)]
    decimals = [atom for value in values for atom in value.atoms(Float)]
    if not decimals:
        return 6
    numbers = list(decimals)
    for value in values:
        with suppress(Exception):  # SymPy raises all sorts, on 3 / 0.0 for one.
            numbers += [value.evalf()] if value.is_number else []
    sizes = [abs(float(number)) for number in numbers if isinstance(number, Float)]
    return max([6, *(3 - math.floor(math.log10(size)) for size in sizes if 0 < size < 1)])
