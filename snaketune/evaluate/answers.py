"""Find the final answer in a text, and spell it the way math-verify reads it right."""

import re
import unicodedata
from decimal import Decimal

from snaketune.data.messages import THINK_CLOSE, THINK_OPEN

_BOX = re.compile(r"\\(?:boxed|fbox)(?![a-zA-Z])\s*")
_BRACE = re.compile(r"\\.|[{}]", re.DOTALL)
_BARE_ARGUMENT = re.compile(r"[^\s$]+")
# What may stand between the boxes of one answer: `$\boxed{1}$ and $x = \boxed{2}$`.
_BETWEEN_BOXES = re.compile(r"(?:[\s$,]|\\[()\[\],]|\\q?quad|\\text|[{}]|and|or|[a-z]\s*=){0,30}")
_JOINER = re.compile(r",|and|or")
# In Markdown, `####` also starts a heading. So it must end the text, or stand before a bare number.
_HASHES = re.compile(r"(?<!#)####(?!#)[ \t]*(\S[^\n]{0,200}+(?=\s*\Z)|-?\$?[\d,./]+(?= *\n))")
_ANSWER_LINE = re.compile(r"[* ]*(?:A|(?i:(?:final )?answer))[* ]*:[* ]*(\S.*)")

_GROUPED_DIGITS = re.compile(
    r"(?<![\d.^_}])(?<!frac)(?<!frac )[1-9]\d{0,2}"
    r"(?:(?:\\[,; ]\s?|\{,\}|,\\!\s?|[ '\u00a0\u2009\u202f])\d{3})+(?!\d)"
)
_EXPONENT = re.compile(r"(?<![\w.])\d+\.?\d*[eE][-+]?\d{1,3}(?!\w|\.\d)")
_MIXED_NUMBER = re.compile(r"(-?\d+) (\d+)/(\d+)")
_VULGAR_FRACTION = re.compile("[¼-¾⅐-⅞]")
_WITH_UNIT = re.compile(r"(\\?[$€£]?-?\d[\d,.]*)(?: +[A-Za-z]{4,})+")
_SCALE_WORD = re.compile(r"hundred|thousand|illion|dozen|squared|cubed|alpha|beta|theta")


def after_thinking(reply: str, prompt_opens_thinking: bool = False) -> str | None:
    """What a reply says once it has finished thinking, or None if it never does."""
    _, closed, said = reply.rpartition(THINK_CLOSE)
    return None if THINK_OPEN in said or (prompt_opens_thinking and not closed) else said


def marked_answer(text: str) -> str | None:
    """What follows the last `####`, or else what the last box holds."""
    *_, hashes = None, *_HASHES.finditer(text)
    boxes = _boxes(text)
    if hashes and not (boxes and (boxes[-1][0] > hashes.start() or hashes[1][0].isalpha())):
        return hashes[1].strip()
    if not boxes:
        return None
    start, _, last = boxes.pop()
    parts = [last]
    while boxes:
        between = text[boxes[-1][1] : start]
        if not (_BETWEEN_BOXES.fullmatch(between) and _JOINER.search(between)):
            break
        start, _, part = boxes.pop()
        parts.insert(0, part)
    return ", ".join(dict.fromkeys(parts))


def answer_line(text: str) -> str | None:
    """What follows `Answer:` or `A:` on the last line."""
    found = _ANSWER_LINE.fullmatch(text.rstrip().rpartition("\n")[2])
    return found[1].strip("* ") if found else None


def gold_answer(answer: str, solution: str) -> str | None:
    """From the answer column, which may hold a whole solution, or else from the solution."""
    text = answer.strip() or solution.strip()
    marked = marked_answer(after_thinking(text) or text) or answer_line(text)
    if marked is not None or _BOX.search(text):
        return marked or None
    prose = re.sub(r"\\[a-zA-Z]+(?:\{[^{}]*\})?", " ", text)
    return text if text and len(re.findall(r"[^\W\d_]{2,}", prose)) < 4 else None


def respell_numbers(text: str) -> str:
    """math-verify reads `1\\,234` as 1 + 234, and `1e-05` as e − 5."""
    text = _GROUPED_DIGITS.sub(lambda found: re.sub(r"\D", "", found[0]), text)
    return _EXPONENT.sub(lambda found: f"{Decimal(found[0]):f}", text.replace("−", "-"))


def as_latex(answer: str) -> str:
    """A bare answer, as people type it, in LaTeX."""
    text = answer.strip().removesuffix(".") if not answer.endswith("right.") else answer
    if (unit := _WITH_UNIT.fullmatch(text)) and not _SCALE_WORD.search(text):
        text = unit[1]
    if mixed := _MIXED_NUMBER.fullmatch(text):
        text = rf"{mixed[1]}\frac{{{mixed[2]}}}{{{mixed[3]}}}"
    text = _VULGAR_FRACTION.sub(_as_fraction, text)
    text = re.sub(r"(?<![\\a-zA-Z])pi(?![a-zA-Z])|π", r"\\pi ", text.replace("**", "^"))
    text = re.sub(r"^[€£]", "", text)
    return respell_numbers(text)


def _as_fraction(found: re.Match[str]) -> str:
    above, below = unicodedata.normalize("NFKC", found[0]).split("\u2044")
    return rf"\frac{{{above}}}{{{below}}}"


def _boxes(text: str) -> list[tuple[int, int, str]]:
    """The start, end and content of each outermost box that is closed and not empty."""
    closing, opened = {}, []
    for brace in _BRACE.finditer(text):
        if brace[0] == "{":
            opened.append(brace.start())
        elif brace[0] == "}" and opened:
            closing[opened.pop()] = brace.end()
    boxes: list[tuple[int, int, str]] = []
    for box in _BOX.finditer(text):
        if boxes and box.start() < boxes[-1][1]:
            continue
        if end := closing.get(box.end()):
            content = text[box.end() + 1 : end - 1].strip()
        elif text[box.end() : box.end() + 1] != "{" and (
            bare := _BARE_ARGUMENT.match(text, box.end())
        ):
            end, content = bare.end(), bare[0]
        else:
            continue
        if content:
            boxes.append((box.start(), end, content))
    return boxes
