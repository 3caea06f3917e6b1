"""From what the user typed to a checked config, or to one message that says what to mend."""

from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any, TypeVar, get_args

from pydantic import BaseModel, ValidationError
from pydantic_core import ErrorDetails

from snaketune.config.origins import KeyPath, Origin, as_typed, dotted, read_yaml
from snaketune.config.schema import Config
from snaketune.config.secrets import refuse_secrets
from snaketune.errors import UserError, did_you_mean

S = TypeVar("S", bound=BaseModel)

_IDENTITY = [("model", "source"), ("data", "train"), ("eval", "sets")]


def load_config(
    given: Mapping[str, Any],
    files: Sequence[Path] = (),
    demo: Path | None = None,
    site: Path | None = None,
) -> Config:
    """Check `given`, which Snakemake merged from `files` and `--config`, as a single run."""
    values, origins = read_layers(given, files, demo, site)
    if isinstance(values.get("sweep"), Mapping) and values["sweep"]:
        raise UserError(
            f"{origins.get(('sweep',), '--config')}: this command takes one run, not a sweep. "
            "Each of a sweep's runs has its own config.yaml in results/."
        )
    return checked(Config, values, origins, files)


def read_layers(
    given: Mapping[str, Any], files: Sequence[Path], demo: Path | None, site: Path | None
) -> tuple[dict[str, Any], dict[KeyPath, Origin]]:
    """The values of `given` as they were typed, and where.

    The file `site` lies under it. So does `demo`, if the user only varies the demo's run.
    """
    layers = [site] if site else []
    if demo and not files and not _names_its_own_run(given):
        layers.insert(0, demo)
    values: dict[str, Any] = {}
    origins: dict[KeyPath, Origin] = {}
    for file in [*layers, *files]:
        file_values, file_origins = read_yaml(file)
        origins |= file_origins
        if file in layers:
            values = _merged(values, file_values)
    values = as_typed(_merged(values, given), origins)
    refuse_secrets(values, origins)
    return values, origins


def checked(
    schema: type[S], values: dict[str, Any], origins: dict[KeyPath, Origin], files: Sequence[Path]
) -> S:
    try:
        return schema.model_validate(values)
    except ValidationError as error:
        lines = [_explain(detail, origins, files) for detail in _root_causes(error.errors())]
        raise UserError("\n".join(lines)) from None


def load_config_file(file: Path) -> Config:
    return load_config(read_yaml(file)[0], [file])


def _names_its_own_run(given: Mapping[str, Any]) -> bool:
    sections = [(given[section], key) for section, key in _IDENTITY if given.get(section)]
    return any(not isinstance(values, Mapping) or key in values for values, key in sections)


def _merged(below: Mapping[str, Any], above: Mapping[str, Any]) -> dict[str, Any]:
    merged = dict(below)
    for key, value in above.items():
        under = merged.get(key)
        if isinstance(under, Mapping) and isinstance(value, Mapping | None):
            value = _merged(under, value or {})
        merged[key] = value
    return merged


def _root_causes(details: list[ErrorDetails]) -> Iterator[ErrorDetails]:
    """A misspelt key also makes the right one missing. Report it once."""
    misspelt = [detail["loc"] for detail in details if detail["type"] == "extra_forbidden"]
    for detail in details:
        *parent, name = detail["loc"] or ("",)
        offered = (_offer(path) for path in misspelt if list(path[:-1]) == parent)
        if detail["type"] != "missing" or f"Did you mean '{name}'?" not in offered:
            yield detail


def _explain(detail: ErrorDetails, origins: dict[KeyPath, Origin], files: Sequence[Path]) -> str:
    path, typed = detail["loc"], detail["input"]
    origin = origins.get(path)
    if detail["type"] == "missing":
        where = str(files[-1]) if files else "--config"
        needed = next((pair for pair in _IDENTITY if pair[:1] == path), path)
        return f"{where}: '{dotted(needed)}' is missing. Add it; config/README.md has an example."
    from_file = origin and (origin.text in (None, typed) or typed is None)
    where = str(origin) if from_file else "--config" if origin or not files else str(files[-1])
    if detail["type"] == "extra_forbidden":
        return f"{origin or where}: unknown key '{dotted(path)}'. {_offer(path)}"
    reason = detail["msg"].removeprefix("Value error, ")
    if not path:
        return f"{where}: {reason}."
    if detail["type"] == "model_type":
        reason = f"it should hold keys, such as {', '.join(_keys_under(path)[:3])}"
    shown = "" if isinstance(typed, dict) else f" is {'empty' if typed is None else repr(typed)}"
    return f"{where}: '{dotted(path)}'{shown}: {reason[0].lower()}{reason[1:]}."


def _offer(path: KeyPath) -> str:
    """The nearest key beside a misspelt one, or the right place for a misplaced one."""
    name = str(path[-1])
    homes = [home for home in _all_keys(Config) if home[-1] == name and len(home) <= 2]
    if homes:
        return f"Did you mean '{dotted(homes[0])}'?"
    return did_you_mean(_OTHER_TOOLS_NAMES.get(name, name), _keys_under(path[:-1]))


_OTHER_TOOLS_NAMES = {"learning_rate": "lr", "r": "rank", "batch_size": "samples_per_step"}


def _keys_under(path: KeyPath) -> list[str]:
    section: type[BaseModel] = Config
    for name in path:
        # List indexes and the names of evaluation sets are no fields: pass over them.
        if name in section.model_fields:
            section = section_in(section.model_fields[name].annotation) or section
    return list(section.model_fields)


def section_in(annotation: Any) -> type[BaseModel] | None:
    """The section that a type holds: itself, or the one in its list, dict or union."""
    if isinstance(annotation, type) and issubclass(annotation, BaseModel):
        return annotation
    return next(filter(None, map(section_in, get_args(annotation))), None)


def _all_keys(section: type[BaseModel]) -> Iterator[KeyPath]:
    for name, field in section.model_fields.items():
        yield (name,)
        if inner := section_in(field.annotation):
            yield from ((name, *path) for path in _all_keys(inner))
