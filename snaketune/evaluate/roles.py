"""The names that a run's models go by in its metrics."""

from collections.abc import Mapping
from typing import Any

MODELS = ("base", "tuned")


def models_in(scores: Mapping[str, Any]) -> list[str]:
    """Those that a set has scores for. The last is the run's own."""
    return [model for model in MODELS if model in scores]
