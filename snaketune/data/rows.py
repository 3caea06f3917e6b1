"""The rows of a file or a folder, in whichever format each file has."""

from collections import Counter
from collections.abc import Callable, Iterator
from pathlib import Path

from snaketune.data.json_rows import read_json_rows
from snaketune.data.row import Row
from snaketune.data.table_rows import read_table_rows
from snaketune.data.text import first_character, open_bytes
from snaketune.data_files import JSON_SUFFIXES, SUFFIXES, TABLE_SUFFIXES, holds_rows, suffix
from snaketune.errors import UserError
from snaketune.store.local import visible_files

_OTHER_FORMATS = {
    b"PK\x03\x04": "a workbook or a zip archive. Save it as CSV UTF-8, or unpack it",
    b"\xd0\xcf\x11\xe0": "an Excel workbook. Save it as CSV UTF-8",
    b"\x28\xb5\x2f\xfd": "packed with zstd. Unpack it, or use gzip",
    b"\xfd7zXZ": "packed with xz. Unpack it, or use gzip",
    b"BZh91AY": "packed with bzip2. Unpack it, or use gzip",
    b"ARROW1": "an Arrow file. Save it as Parquet",
    b"\xff\xff\xff\xff": "an Arrow file. Save it as Parquet",
    b"version https://git-lfs": "a Git LFS pointer, not the data. Run `git lfs pull`",
}


def read_rows(
    path: Path,
    encoding: str | None,
    is_known: Callable[[str], bool],
    skipped: Counter[str],
    every_column: bool = False,
) -> Iterator[Row]:
    """Every row, in order. `is_known` says which column names matter: in Parquet, the others
    are left unread unless `every_column` is set.

    Lines that are no rows are counted in `skipped`, as `blank` or `title`.
    """
    for file in data_files(path):
        with open_bytes(file) as stream:
            start = stream.read(4096)
        for magic, what in _OTHER_FORMATS.items():
            if start.startswith(magic):
                raise UserError(f"{file} is {what}.")
        if start.startswith(b"PAR1"):
            from snaketune.data.parquet_rows import read_parquet_rows

            yield from read_parquet_rows(file, lambda name: every_column or is_known(name))
        elif _is_json(file, first_character(start, encoding)):
            yield from read_json_rows(file, encoding, skipped)
        else:
            yield from read_table_rows(file, encoding, is_known, skipped)


def data_files(path: Path) -> list[Path]:
    if not path.exists():
        raise UserError(f"{path} does not exist.")
    if not path.is_dir():
        return [path]
    files = list(map(Path, filter(holds_rows, visible_files(path))))
    if not files:
        raise UserError(f"{path} holds no file that ends in {', '.join(SUFFIXES)} or those + .gz.")
    return [path / name for name in sorted(files)]


def _is_json(file: Path, first: str) -> bool:
    # A table's title can start with a bracket, but hardly with a brace.
    openers = "{" if suffix(file.name) in TABLE_SUFFIXES else "{["
    return suffix(file.name) in JSON_SUFFIXES or first in tuple(openers)
