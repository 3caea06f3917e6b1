"""The steps that make container images, and which steps run inside them."""

import platform
from pathlib import Path
from typing import Any

from snaketune.config.cluster import ClusterConfig
from snaketune.config.image import ImageConfig
from snaketune.config.registries import Reference
from snaketune.config.schema import Config
from snaketune.errors import UserError
from snaketune.images.recipe import recipe
from snaketune.images.runtimes import refuse_unmountable
from snaketune.images.squash import check_squashfs
from snaketune.pipeline.graph import Graph
from snaketune.store.step import Local, Step

IMAGE_VERSION = 1
VLLM_IMAGES = {
    "cuda": "docker://vllm/vllm-openai:v0.32.0",
    "rocm": "docker://vllm/vllm-openai-rocm:v0.32.0",
}
STAGE_OF_KIND = {
    **{kind: kind for kind in ("cast", "prepare", "train", "merge", "generate", "grade")},
    **{"problems": "prepare", "overlap": "prepare", "preflight": "train", "validate": "generate"},
}
"""For the kinds of step that can run in an image. The others are light, or need the network."""


def add_images(graph: Graph, config: Config, store: Path, root: Path) -> None:
    """Called once a run's other steps are in the graph. An image is a tool, so it is in no key."""
    cluster = config.cluster
    for step in list(graph.steps.values()):
        if not (image := _image_of(step, cluster)):
            continue
        if cluster.runtime == "host":
            # The target `image` still builds what the config names, to be pushed or used later.
            if image.kind != "file":
                _add_image(graph, image, cluster, root)
            continue
        own_files = [Path(item.path) for item in step.inputs.values() if isinstance(item, Local)]
        refuse_unmountable(cluster.runtime, [Path.cwd(), store, *own_files])
        if image.kind == "file":
            check_squashfs(ready_file(image))
            continue
        step.tools["image"] = _add_image(graph, image, cluster, root).output()
        if image.kind == "own":
            _check_trackers(config, step, image)
            step.tools.pop("packages", None)
    _tidy(graph)


def ready_file(image: ImageConfig) -> Path:
    return Path(image.source).expanduser().absolute()


def recipe_for(image: ImageConfig, root: Path, network: str | None = None) -> dict[str, Any]:
    if image.kind == "dockerfile":
        return recipe(Path(image.source).expanduser(), image.args, root)
    efa = {"EFA": "yes"} if image.source == "cuda" and network == "efa" else {}
    return recipe(root / "containers" / f"{image.source}.Dockerfile", efa | image.args, root)


def _image_of(step: Step, cluster: ClusterConfig) -> ImageConfig | None:
    stage = STAGE_OF_KIND.get(step.kind)
    image = cluster.image_for(stage) if stage else None
    if not (image and (server := step.settings.get("server"))):
        return image
    if "url" in server:
        return None
    if image.kind != "own":
        return image
    if cluster.runtime == "host":
        return None
    # Our images hold no server, and the run would find that out only after training.
    if not server["command"] and image.source in VLLM_IMAGES:
        return ImageConfig(source=VLLM_IMAGES[image.source])
    raise UserError(
        f"The image {image.source} holds no model server. Set cluster.stages.generate.image to an "
        "image that has the server's program, or to host."
    )


def _check_trackers(config: Config, step: Step, image: ImageConfig) -> None:
    default = "no" if image.source == "cpu" else "yes"
    has_trackers = image.args.get("TRACKERS", default).lower() in ("yes", "true", "1")
    if step.kind == "train" and config.train.log_to and not has_trackers:
        raise UserError(
            f"train.log_to needs packages that the image {image.source} lacks. Add "
            "`args: {TRACKERS: yes}` to it."
        )


def _add_image(graph: Graph, image: ImageConfig, cluster: ClusterConfig, root: Path) -> Step:
    options = {"builder": cluster.builder}
    settings: dict[str, Any]
    if image.kind == "registry":
        reference = Reference.parse(image.source)
        label = reference.repository.rpartition("/")[2]
        settings = {"import": str(reference), "machine": platform.machine()}
    else:
        label, settings = Path(image.source).stem, recipe_for(image, root, cluster.network)
    name = graph.name("image", label)
    made = graph.add("image", Step(name, "image", IMAGE_VERSION, settings, {}, options))
    if image.push:
        # A step of its own, so that a new tag or a refused login costs no build.
        settings = {"push": image.push, "recipe": settings}
        name, tools = graph.name("push", label), {"image": made.output()}
        graph.add("image", Step(name, "image", IMAGE_VERSION, settings, {}, options, tools))
    return made


def _tidy(graph: Graph) -> None:
    """Put images before their users, and drop the packages that an image has made needless."""
    needed = {product for step in graph.steps.values() for product in step.needs}
    for product, step in list(graph.steps.items()):
        if step.kind == "environment" and product not in needed:
            del graph.steps[product]
            graph.members["download"] = [p for p in graph.members["download"] if p != product]
    ordered = sorted(graph.steps.items(), key=lambda entry: entry[1].kind != "image")
    graph.steps.clear()
    graph.steps.update(ordered)
