"""python scripts/image.py --source cuda|rocm|cpu|DOCKERFILE|docker://NAME:TAG --output FILE.sqsh

Build or import a container image, as a file that pyxis, enroot and Apptainer all run.
A build takes its wheel folder from PIP_FIND_LINKS, and its CA bundle from PIP_CERT.
"""

import argparse
from pathlib import Path

from snaketune import ROOT, command
from snaketune.files import write_text
from snaketune.images.builders import BUILDERS
from snaketune.images.making import IMAGE_FILE, build_image, import_image, push_image
from snaketune.job import Job
from snaketune.processes import available_cores


def by_hand() -> None:
    from pydantic import ValidationError

    from snaketune.config.image import ImageConfig
    from snaketune.pipeline.image_steps import recipe_for

    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--source", required=True)
    parser.add_argument("--output", type=Path, required=True)
    parser.add_argument("--arg", action="append", default=[], metavar="NAME=VALUE")
    parser.add_argument("--push", metavar="REGISTRY/NAME:TAG")
    parser.add_argument("--builder", choices=["auto", *BUILDERS], default="auto")
    args = parser.parse_args()
    if not all("=" in entry for entry in args.arg):
        parser.error("--arg is written NAME=VALUE")
    if args.output.exists():
        parser.error(f"--output: {args.output} exists. Remove it, or name another file")
    try:
        values = dict(entry.split("=", 1) for entry in args.arg)
        image = ImageConfig(source=args.source, args=values, push=args.push)
    except ValidationError as error:
        parser.error(error.errors()[0]["msg"].removeprefix("Value error, "))
    output, cores = args.output.absolute(), available_cores()
    if image.kind in ("host", "file"):
        parser.error(f"--source: there is nothing to make from {args.source}")
    elif image.kind == "registry":
        import_image(image.source, output, args.builder, cores)
    else:
        recipe = recipe_for(image, ROOT)
        build_image(recipe, output, args.builder, cores)
        if image.push:
            push_image(recipe, image.push, args.builder)


def work(job: Job) -> None:
    settings, builder, output = job.settings, job.options["builder"], job.output / IMAGE_FILE
    if "import" in settings:
        import_image(settings["import"], output, builder, job.cores)
    elif "push" in settings:
        push_image(settings["recipe"], settings["push"], builder)
        write_text(job.output / "pushed.txt", f"{settings['push']}\n")
    else:
        build_image(settings, output, builder, job.cores)


if __name__ == "__main__":
    command.run(by_hand, work)
