"""Both models' loss on the held-out samples, with intervals. The unit is the sample."""

import math
from bisect import bisect_left
from collections.abc import Mapping
from typing import Any

import numpy as np
from mpmath import betainc

from snaketune.evaluate.scores import SIGNIFICANCE


def compare_losses(measured: Mapping[str, Mapping[str, Any]]) -> dict[str, Any] | None:
    """From each model's held_out.json."""
    base, tuned = (np.array(measured[model]["summed"]) for model in ("base", "tuned"))
    tokens = np.array(measured["tuned"]["tokens"])
    if not len(tokens):
        return None
    change, error = _mean_and_error(tuned - base, tokens)
    p_value = None if error is None else _beyond(change / error, len(tokens) - 1) if error else 1.0
    verdict = "better" if change < 0 else "worse"
    return {
        "samples": len(tokens),
        "tokens": int(tokens.sum()),
        "base": _estimate(base, tokens, least=0),
        "tuned": _estimate(tuned, tokens, least=0),
        "difference": change,
        "difference_interval": _estimate(tuned - base, tokens)["interval"],
        "lower": int((tuned < base).sum()),
        "p_value": p_value,
        "verdict": verdict if p_value is not None and p_value < SIGNIFICANCE else "noise",
    }


def _estimate(summed: np.ndarray, tokens: np.ndarray, least: float = -math.inf) -> dict[str, Any]:
    mean, error = _mean_and_error(summed, tokens)
    if error is None:
        return {"loss": mean, "interval": None}
    # The quantile, in thousandths. With one degree of freedom it is 12.7.
    steps, freedom = range(13_000), len(tokens) - 1
    t = bisect_left(steps, True, key=lambda at: _beyond(at / 1000, freedom) < SIGNIFICANCE) / 1000
    return {"loss": mean, "interval": [max(least, mean - t * error), mean + t * error]}


def _mean_and_error(summed: np.ndarray, tokens: np.ndarray) -> tuple[float, float | None]:
    """The mean over tokens. Its error is the jackknife's, since a sample's tokens go together."""
    mean, count = float(summed.sum() / tokens.sum()), len(tokens)
    if count < 2 or not math.isfinite(mean):
        return mean, None
    without_each = (summed.sum() - summed) / (tokens.sum() - tokens)
    return mean, math.sqrt((count - 1) * without_each.var())


def _beyond(t: float, freedom: int) -> float:
    """Student's two-sided tail."""
    return float(betainc(freedom / 2, 0.5, 0, freedom / (freedom + t * t), regularized=True))
