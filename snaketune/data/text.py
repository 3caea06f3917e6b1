"""The text of a file, whatever its compression, encoding and line ends."""

import codecs
import gzip
import io
import zlib
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import IO, cast

from snaketune.data.row import MAX_ROW_CHARACTERS, TOO_LARGE
from snaketune.errors import UserError

_CHUNK_BYTES = 1 << 20
_NAME_THE_ENCODING = (
    "Save the file as UTF-8, or name its encoding: `encoding: cp1252` beside its `source`, or "
    "--encoding cp1252."
)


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


def read_text(path: Path, encoding: str | None) -> Iterator[str]:
    """The text in chunks, with every line end as `\\n`."""
    with open_bytes(path) as file:
        chunk, line = file.read(_CHUNK_BYTES), 1
        codec = _codec(chunk, encoding)
        decoder = io.IncrementalNewlineDecoder(codecs.getincrementaldecoder(codec)(), True)
        while True:
            try:
                text = decoder.decode(chunk, final=not chunk)
            except UnicodeError as error:
                if isinstance(error, UnicodeDecodeError):
                    line += error.object[: error.start].decode(codec, "replace").count("\n")
                name = codec.removesuffix("-sig").upper()
                raise UserError(f"{path}, line {line}: not {name}. {_NAME_THE_ENCODING}") from None
            if "\0" in text:
                line += text.count("\n", 0, text.index("\0"))
                raise UserError(
                    f"{path}, line {line}: a NUL, so this is no JSON, Parquet, CSV or TSV, or it "
                    f"has another encoding. {_NAME_THE_ENCODING}"
                )
            yield text
            line += text.count("\n")
            if not chunk:
                return
            chunk = file.read(_CHUNK_BYTES)


def read_lines(path: Path, encoding: str | None) -> Iterator[str]:
    rest, number = "", 1
    for chunk in read_text(path, encoding):
        *lines, rest = (rest + chunk).split("\n")
        yield from (f"{line}\n" for line in lines)
        number += len(lines)
        if len(rest) > MAX_ROW_CHARACTERS:
            raise UserError(f"{path}, line {number}: {TOO_LARGE}. Split or remove it.")
    if rest:
        yield rest


def first_character(start: bytes, encoding: str | None) -> str:
    """The first that is not white space, given a file's first bytes."""
    return start.decode(_codec(start, encoding), "replace").lstrip()[:1]


def _codec(start: bytes, named: str | None) -> str:
    has_mark = start.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE))
    codec = codecs.lookup(named or ("utf-16" if has_mark else "utf-8")).name
    return "utf-8-sig" if codec == "utf-8" else codec
