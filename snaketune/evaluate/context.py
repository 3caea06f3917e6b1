"""How many tokens a model takes, where RoPE scaling lengthens what its config declares."""

import json
import sys
from pathlib import Path
from typing import Any

from snaketune.evaluate.records import REPLIES, ProblemSet, Reply, read_records
from snaketune.files import read_json
from snaketune.models.rope import rope_settings
from snaketune.models.text_config import text_config


def scaled_context(config: dict[str, Any]) -> int | None:
    """None unless it is longer than `max_position_embeddings`. DeepSeek's holds it already."""
    declared = text_config(config).get("max_position_embeddings")
    rope = rope_settings(text_config(config))
    if not declared or rope.get("rope_type", rope.get("type")) not in ("yarn", "linear"):
        return None
    original = rope.get("original_max_position_embeddings") or declared
    scaled = int(original * (rope.get("factor") or 1))
    return scaled if scaled > declared else None


def scaled_context_in(model: Path) -> int | None:
    return scaled_context(_config(model))


def context_of(model: Path, problem_set: ProblemSet) -> int:
    return scaled_context_in(model) or problem_set.context or sys.maxsize


def vllm_overrides(model: Path) -> list[str]:
    """vLLM takes `max_position_embeddings` to hold YaRN's factor already."""
    config = _config(model)
    scaled = scaled_context(config)
    # Without that key, the rotations themselves would follow the new length.
    if not (scaled and "original_max_position_embeddings" in rope_settings(text_config(config))):
        return []
    change = {"max_position_embeddings": scaled}
    is_nested = text_config(config) is not config
    return ["--hf-overrides", json.dumps({"text_config": change} if is_nested else change)]


def was_cut_by_context(output: Path, max_new_tokens: int) -> bool:
    """Whether a stored reply was stopped before its own limit."""
    replies = read_records(output / REPLIES, Reply)
    return any(reply.cut_off and reply.tokens < max_new_tokens for reply in replies)


def _config(model: Path) -> dict[str, Any]:
    return read_json(model / "config.json") if (model / "config.json").exists() else {}
