"""Which of a data set's files, on the Hub or in a folder, hold one configuration's split."""

import logging
import re
from collections.abc import Collection
from pathlib import Path
from typing import Any

import yaml

from snaketune.data_files import SUFFIXES, holds_rows, suffix
from snaketune.errors import UserError, did_you_mean
from snaketune.files import is_inside
from snaketune.sources.model_files import ReadFile
from snaketune.store.local import visible_files

log = logging.getLogger(__name__)

# The words that the Hub itself takes for a split, in a file's or a folder's name.
_SPLIT_WORDS = {
    "train": ("train", "training"),
    "validation": ("validation", "valid", "dev", "val"),
    "test": ("test", "testing", "eval", "evaluation"),
}


def dataset_files(
    names: Collection[str], read: ReadFile, where: str, config: str | None, split: str
) -> list[str]:
    files = _split(_splits(names, read, where, config), split, where)
    # A repository that offers a split in two formats must not count it twice.
    best = min(map(suffix, files), key=SUFFIXES.index)
    return [name for name in files if suffix(name) == best]


def folder_files(folder: Path, config: str | None, split: str | None, default: str) -> list[str]:
    """As on the Hub. But unless a split is named, a folder that is all one split is read whole."""
    names, where = visible_files(folder), str(folder)
    splits = _splits(names, lambda name: (folder / name).read_bytes(), where, config)
    is_declared = "README.md" in names and _declared_configs((folder / "README.md").read_bytes())
    files = list(filter(holds_rows, names))
    if split or config or is_declared or list(splits.values()) != [files]:
        files = _split(splits, split or default, where)
    # Formats may be mixed, but a file that was converted counts once.
    by_stem = {_stem(name): name for name in sorted(files, key=_rank, reverse=True)}
    others = (name for each in splits.values() if each != files for name in each)
    if not config and (unread := set(filter(holds_rows, names)) - {*by_stem.values(), *others}):
        log.warning("Of %s, these files are not read: %s", folder, ", ".join(sorted(unread)[:9]))
    return sorted(by_stem.values())


def _rank(name: str) -> int:
    return SUFFIXES.index(suffix(name))


def _stem(name: str) -> str:
    return name[: name.lower().rindex(suffix(name))]


def _splits(
    names: Collection[str], read: ReadFile, where: str, config: str | None
) -> dict[str, list[str]]:
    data = sorted(n for n in names if holds_rows(n) and is_inside(n) and not n.startswith("."))
    declared = _declared_configs(read("README.md")) if "README.md" in names else []
    if declared:
        splits = _declared_splits(_choose(declared, config, where), data)
    elif config and config != "default":
        splits = _splits_by_name([name for name in data if name.startswith(f"{config}/")])
    else:
        splits = _splits_by_name(data)
    splits = {name: files for name, files in splits.items() if files}
    if not splits:
        part = f" for configuration '{config}'" if config else ""
        raise UserError(f"{where} has no {', '.join(SUFFIXES)} files{part}.")
    return splits


def _split(splits: dict[str, list[str]], split: str, where: str) -> list[str]:
    found = [name for name in splits if name.lower() == split.lower()]
    if not found:
        raise UserError(
            f"{where} has no split '{split}'. Write {{source: ..., split: NAME}}. "
            + did_you_mean(split, splits)
        )
    return splits[split if split in found else found[0]]


def _declared_configs(card: bytes) -> list[dict[str, Any]]:
    front = re.match(r"\s*---\s*\n(.*?)\n---", card.decode("utf-8-sig", "replace"), re.DOTALL)
    try:
        # As text, so that a configuration named 2024 can be asked for.
        fields = yaml.load(front[1], yaml.BaseLoader) if front else None
    except yaml.YAMLError:
        return []
    configs = fields.get("configs") if isinstance(fields, dict) else None
    return [entry for entry in configs or [] if isinstance(entry, dict) and "config_name" in entry]


def _choose(declared: list[dict[str, Any]], config: str | None, where: str) -> dict[str, Any]:
    by_name = {entry["config_name"]: entry for entry in declared}
    if config is None:
        marked = [entry for entry in declared if entry.get("default", "").lower() == "true"]
        if chosen := marked or (declared if len(declared) == 1 else []):
            return chosen[0]
        if "default" not in by_name:
            raise UserError(
                f"{where} has several configurations: {', '.join(by_name)}. "
                "Write {source: ..., config: NAME}."
            )
    elif config not in by_name:
        raise UserError(f"{where} has no configuration '{config}'. {did_you_mean(config, by_name)}")
    return by_name[config or "default"]


def _declared_splits(entry: dict[str, Any], data: list[str]) -> dict[str, list[str]]:
    folder = f"{entry['data_dir'].strip('/')}/" if entry.get("data_dir") else ""
    declared = entry.get("data_files")
    if not declared:
        return _splits_by_name([name for name in data if name.startswith(folder)])
    if isinstance(declared, dict):
        patterns = declared
    elif isinstance(declared, list) and isinstance(declared[0], dict):
        patterns = {item["split"]: item["path"] for item in declared}
    else:
        patterns = {"train": declared}
    return {split: _matching(globs, folder, data) for split, globs in patterns.items()}


def _matching(globs: str | list[str], folder: str, data: list[str]) -> list[str]:
    # Unlike fnmatch's, the Hub's `*` stops at a slash.
    wildcards = {"**/": "(?:.*/)?", "**": ".*", "*": "[^/]*", "?": "[^/]"}
    patterns = []
    for glob in [globs] if isinstance(globs, str) else globs:
        pieces = re.split(r"(\*\*/|\*\*|\*|\?|\[[^\]]+\])", folder + glob.removeprefix("./"))
        patterns.append(
            "".join(
                wildcards.get(piece, piece) if index % 2 else re.escape(piece)
                for index, piece in enumerate(pieces)
            )
        )
    return [name for name in data if re.fullmatch("|".join(patterns), name)]


def _splits_by_name(data: list[str]) -> dict[str, list[str]]:
    splits: dict[str, list[str]] = {}
    for name in data:
        if sharded := re.fullmatch(r"data/(\w+)-\d{5}-of-\d{5}.*", name):
            splits.setdefault(sharded[1], []).append(name)
    if splits:
        return splits
    for split, words in _SPLIT_WORDS.items():
        pattern = rf"(^|[-._ 0-9/])({'|'.join(words)})[-._ 0-9/]"
        splits[split] = [name for name in data if re.search(pattern, name.lower())]
    return splits if any(splits.values()) else {"train": data}
