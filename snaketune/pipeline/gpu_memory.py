"""What a planned training step needs of each GPU, and a layout that fits if this one does not."""

from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path

from snaketune.job import Job
from snaketune.models.anatomy import Anatomy, anatomy_of
from snaketune.pipeline.sources import Model
from snaketune.store.step import Step
from snaketune.train.memory import GIB, USABLE_SHARE, Memory
from snaketune.train.spec import Layout, Spec
from snaketune.train.stages import Train

# Hopper cards, in GiB as CUDA reports them.
CARDS = {"h100": 79.2, "h200": 139.8}
_MOST_GPUS = 512
_WHOLE = Layout(shard=1, experts=1, pipeline=1, zero=0)


def describe_memory(
    step: Step, model: Model, cards: dict[str, float], longest: int
) -> Iterator[str]:
    paths = dict.fromkeys(("model", "train", "validation"), Path())
    stage = Train.model_validate(step.fields)
    spec = Spec.from_job(stage.as_job(Job(paths, Path(), Path())))
    divided = {
        key: size for key, size in vars(spec.parallel).items() if size != getattr(_WHOLE, key)
    }
    yield (
        f"{step.name}: {spec.nodes} × {spec.ranks_per_node} ranks, {spec.engine} engine, "
        f"{spec.precision}{''.join(f', {name} {size}' for name, size in divided.items())}"
    )
    if not (shape := anatomy_of(model.config)):
        yield "  No estimate of memory: the model is of no family that snaketune knows."
        return
    for name, gib in cards.items():
        is_hopper = name in CARDS
        memory = _memory(spec, shape, model, is_hopper)
        fit = memory.fit(gib * GIB, longest, longest)
        peak = memory.peak(fit, longest)
        activations = peak - memory.weights - memory.adapter
        fits = _fits(peak, gib)
        yield (
            f"  {name} ({gib:g} GiB): {'fits' if fits else 'DOES NOT FIT'}, "
            f"an estimated {peak / GIB:.1f} GiB of a usable {USABLE_SHARE * gib:.1f}"
        )
        yield (
            f"    weights {memory.weights / GIB:.1f}, adapter and optimiser "
            f"{memory.adapter / GIB:.1f}, activations {activations / GIB:.1f}; "
            f"passes of {fit.tokens_per_pass:,} tokens, {fit.recomputed_layers} layers recomputed"
        )
        if not fits:
            yield f"    {_smallest_that_fits(spec, shape, model, gib, is_hopper, longest)}"


def _memory(spec: Spec, shape: Anatomy, model: Model, is_hopper: bool) -> Memory:
    by_default = spec.engine == "torch" and spec.precision == "bf16"
    is_compiled = by_default if spec.compile is None else spec.compile
    return Memory(spec, shape, model.is_fp8, is_compiled, is_hopper)


def _fits(peak: int, gib: float) -> bool:
    return peak <= USABLE_SHARE * gib * GIB


def _smallest_that_fits(
    spec: Spec, shape: Anatomy, model: Model, gib: float, is_hopper: bool, longest: int
) -> str:
    defaults = dict.fromkeys(("tokens_per_pass", "activation_checkpointing", "frozen_weights"))
    experts = max((m.copies for layer in shape.layers for m in layer.routed), default=1)
    for gpus in (2**power for power in range(_MOST_GPUS.bit_length())):
        key = "experts" if experts % gpus == 0 else "shard"
        layout = replace(_WHOLE, **{key: gpus})
        other = replace(spec, engine="torch", parallel=layout, fp8_compute=False, **defaults)  # type: ignore[arg-type]
        memory = _memory(other, shape, model, is_hopper)
        if _fits(memory.peak(memory.fit(gib * GIB, longest, longest), longest), gib):
            return (
                f"The torch engine's defaults fit {gpus} of them, with "
                f"train.parallel: {{{key}: {gpus}}}."
            )
    return "No plain layout fits: try train.offload_activations, or a lower train.max_length."
