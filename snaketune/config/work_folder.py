"""The config of the work folder that we run in, for Snakemake and for our own commands."""

import argparse
from collections.abc import Mapping, Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any

import yaml

from snaketune import ROOT
from snaketune.config.origins import read_yaml
from snaketune.config.runs import Runs, load_runs
from snaketune.errors import UserError

DEFAULT_FILE = Path("snaketune.yaml")


def work_folder_runs(given: Mapping[str, Any], files: Sequence[Path]) -> Runs:
    """`given` was merged from `files` and `--config`. Without files, snaketune.yaml is read."""
    if not files and DEFAULT_FILE.exists():
        given, files = _updated(_read(DEFAULT_FILE), given), [DEFAULT_FILE]
    sites = (folder / "slurm/site.yaml" for folder in (Path(), ROOT))
    site = next(filter(Path.exists, sites), None)
    return load_runs(given, files, ROOT / "config/demo.yaml", site)


def add_config_flags(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        *("--configfile", "--configfiles"),
        nargs="+",
        type=Path,
        default=[],
        metavar="FILE",
        help=f"as for snakemake; default: {DEFAULT_FILE}",
    )
    parser.add_argument(
        "--config", "-C", nargs="*", default=[], metavar="KEY=VALUE", help="as for snakemake"
    )


def runs_from_flags(args: argparse.Namespace) -> Runs:
    """What snakemake would run with the flags of `add_config_flags`."""
    from_files: dict[str, Any] = {}
    for file in args.configfile:
        from_files = _updated(from_files, _read(file))
    return work_folder_runs(_updated(from_files, parse_pairs(args.config)), args.configfile)


def parse_pairs(pairs: Sequence[str]) -> dict[str, Any]:
    """Read `--config` as Snakemake does, or the same flags would give other keys."""
    values: dict[str, Any] = {}
    for pair in pairs:
        key, equals, text = pair.partition("=")
        if not equals:
            raise UserError(f"--config {pair}: write KEY=VALUE, such as 'train={{lr: 2e-4}}'.")
        values = _updated(values, {key: _guess(text.strip("'\""))})
    return values


def _guess(text: str) -> Any:
    for number in (int, float):
        with suppress(ValueError):
            return number(text)
    if text in ("True", "False"):
        return text == "True"
    with suppress(yaml.YAMLError):
        return yaml.load(text, yaml.BaseLoader)
    return text


def _read(file: Path) -> dict[str, Any]:
    if not file.is_file():
        raise UserError(f"The config file {file} does not exist.")
    return read_yaml(file)[0]


def _updated(below: Any, above: Any) -> Any:
    if not isinstance(above, Mapping):
        return above
    under = below if isinstance(below, Mapping) else {}
    return {**under, **{key: _updated(under.get(key), value) for key, value in above.items()}}
