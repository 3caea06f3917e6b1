"""Gold answers that math-verify would read as something else than their author meant."""

import json
import re
from typing import Any

_MONTH = "(?:jan|feb|m[aä]r|mrz|apr|ma[iy]|jun|jul|aug|sep|o[ck]t|nov|de[cz])[a-z]*\\.?"
_GROUPED = r"\d{1,3}(?:[.\s]\d{3})+"
_DECIMAL_COMMA = re.compile(
    rf"[-−+]?[$€£]?(?:0,\d+|{_GROUPED},\d+|\d+,(?!\d{{3}}(?!\d))\d+)\s?(?:\\?%|[€£]|[^\W\d]+)?"
)
_DECIMAL_POINT = re.compile(r"\d\.\d\d?(?!\d)")
_DATE = (
    rf"\d\d?(?:-|\. ?){_MONTH}(?:-\d+)?|{_MONTH}-\d+"
    r"|\d+([-/.])\d\d?\1\d{4}|\d{4}-\d\d-\d\d.*"
)
_DOUBTS = {
    r"\(\s*[$€£]?\d+(?:,\d{3})*(?:\.\d+)?\s*\)": "may be an accountant's negative number. "
    "Write it with a minus, or without the brackets",
    _DATE: "is a date, as a spreadsheet makes of 1/2. Format the column as text, and type it again",
    r"#?n/a|nan|null|tbd|[-–?]+|#[a-z/0]+[!?]|#+": "stands for a missing value",
}


def doubt_about(gold: str) -> str | None:
    """Why a gold answer cannot be trusted, whatever else its set holds."""
    found = (
        f"{why}. If it is meant, put it in \\boxed{{}}"
        for form, why in _DOUBTS.items()
        if re.fullmatch(form, gold, re.IGNORECASE)
    )
    return next(found, None)


def has_decimal_comma(gold: str) -> bool:
    return bool(_DECIMAL_COMMA.fullmatch(gold.replace("{,}", ",")))


def is_a_list(gold: str, row: Any, all_golds: list[str]) -> bool:
    """MATH writes `\\boxed{-2,1}` for two roots, and shows elsewhere that decimals take a point."""
    has_points = any(map(_DECIMAL_POINT.search, all_golds))
    return is_boxed(gold, row) and "{,}" not in gold and has_points


def is_boxed(gold: str, row: Any) -> bool:
    """No spreadsheet writes a box, so what stands in one was meant."""
    return json.dumps(f"\\boxed{{{gold}}}")[1:-1] in json.dumps(row, default=str)
