"""What a model folder holds beside its weights: config, tokenizer, templates, code, licence."""

import copy
from pathlib import Path
from typing import Any

from snaketune import files
from snaketune.errors import UserError
from snaketune.weights import formats
from snaketune.weights.checkpoint import read_object
from snaketune.weights.formats import ADAPTER_CONFIG

SUFFIXES = {".json", ".jinja", ".txt", ".model", ".tiktoken", ".py"}
STATS = "merge_stats.json"
# These describe the input, and would mislead a loader about the output.
LEFT_BEHIND = {"config.json", ADAPTER_CONFIG, STATS}


def side_files(folder: Path) -> list[str]:
    """Their paths under `folder`, without config.json and the index."""
    names = []
    for path in sorted([*folder.iterdir(), *folder.glob("additional_chat_templates/*")]):
        wanted = path.suffix in SUFFIXES or path.name.startswith(("LICENSE", "NOTICE"))
        stale = path.name in LEFT_BEHIND or path.name.endswith(".index.json")
        if not wanted or stale or path.name.startswith(".") or path.is_dir():
            continue
        with path.open("rb") as file:
            if file.read(23) == b"version https://git-lfs":
                raise UserError(f"{path} is a Git LFS pointer. Run `git lfs pull`.")
        names.append(str(path.relative_to(folder)))
    return names


def copy_side_file(name: str, source: Path, output: Path) -> None:
    if name == "tokenizer_config.json":
        settings = read_object(source / name)
        if (pruned := without_missing_code(settings, source)) != settings:
            files.write_json(output / name, pruned)
            return
    with files.replacing(output / name) as partial:
        partial.write_bytes((source / name).read_bytes())


def without_quantization(config: dict[str, Any]) -> dict[str, Any]:
    config = copy.deepcopy(config)
    for section in formats.sections(config):
        for key in formats.QUANTIZATION_KEYS:
            section.pop(key, None)
        for key in ("dtype", "torch_dtype"):
            if "float8" in str(section.get(key)):
                section[key] = "bfloat16"
    return config


def without_missing_code(config: dict[str, Any], folder: Path) -> dict[str, Any]:
    """Drop the `auto_map` entries whose files are absent, as when remote code was not allowed."""

    def is_there(reference: Any) -> bool:
        if isinstance(reference, list):
            return all(is_there(item) for item in reference if item)
        in_other_repository = "--" in reference
        return in_other_repository or (folder / f"{reference.rpartition('.')[0]}.py").exists()

    entries = config.get("auto_map")
    if isinstance(entries, dict):
        entries = {name: entry for name, entry in entries.items() if is_there(entry)}
    elif entries and not is_there(entries):
        entries = None
    pruned = {**config, "auto_map": entries}
    if not entries:
        del pruned["auto_map"]
    return pruned
