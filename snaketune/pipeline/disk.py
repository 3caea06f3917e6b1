"""Estimates of what each step adds to the store."""

from pathlib import Path

from snaketune.models.anatomy import anatomy_of
from snaketune.pipeline.sources import Model
from snaketune.store.local import visible_files
from snaketune.store.plan import Plan
from snaketune.store.product import Product
from snaketune.store.step import Input, Local, Step

# Five bytes for each token, from text that may be compressed.
_PREPARED_PER_BYTE = 3


def bytes_to_write(plan: Plan, step: Step, model: Model) -> int | None:
    """None where the config and the lock say too little. What a partial step has is left out."""
    whole = _size(plan, step, model)
    if whole is None:
        return None
    files = Product(plan.store, step.product).folder.rglob("*")
    return max(0, whole - sum(path.stat().st_size for path in files if path.is_file()))


def _size(plan: Plan, step: Step, model: Model) -> int | None:
    if step.kind == "download":
        return _published(plan, step.output())
    if step.kind in ("cast", "merge"):
        stored = model.config.get("dtype") or model.config.get("torch_dtype")
        width = 1 if model.is_fp8 else 4 if stored == "float32" else 2
        wanted = 1 if step.settings.get("dtype") == "fp8" else 2
        size = _published(plan, model.weights)
        return size and size * wanted // width
    if step.kind == "prepare":
        data = [source for source in step.inputs.values() if source != model.tokenizer]
        return _PREPARED_PER_BYTE * sum(_published(plan, source) or 0 for source in data) or None
    if step.kind == "train" and (shape := anatomy_of(model.config)):
        lora = step.settings["lora"]
        values = shape.adapter_values(lora["targets"], lora["rank"])
        # One more while it is being written. Each holds the adapter and two moments, in fp32.
        checkpoints = (
            step.options["keep_checkpoints"] + len(step.options.get("scored_steps", ())) + 1
        )
        return 4 * values * (1 + 3 * checkpoints)
    return None


def _published(plan: Plan, source: Input) -> int | None:
    if isinstance(source, Local):
        path = Path(source.path)
        names = [""] if path.is_file() else source.files or visible_files(path)
        return sum((path / name).stat().st_size for name in names)
    files = plan.steps[source.product].settings.get("files", {})
    return sum(file["size"] for file in files.values()) or None
