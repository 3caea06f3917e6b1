"""Find and run the container tools."""

import shutil
import subprocess
from pathlib import Path

import pytest
from installed import need_image_tools

from snaketune import ROOT
from snaketune.config.image import ImageConfig
from snaketune.images.making import build_image
from snaketune.pipeline.images import recipe_for

RUNTIMES = ["apptainer", "enroot", "pyxis"]
SLOW = [pytest.mark.slow, pytest.mark.xdist_group("images")]


def need_runtime(name):
    """No distribution packages enroot or pyxis, so they may be missing even in CI."""
    if name == "apptainer":
        need_image_tools(name)
    elif not shutil.which("enroot"):
        pytest.skip("enroot is not installed")
    elif name == "pyxis" and not pyxis_plugin():
        pytest.skip("spank_pyxis.so is not in lib/slurm beside enroot's bin")


def pyxis_plugin():
    if not (enroot := shutil.which("enroot")):
        return None
    prefix = Path(enroot).parents[1]
    patterns = ("lib*/slurm/spank_pyxis.so", "lib/*/slurm/spank_pyxis.so")
    return next((found for pattern in patterns for found in prefix.glob(pattern)), None)


def output_of(*words, stderr=subprocess.PIPE, **options):
    pipes = {"stdout": subprocess.PIPE, "stderr": stderr}
    done = subprocess.run(words, text=True, timeout=2400, **pipes, **options)
    assert done.returncode == 0, f"{done.stdout}{done.stderr or ''}"
    return done.stdout.strip()


def all_output_of(*words, **options):
    return output_of(*words, stderr=subprocess.STDOUT, **options)


def build_with(builder, dockerfile, image):
    build_image(recipe_for(ImageConfig(source=str(dockerfile)), ROOT), image, builder, 2)


def add_base_image(name, rootfs):
    """Put a folder or a tar file into Buildah's and Podman's storage, with no registry."""
    container = output_of("buildah", "from", "scratch")
    output_of("buildah", "add", "--quiet", container, rootfs, "/")
    output_of("buildah", "commit", "--quiet", "--rm", container, name)
