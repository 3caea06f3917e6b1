"""Turn a checkpoint that training kept into a PEFT adapter, one strip at a time."""

import shutil
from pathlib import Path

from snaketune.errors import UserError
from snaketune.files import hash_file, read_json, replacing
from snaketune.store.checkpoints import RECORD, SavedSteps
from snaketune.weights.formats import ADAPTER_CONFIG, ADAPTER_WEIGHTS
from snaketune.weights.tensors.tensor_file import header_bytes, read_header


def find_checkpoint(training_state: Path, step: int) -> Path:
    saved = SavedSteps(training_state)
    kept = [each for each in saved.steps() if (saved.path(each) / RECORD).is_file()]
    if step in kept:
        return saved.path(step)
    fix = "List those, or train again with `-R train`, which then keeps the listed steps."
    if not kept:
        fix = "Train again with `-R train`, which then keeps the listed steps."
    elif step > kept[-1]:
        fix = f"It ended at step {kept[-1]}."
    raise UserError(
        f"eval.checkpoints: training has no checkpoint of step {step}. "
        f"The steps that it kept: {', '.join(map(str, kept)) or 'none'}. {fix}"
    )


def write_adapter(checkpoint: Path, final_adapter: Path, output: Path) -> None:
    """Every checkpoint of a run has the final adapter's config."""
    tensors = []
    for name, digest in read_json(checkpoint / RECORD)["files"].items():
        path = checkpoint / name
        if not path.is_file() or hash_file(path) != digest:
            raise UserError(
                f"{path} is damaged. Take its step out of eval.checkpoints, or train again with "
                "`-R train`."
            )
        # The optimiser's moments are NAME:exp_avg and NAME:exp_avg_sq.
        tensors += [tensor for tensor in read_header(path).values() if ":" not in tensor.name]
    # By name, so that the bytes do not depend on which rank held what.
    tensors.sort(key=lambda tensor: tensor.name)
    with replacing(output / ADAPTER_WEIGHTS) as partial, partial.open("wb") as file:
        file.write(header_bytes(tensor.spec for tensor in tensors))
        for tensor in tensors:
            file.writelines(strip.data for _, strip in tensor.strips())
    shutil.copyfile(final_adapter / ADAPTER_CONFIG, output / ADAPTER_CONFIG)
