"""Refuse a number of GPUs that vLLM cannot split the model over, before training is paid for.

The rules are those of vLLM 0.32's ModelConfig, linear layers and fp8 methods.
"""

import math
import re
from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import Any

from snaketune.config.schema import Config
from snaketune.errors import UserError
from snaketune.models.description import structure_of
from snaketune.models.structure import ModelStructure
from snaketune.weights import formats

_VOCABULARY_PADDING = 64
# For routed experts, vLLM can cut the blocks of DeepSeek's format down to this size.
_FINEST_BLOCK = 32
_SPLIT_BY_INPUTS = ("o_proj", "down_proj")
# Others are copied to each GPU, as q_a_proj is, or split by rules of their model's own.
_SPLIT_BY_OUTPUTS = ("q_proj", "k_proj", "v_proj", "q_b_proj", "kv_b_proj", "gate_proj", "up_proj")


@dataclass(frozen=True)
class _Split:
    tensor: int
    data: int
    keeps_experts_whole: bool


def check_server_layout(config: Config, model: dict[str, Any]) -> None:
    server, gpus = config.eval.server, max(1, config.cluster.gpus_for("generate"))
    if not config.starts_a_server:
        return
    line = " ".join([*(server.command or ["vllm serve -tp {gpus}"]), *server.extra_args])
    if not re.search(r"\bvllm serve\b", line):
        return
    asked = _read_split(line.replace("{gpus}", str(gpus)).replace("_", "-"))
    if not (fault := next(_faults(asked, config, model), None)):
        return
    sizes = [
        str(size)
        for size in range(1, max(gpus, asked.tensor, config.cluster.gpus_per_node) + 1)
        if not any(_faults(replace(asked, tensor=size), config, model))
    ]
    setting = "cluster.stages.generate.gpus" if asked.tensor == gpus else "its tensor parallel size"
    fixes = [f"set {setting} to one of {', '.join(sizes)}"] * bool(sizes)
    if not any(_faults(replace(asked, keeps_experts_whole=True), config, model)):
        fixes.append("add --enable-expert-parallel to eval.server.extra_args")
    raise UserError(
        f"vLLM cannot split {config.model.source} over {asked.tensor} GPUs: {fault}. "
        f"To score it, {', or '.join(fixes) or 'leave out --data-parallel-size'}."
    )


def _read_split(line: str) -> _Split:
    def size(name: str) -> int:
        """The last one given counts."""
        found = re.findall(rf" (?:-{name[0]}p|--{name}-parallel-size)[ =](\d+)", line)
        return max(1, int(found[-1])) if found else 1

    has_flag = re.search(r" (-ep|--enable-expert-parallel)\b", line)
    return _Split(size("tensor"), size("data"), bool(has_flag))


def _faults(split: _Split, config: Config, model: dict[str, Any]) -> Iterator[str]:
    text, size = formats.sections(model)[-1], split.tensor
    heads, key_heads = text.get("num_attention_heads"), text.get("num_key_value_heads")
    if isinstance(heads, int) and heads % size:
        yield f"its {heads} attention heads do not divide among them"
    # With fewer heads than GPUs, each head is copied to several.
    if isinstance(key_heads, int) and key_heads % size and size % key_heads:
        yield f"its {key_heads} key-value heads do not divide among them"
    if (tokens := text.get("vocab_size")) and (tokens + -tokens % _VOCABULARY_PADDING) % size:
        yield f"its vocabulary of {tokens:,} tokens does not divide among them"
    if shape := structure_of(model):
        yield from _matrix_faults(split, shape, *_fp8_block(config, model, shape))


def _matrix_faults(
    split: _Split, shape: ModelStructure, block: tuple[int, ...], can_be_cut: bool
) -> Iterator[str]:
    for matrix in (matrix for layer in shape.layers for matrix in layer.matrices):
        is_routed, ways = matrix.copies > 1, split.tensor
        if is_routed:
            ways = 1 if split.keeps_experts_whole else ways * split.data
        elif matrix.name in ("k_proj", "v_proj"):
            ways = min(ways, shape.key_heads)
        if ways == 1 or matrix.name not in (*_SPLIT_BY_INPUTS, *_SPLIT_BY_OUTPUTS):
            continue
        axis = matrix.name in _SPLIT_BY_INPUTS
        width, side = matrix.inputs if axis else matrix.outputs, block[axis]
        name = f"{'each expert' if is_routed else 'the model'}'s {matrix.name}"
        if width % ways:
            yield f"{name} has a width of {width:,}, which does not divide among them"
        share = width // ways
        is_cut = is_routed and can_be_cut and math.gcd(*block, share, shape.hidden) >= _FINEST_BLOCK
        if share % side and not is_cut:
            yield f"a GPU's share of {name}, {share:,} wide, would cut through fp8 blocks of {side}"


def _fp8_block(
    config: Config, model: dict[str, Any], shape: ModelStructure
) -> tuple[tuple[int, ...], bool]:
    """Of the models that are served, or 1 × 1 for none; and whether the format is DeepSeek's."""
    # Without this, an fp8 base is scored as its cast.
    if config.merge.dtype != "fp8":
        return (1, 1), False
    if settings := formats.quantization(model):
        blocks = (block for block in formats.block_sizes(settings) if formats.WHOLE not in block)
        return next(blocks, (1, 1)), settings.get("quant_method") == "fp8"
    # As the export chooses it.
    matrices = (m for layer in shape.layers for m in layer.matrices if m.name.endswith("_proj"))
    side = math.gcd(128, *(width for m in matrices for width in (m.outputs, m.inputs)))
    return (side, side), True
