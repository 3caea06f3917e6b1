"""The work of an image step: build, import or push."""

import logging
import os
import shutil
import tempfile
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from snaketune.config.registries import Reference
from snaketune.errors import UserError
from snaketune.files import hash_json
from snaketune.images.builders import Builder, find_builder
from snaketune.images.importing import import_with_enroot, unpack_with_apptainer
from snaketune.images.recipe import write_context
from snaketune.images.squash import find_mksquashfs, squash

log = logging.getLogger(__name__)

IMAGE_FILE = "image.sqsh"


def build_image(recipe: Mapping[str, Any], output: Path, builder_name: str, cores: int) -> None:
    find_mksquashfs()
    builder = _needed_builder(builder_name)
    _build(builder, recipe)
    with tempfile.TemporaryDirectory(prefix="snaketune-") as scratch:
        rootfs = _new_rootfs(scratch)
        squash(rootfs, builder.unpack(_tag(recipe), rootfs), output, cores)
    log.info("Wrote %s", output)


def import_image(name: str, output: Path, builder_name: str, cores: int) -> None:
    find_mksquashfs()
    reference, builder = Reference.parse(name), find_builder(builder_name)
    with tempfile.TemporaryDirectory(prefix="snaketune-") as scratch:
        rootfs = _new_rootfs(scratch)
        if builder:
            builder.pull(reference)
            squash(rootfs, builder.unpack(str(reference), rootfs), output, cores)
        elif shutil.which("enroot"):
            import_with_enroot(reference, output, Path(scratch))
        elif shutil.which("apptainer"):
            squash(rootfs, unpack_with_apptainer(reference, rootfs), output, cores)
        else:
            raise UserError(
                f"Importing {reference} needs Docker, Podman, Buildah, enroot or Apptainer, and "
                f"none works on {os.uname().nodename}. If the compute nodes have one, set "
                "cluster.stages.image.local: false."
            )
    log.info("Wrote %s", output)


def push_image(recipe: Mapping[str, Any], destination: str, builder_name: str) -> None:
    builder, reference = _needed_builder(builder_name), Reference.parse_destination(destination)
    if not builder.has(_tag(recipe)):
        log.info("%s no longer has the image's layers, or built them elsewhere", builder.program)
        _build(builder, recipe)
    builder.push(_tag(recipe), reference)
    log.info("Pushed %s", reference)


def _build(builder: Builder, recipe: Mapping[str, Any]) -> None:
    log.info("Building %s with %s", _tag(recipe), builder.program)
    with tempfile.TemporaryDirectory(prefix="snaketune-") as scratch:
        # Inside a private folder, since an index's address may hold a password.
        context = Path(scratch, "context")
        write_context(recipe["files"], context)
        builder.build(context, recipe["args"], _tag(recipe))


def _tag(recipe: Mapping[str, Any]) -> str:
    return f"localhost/snaketune:{hash_json(recipe)[:20]}"


def _new_rootfs(scratch: str) -> Path:
    rootfs = Path(scratch, "rootfs")
    rootfs.mkdir()
    return rootfs


def _needed_builder(name: str) -> Builder:
    if builder := find_builder(name):
        return builder
    raise UserError(
        f"Building an image needs Docker, Podman or Buildah, and none works on "
        f"{os.uname().nodename}. If the compute nodes have one, set cluster.stages.image.local: "
        "false. Or run `snaketune image` on another machine, and name its .sqsh in cluster.image."
    )
