"""What several resolved configs share, and where they part."""

from collections.abc import Iterator
from typing import Any


def common_and_own(sections: list[dict[str, Any]]) -> tuple[dict[str, Any], list[dict[str, Any]]]:
    """What all sections have, and what each has beside that."""
    common: dict[str, Any] = {}
    own: list[dict[str, Any]] = [{} for _ in sections]
    for key in dict.fromkeys(key for section in sections for key in section):
        values: list[Any] = [section.get(key) for section in sections]
        if all(value == values[0] for value in values):
            common[key] = values[0]
            continue
        if all(isinstance(value, dict) for value in values):
            common[key], values = common_and_own(values)
        for changes, value in zip(own, values, strict=True):
            if value not in (None, {}):
                changes[key] = value
    return common, own


def flat(section: dict[str, Any], above: str = "") -> Iterator[tuple[str, Any]]:
    """Each value with its dotted key."""
    for key, value in section.items():
        if isinstance(value, dict):
            yield from flat(value, f"{above}{key}.")
        else:
            yield f"{above}{key}", value
