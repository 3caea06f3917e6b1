"""Which files hold a data set's rows, in a folder and on the Hub alike."""

from pathlib import PurePosixPath

JSON_SUFFIXES = (".jsonl", ".ndjson", ".json")
TABLE_SUFFIXES = (".csv", ".tsv")
SUFFIXES = (".parquet", *JSON_SUFFIXES, *TABLE_SUFFIXES)
"""Best first."""
_NOT_DATA = ("dataset_info.json", "dataset_infos.json", "dataset_dict.json", "state.json")


def suffix(name: str) -> str:
    """Under any gzip."""
    return PurePosixPath(name.lower().removesuffix(".gz")).suffix


def holds_rows(name: str) -> bool:
    return suffix(name) in SUFFIXES and PurePosixPath(name).name not in _NOT_DATA
