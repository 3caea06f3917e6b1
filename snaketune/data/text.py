"""The text of a file, whatever its compression, encoding and line ends."""

import codecs
import gzip
import io
import zlib
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import TextIO, cast

from snaketune.data.row import MAX_ROW_CHARACTERS, TOO_LARGE
from snaketune.errors import UserError

_CHUNK_CHARACTERS = 1 << 20
# A decoder's own error knows no line, so bad bytes become a mark that no valid text can hold.
_UNDECODABLE = "\udcff"
codecs.register_error("mark", lambda error: (_UNDECODABLE, cast(UnicodeDecodeError, error).end))
_NAME_THE_ENCODING = (
    "Save the file as UTF-8, or name its encoding: `encoding: cp1252` beside its `source`, or "
    "--encoding cp1252."
)


@contextmanager
def open_bytes(path: Path) -> Iterator[io.BufferedReader]:
    """The file's bytes, unpacked if it is gzipped, whatever its name."""
    with path.open("rb") as file:
        if file.peek(2)[:2] != b"\x1f\x8b":
            yield file
            return
        try:
            with gzip.GzipFile(fileobj=file) as unpacked:
                yield cast(io.BufferedReader, unpacked)
        except (EOFError, zlib.error, gzip.BadGzipFile) as error:
            raise UserError(f"{path} is a damaged gzip file ({error}). Copy it again.") from None


def read_text(path: Path, encoding: str | None) -> Iterator[str]:
    """The text in chunks, with every line end as `\\n`."""
    return _read(path, encoding, lambda file: file.read(_CHUNK_CHARACTERS))


def read_lines(path: Path, encoding: str | None) -> Iterator[str]:
    lines = _read(path, encoding, lambda file: file.readline(MAX_ROW_CHARACTERS + 1))
    for number, line in enumerate(lines, 1):
        if len(line) > MAX_ROW_CHARACTERS and not line.endswith("\n"):
            raise UserError(f"{path}, line {number}: {TOO_LARGE}. Split or remove it.")
        yield line


def _read(path: Path, encoding: str | None, read: Callable[[TextIO], str]) -> Iterator[str]:
    with open_bytes(path) as stream:
        codec, line = _codec(stream.peek(2), encoding), 1
        faults = {
            _UNDECODABLE: f"not {codec.removesuffix('-sig').upper()}",
            "\0": "a NUL, so this is no JSON, Parquet, CSV or TSV, or it has another encoding",
        }
        file = io.TextIOWrapper(stream, codec, errors="mark")
        while True:
            try:
                text = read(file)
            except UnicodeError:  # UTF-16 and UTF-32 without a byte order mark.
                text = _UNDECODABLE
            for mark, cause in faults.items():
                if mark in text:
                    line += text.count("\n", 0, text.index(mark))
                    raise UserError(f"{path}, line {line}: {cause}. {_NAME_THE_ENCODING}")
            if not text:
                return
            yield text
            line += text.count("\n")


def first_character(start: bytes, encoding: str | None) -> str:
    """The first that is not white space, given a file's first bytes."""
    return start.decode(_codec(start, encoding), "replace").lstrip()[:1]


def _codec(start: bytes, named: str | None) -> str:
    has_mark = start.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE))
    codec = codecs.lookup(named or ("utf-16" if has_mark else "utf-8")).name
    return "utf-8-sig" if codec == "utf-8" else codec
