"""The text of a file, whatever its compression, encoding and line ends."""

import codecs
import gzip
import io
import logging
import re
import zlib
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import IO, cast

from snaketune.data.row import MAX_ROW_CHARACTERS, TOO_LARGE
from snaketune.errors import UserError

log = logging.getLogger(__name__)

_CHUNK_BYTES = 1 << 20
# UTF-32's little-endian mark starts with UTF-16's, so it comes first.
_MARKS = {
    codecs.BOM_UTF32_LE: "utf-32",
    codecs.BOM_UTF32_BE: "utf-32",
    codecs.BOM_UTF16_LE: "utf-16",
    codecs.BOM_UTF16_BE: "utf-16",
    codecs.BOM_UTF8: "utf-8-sig",
}
# Python's `surrogateescape` keeps a byte that is no UTF-8 as one of these characters.
_STRAY_BYTE = re.compile("[\udc80-\udcff]")
_REAL_NON_ASCII = re.compile("[^\x00-\x7f\udc80-\udcff]")
# Bytes that Windows-1252 lacks, or a run of accents that no Western word has.
_NOT_WESTERN = re.compile("[\udc81\udc8d\udc8f\udc90\udc9d]|[\udcc0-\udcff]{4}")
_SAVE_AS_UTF8 = "Save the file as UTF-8."


@contextmanager
def open_bytes(path: Path) -> Iterator[IO[bytes]]:
    """The file's bytes, unpacked if it is gzipped, whatever its name."""
    with path.open("rb") as file:
        if file.peek(2)[:2] != b"\x1f\x8b":
            yield file
            return
        try:
            with gzip.GzipFile(fileobj=file) as unpacked:
                yield cast(IO[bytes], unpacked)
        except (EOFError, zlib.error, gzip.BadGzipFile) as error:
            raise UserError(f"{path} is a damaged gzip file ({error}). Copy it again.") from None


def read_text(path: Path) -> Iterator[str]:
    """The text in chunks, with every line end as `\\n`."""
    with open_bytes(path) as file:
        chunk = file.read(_CHUNK_BYTES)
        encoding = _encoding(chunk)
        errors = "surrogateescape" if encoding.startswith("utf-8") else "strict"
        decoder = io.IncrementalNewlineDecoder(
            codecs.getincrementaldecoder(encoding)(errors), translate=True
        )
        western, line = _WesternFallback(path, is_allowed=encoding == "utf-8"), 1
        while True:
            try:
                text = decoder.decode(chunk, final=not chunk)
            except UnicodeError as error:
                if isinstance(error, UnicodeDecodeError):
                    line += error.object[: error.start].decode(error.encoding).count("\n")
                raise UserError(
                    f"{path}, line {line}: the {encoding.upper()} text is damaged. {_SAVE_AS_UTF8}"
                ) from None
            if (null := text.find("\0")) >= 0:
                raise UserError(
                    f"{path}, line {_line_at(text, null, line)}: a NUL byte, so this is no text. "
                    "Give JSON Lines, JSON, Parquet, CSV or TSV."
                )
            yield western.mend(text, line)
            line += text.count("\n")
            if not chunk:
                return
            chunk = file.read(_CHUNK_BYTES)


def read_lines(path: Path) -> Iterator[str]:
    rest, number = "", 1
    for chunk in read_text(path):
        *lines, rest = (rest + chunk).split("\n")
        yield from (f"{line}\n" for line in lines)
        number += len(lines)
        if len(rest) > MAX_ROW_CHARACTERS:
            raise UserError(f"{path}, line {number}: {TOO_LARGE}. Split or remove it.")
    if rest:
        yield rest


def first_character(start: bytes) -> str:
    """The first that is not white space, given a file's first bytes."""
    return start.decode(_encoding(start), "replace").lstrip()[:1]


def _encoding(start: bytes) -> str:
    for mark, encoding in _MARKS.items():
        if start.startswith(mark):
            return encoding
    # Without a mark, UTF-16 shows in the zero half of each ASCII character.
    even, odd = (start[offset:200:2].count(0) for offset in (0, 1))
    if max(even, odd) > len(start[:200]) / 4 and min(even, odd) <= max(even, odd) / 8:
        return "utf-16-le" if odd > even else "utf-16-be"
    return "utf-8"


def _line_at(text: str, position: int, first_line: int) -> int:
    return first_line + text.count("\n", 0, position)


class _WesternFallback:
    """Reads a file as Windows-1252 if, and only if, none of it is UTF-8 beyond ASCII."""

    def __init__(self, path: Path, is_allowed: bool) -> None:
        self._path, self._is_utf8 = path, not is_allowed
        self._first_stray_line = 0

    def mend(self, text: str, first_line: int) -> str:
        if text.isascii():
            return text
        self._is_utf8 = self._is_utf8 or bool(_REAL_NON_ASCII.search(text))
        is_first = not self._first_stray_line
        if is_first and (stray := _STRAY_BYTE.search(text)):
            self._first_stray_line = _line_at(text, stray.start(), first_line)
        if not self._first_stray_line:
            return text
        if self._is_utf8:
            raise UserError(
                f"{self._path}, line {self._first_stray_line}: a byte that is not UTF-8, though "
                f"other parts of the file are. Mend that line. {_SAVE_AS_UTF8}"
            )
        if foreign := _NOT_WESTERN.search(text):
            raise UserError(
                f"{self._path}, line {_line_at(text, foreign.start(), first_line)}: the text is "
                f"neither UTF-8, UTF-16 nor Windows-1252. {_SAVE_AS_UTF8}"
            )
        mended = text.encode("ascii", "surrogateescape").decode("cp1252")
        if is_first and stray:
            log.warning(
                "%s is not UTF-8, so it is read as Windows-1252. Check line %d: %r",
                *(self._path, self._first_stray_line),
                mended[max(0, stray.start() - 15) : stray.start() + 15],
            )
        return mended
