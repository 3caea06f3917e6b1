"""Build or import a container image, as a file that pyxis, enroot and Apptainer all run.

A build takes its wheel folder from PIP_FIND_LINKS, and its CA bundle from PIP_CERT.
"""

import argparse
from pathlib import Path

from pydantic import ValidationError

from snaketune import ROOT
from snaketune.config.image import ImageConfig
from snaketune.images.making import build_image, import_image
from snaketune.pipeline.images import recipe_for
from snaketune.processes import available_cores


def add_flags(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "--source", required=True, help="cuda, rocm, cpu, a Dockerfile, or docker://NAME:TAG"
    )
    parser.add_argument("--output", type=Path, required=True, metavar="FILE.sqsh")
    parser.add_argument("--arg", action="append", default=[], metavar="NAME=VALUE")


def main(args: argparse.Namespace) -> None:
    if not all("=" in entry for entry in args.arg):
        args.error("--arg is written NAME=VALUE")
    if args.output.exists():
        args.error(f"--output: {args.output} exists. Remove it, or name another file")
    try:
        image = ImageConfig(source=args.source, args=dict(arg.split("=", 1) for arg in args.arg))
    except ValidationError as error:
        args.error(error.errors()[0]["msg"].removeprefix("Value error, "))
    output, cores = args.output.absolute(), available_cores()
    if image.kind in ("host", "file"):
        args.error(f"--source: there is nothing to make from {args.source}")
    elif image.kind == "registry":
        import_image(image.source, output, "auto", cores)
    else:
        build_image(recipe_for(image, ROOT), output, "auto", cores)
