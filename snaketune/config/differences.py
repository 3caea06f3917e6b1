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


def flat(section: dict[str, Any]) -> Iterator[tuple[str, Any]]:
    """Each value with its dotted key."""
    return ((".".join(path), value) for path, value in leaves(section).items())


def leaves(section: Any, into_lists: bool = False) -> dict[tuple[str, ...], Any]:
    """Each value by its path. A list is one value, unless it holds sections and `into_lists`."""
    if into_lists and isinstance(section, list) and any(isinstance(x, dict) for x in section):
        section = dict(enumerate(section))
    if not isinstance(section, dict):
        return {(): section}
    return {
        (str(key), *path): value
        for key, inner in section.items()
        for path, value in leaves(inner, into_lists).items()
    }
