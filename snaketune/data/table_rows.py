"""Rows of CSV and TSV, with the delimiter and the header found by the column names."""

import csv
import re
from collections import Counter
from collections.abc import Callable, Iterable, Iterator
from itertools import chain, islice
from pathlib import Path

from snaketune.data.row import MAX_ROW_CHARACTERS, TOO_LARGE, Row
from snaketune.data.text import read_lines
from snaketune.errors import UserError

_DELIMITERS = ",\t;|"
_LINES_SEARCHED_FOR_HEADER = 30
_TOTAL = re.compile(r"(grand |sub)?total:?(\n[-−(]?\d[\d., \xa0\u202f]*\)?)+", re.IGNORECASE)


def read_table_rows(
    path: Path, encoding: str | None, is_known: Callable[[str], bool], skipped: Counter[str]
) -> Iterator[Row]:
    csv.field_size_limit(MAX_ROW_CHARACTERS)
    lines = read_lines(path, encoding)
    top = list(islice(lines, _LINES_SEARCHED_FOR_HEADER))
    if not any(line.strip() for line in top):
        top = list(islice(filter(str.strip, lines), 1))
        if top:
            raise UserError(
                f"{path} has no header in its first {_LINES_SEARCHED_FOR_HEADER} lines."
            )
        return
    above, delimiter = _find_header(top, is_known)
    skipped["title"] += above
    # `a, b` in the header says that the space after a delimiter is layout.
    spaced = f"{delimiter} " in top[above]
    records = _records(path, chain(top[above:], lines), above, delimiter, spaced)
    header = [name.strip() for name in next(records)[1]]
    width = max((index + 1 for index, name in enumerate(header) if name), default=0)
    for name, count in Counter(filter(is_known, header)).items():
        if count > 1:
            raise UserError(
                f"{path}, line {above + 1}: two columns are named '{name}'. Rename one."
            )
    for line, cells in records:
        if not any(map(str.strip, cells)):
            skipped["blank"] += 1
        elif [cell.strip(" \ufeff") for cell in cells] == header:
            skipped["title"] += 1
        else:
            flaw = None
            if any(map(str.strip, cells[width:])):
                flaw = (
                    f"it has {len(cells)} cells, but the header names {width} columns. "
                    f"Put double quotes around a cell that holds {delimiter!r}"
                )
            elif _TOTAL.fullmatch("\n".join(filter(None, map(str.strip, cells)))) and width > 1:
                flaw = "it looks like a spreadsheet's total, and not like a sample. Remove it"
            # Around one line, spaces are a slip. Around several, they may be indentation.
            trimmed = (cell if "\n" in cell else cell.strip(" ") for cell in cells)
            fields = dict(zip(header, chain(trimmed, [None] * width), strict=False))
            fields.pop("", None)
            yield Row(path, f"line {line}", fields, flaw)


def _find_header(top: list[str], is_known: Callable[[str], bool]) -> tuple[int, str]:
    """The index and delimiter of the first line with the most known names, and then cells."""

    def fit(candidate: tuple[int, str]) -> tuple[int, int, int]:
        index, delimiter = candidate
        line = top[index][:100_000]
        cells = next(csv.reader([line], delimiter=delimiter, skipinitialspace=True), [])
        return len(set(filter(is_known, cells))), -index, len(cells)

    filled = [index for index, line in enumerate(top) if line.strip()]
    return max(((index, delimiter) for index in filled for delimiter in _DELIMITERS), key=fit)


def _records(
    path: Path, lines: Iterable[str], above: int, delimiter: str, spaced: bool
) -> Iterator[tuple[int, list[str]]]:
    reader = csv.reader(lines, delimiter=delimiter, skipinitialspace=spaced, strict=True)
    while True:
        line = above + reader.line_num + 1
        try:
            yield line, next(reader)
        except StopIteration:
            return
        except csv.Error as error:
            cause = "a quoted cell is not closed, or holds a quote that is not doubled"
            if "field limit" in str(error):
                cause = f"{TOO_LARGE}, or a quote is not closed"
            raise UserError(
                f'{path}, line {line}: {cause}. Write such a cell as "He said ""yes"" twice".'
            ) from None
