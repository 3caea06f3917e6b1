"""The training step, with the adapter that it starts from and the environment that it needs."""

import math
import sysconfig
from pathlib import Path
from typing import Any

from snaketune.config.schema import Config
from snaketune.config.training import LoraConfig
from snaketune.errors import UserError
from snaketune.files import read_json
from snaketune.images.recipe import read_pins
from snaketune.models.families import FAMILIES
from snaketune.pipeline.graph import Graph
from snaketune.pipeline.sources import Model, hub_id
from snaketune.store.claims import RESULTS
from snaketune.store.local import describe_local
from snaketune.store.step import Input, Made, Step
from snaketune.weights.formats import ADAPTER_CONFIG, ADAPTER_WEIGHTS
from snaketune.weights.lora.adapter_settings import check_trainable

TRAIN_VERSION = 1
ENVIRONMENT_VERSION = 1
_ADAPTER_FILES = [ADAPTER_CONFIG, ADAPTER_WEIGHTS]


def add_train(
    graph: Graph, config: Config, store: Path, envs: Path, model: Model, bf16: Input, prepare: Step
) -> Step:
    inputs = {
        "model": model.weights if _reads_download(config, model) else bf16,
        "train": prepare.output("train"),
        "validation": prepare.output("validation"),
    }
    if config.lora.start_from:
        inputs["start"] = describe_local(start_folder(config), store, _ADAPTER_FILES)
    tools = {}
    if config.train.engine == "colossalai":
        tools["packages"] = _add_environment(graph, envs / "colossalai.txt")
    step = Step(
        "train",
        "train",
        TRAIN_VERSION,
        settings_for(config),
        inputs,
        options_for(config),
        tools,
        repeatable=False,
    )
    graph.link("adapter", step, "adapter")
    return graph.add("train", step)


def _reads_download(config: Config, model: Model) -> bool:
    """The layout has no say, so that it stays out of the key."""
    can = config.train.engine == "torch" and model.config.get("model_type") in FAMILIES
    if config.train.frozen_weights == "fp8" and not (can and model.is_fp8):
        raise UserError(
            "train.frozen_weights: fp8 needs the torch engine and an fp8 checkpoint of one of "
            f"{', '.join(FAMILIES)}. Leave it out. To round a bf16 model, set train.fp8_compute."
        )
    return can and config.train.frozen_weights != "bf16"


def settings_for(config: Config) -> dict[str, Any]:
    return config.train.settings() | {
        "lora": resolve_lora(config).settings(),
        "seed": config.seed,
        "precision": config.resolved_precision,
        "trust_remote_code": config.model.trust_remote_code,
    }


def options_for(config: Config) -> dict[str, Any]:
    cluster = config.cluster
    return config.train.options() | {
        "name": config.name,
        "base_model": config.model.source,
        "hub_id": hub_id(config.model.source),
        "device": cluster.device_for("train"),
        "nodes": cluster.nodes,
        "ranks_per_node": cluster.ranks,
        "oversight": cluster.oversight(),
    }


def resolve_lora(config: Config) -> LoraConfig:
    """The `lora` section, with what a starting adapter supplies."""
    lora = config.lora
    if not lora.start_from:
        return lora.model_copy(update={"alpha": lora.settings()["alpha"]})
    file = start_folder(config) / ADAPTER_CONFIG
    theirs = read_json(file)
    if not isinstance(theirs, dict) or theirs.get("peft_type") != "LORA":
        raise UserError(f"lora.start_from: {file} does not describe a LoRA adapter.")
    try:
        check_trainable(theirs, file)
    except UserError as error:
        raise UserError(f"lora.start_from: {error}") from None
    rank, targets = theirs.get("r", 8), theirs.get("target_modules") or lora.targets
    # rsLoRA divides by the rank's root, which is plain LoRA with another alpha.
    alpha = theirs.get("lora_alpha", 8) * (math.sqrt(rank) if theirs.get("use_rslora") else 1)
    supplied = {
        "rank": rank,
        "alpha": float(alpha),
        "targets": [targets] if isinstance(targets, str) else sorted(set(targets)),
    }
    for name in sorted(lora.model_fields_set & supplied.keys()):
        if getattr(lora, name) and lora.settings()[name] != supplied[name]:
            raise UserError(
                f"lora.{name} is {getattr(lora, name)}, but the adapter in lora.start_from has "
                f"{supplied[name]}. Leave lora.{name} out."
            )
    return lora.model_copy(update=supplied)


def start_folder(config: Config) -> Path:
    typed = Path(config.lora.start_from or "").expanduser()
    if typed.parent.resolve() == (RESULTS / config.name).resolve():
        raise UserError(
            f"lora.start_from: {typed} is this run's own result, so each run would train once "
            "more. Give the new run another `name`."
        )
    for name in _ADAPTER_FILES:
        if not (typed / name).is_file():
            raise UserError(f"lora.start_from: {typed / name} does not exist. Name a PEFT adapter.")
    # Resolved now, since a link in results/ can move while this run queues.
    return typed.resolve()


def _add_environment(graph: Graph, pins: Path) -> Made:
    settings = {
        "packages": read_pins(pins),
        "python": f"{sysconfig.get_python_version()} {sysconfig.get_platform()}",
    }
    step = Step(f"environment.{pins.stem}", "environment", ENVIRONMENT_VERSION, settings, {})
    return graph.add("download", step).output()
