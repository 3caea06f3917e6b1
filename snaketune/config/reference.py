"""python -m snaketune.config.reference

Write the tables of config/README.md, and config/schema.json. Tests check that they are current.
"""

import json
from collections.abc import Iterator
from pathlib import Path
from typing import Literal, get_args, get_origin

from pydantic import BaseModel
from pydantic.fields import FieldInfo

from snaketune.config.json_schema import json_schema
from snaketune.config.loading import section_in
from snaketune.config.schema import Config
from snaketune.files import write_json

MARKER = "<!-- Below is written by `python -m snaketune.config.reference`. -->\n"


def with_reference(page: str) -> str:
    return page.partition(MARKER)[0] + MARKER + "".join(_tables(Config, "", {}))


def _tables(section: type[BaseModel], path: str, seen: dict[type, str]) -> Iterator[str]:
    """A section's table, then those of its sections. Keys that were listed are not repeated."""
    earlier = next((kind for kind in section.__mro__ if kind in seen), None)
    inherited = getattr(earlier, "model_fields", {})
    fields = {name: field for name, field in section.model_fields.items() if name not in inherited}
    rows = [_row(name, field) for name, field in fields.items() if field.description]
    for kind in section.__mro__:
        if kind is not BaseModel and getattr(kind, "model_fields", None):
            seen.setdefault(kind, path)
    if rows or earlier:
        yield f"\n## {f'`{path}`' if path else 'Top level'}\n"
    if earlier:
        names = ", ".join(f"`{name}`" for name in inherited)
        yield f"\nAs under `{seen[earlier]}`: {names}.\n"
    if rows:
        yield "\n| key | default | meaning |\n|---|---|---|\n" + "".join(rows)
    for name, field in fields.items():
        if inner := section_in(field.annotation):
            suffix = ".NAME" if get_origin(field.annotation) is dict else ""
            yield from _tables(inner, f"{path}.{name}{suffix}".lstrip("."), seen)


def _row(name: str, field: FieldInfo) -> str:
    value = None if field.is_required() else field.get_default(call_default_factory=True)
    default = "" if value in (None, [], {}) else f"`{json.dumps(value)}`".replace('"', "")
    meaning = " ".join(str(field.description).split())
    if get_origin(field.annotation) is Literal:
        meaning = f"{' or '.join(f'`{c}`' for c in get_args(field.annotation))}. {meaning}"
    return f"| `{name}` | {'required' if field.is_required() else default} | {meaning} |\n"


if __name__ == "__main__":
    readme = Path("config/README.md")
    readme.write_text(with_reference(readme.read_text(encoding="utf-8")), encoding="utf-8")
    write_json(Path("config/schema.json"), json_schema())
