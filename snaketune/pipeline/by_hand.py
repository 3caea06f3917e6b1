"""The training job for a user who runs scripts/train.py without the workflow and its store."""

from pathlib import Path

from snaketune.config.schema import Config
from snaketune.errors import UserError
from snaketune.files import read_json, write_json
from snaketune.job import Job
from snaketune.pipeline.layout import check_layout
from snaketune.pipeline.train_steps import options_for, settings_for, start_folder
from snaketune.processes import available_cores
from snaketune.store.local import describe_local


def train_job(config: Config, model: Path, samples: Path, output: Path) -> Job:
    check_layout(config, read_json(model / "config.json"))
    inputs = {"model": model, "train": samples / "train", "validation": samples / "validation"}
    if config.lora.start_from:
        inputs["start"] = start_folder(config)
    for path in inputs.values():
        if not path.is_dir():
            raise UserError(
                f"{path} does not exist. --samples names scripts/prepare.py's --output."
            )
    output, settings = output.absolute(), settings_for(config)
    state = output / "state"
    stamp = settings | {name: describe_local(path, state).digest for name, path in inputs.items()}
    if (state / "stamp.json").exists():
        earlier = read_json(state / "stamp.json")
        if changed := [key for key in stamp | earlier if stamp.get(key) != earlier.get(key)]:
            raise UserError(f"{output} holds a run with another {changed[0]}. Name a new --output.")
    elif (output / "adapter").exists():
        raise UserError(f"{output} already holds an adapter. Name a new --output.")
    write_json(state / "stamp.json", stamp)
    paths = {name: path.absolute() for name, path in inputs.items()}
    return Job(paths, settings, options_for(config), output, state, training_cores(config))


def training_cores(config: Config) -> int:
    return config.cluster.stages.train.cpus or config.cluster.cpus or available_cores()
