"""The built-in sources by name, each with the version that its product's key holds."""

from pathlib import Path
from typing import Any

from snaketune.errors import UserError, did_you_mean

MODELS = {"tiny-deepseek": 1}
DATA = {"word-problems": 1, "code-problems": 1}


def named(source: str, known: dict[str, int], key: str) -> str | None:
    """The name in `builtin:NAME`, or None for any other source."""
    if not source.startswith("builtin:"):
        return None
    if (name := source.removeprefix("builtin:")) not in known:
        raise UserError(f"{key}: there is no '{source}'. {did_you_mean(name, known)}")
    return name


def model_config() -> dict[str, Any]:
    from snaketune.builtin.tiny_deepseek import CONFIG

    return CONFIG


def write(name: str, split: str | None, folder: Path) -> None:
    folder.mkdir(parents=True, exist_ok=True)
    if name in MODELS:
        from snaketune.builtin.tiny_deepseek import write_tiny_deepseek

        write_tiny_deepseek(folder)
    else:
        from snaketune.builtin.word_problems import write_code_problems, write_word_problems

        writer = write_code_problems if name == "code-problems" else write_word_problems
        writer(folder, split or "train")
