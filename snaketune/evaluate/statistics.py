"""Intervals and tests. The unit is always the problem: its samples are not independent.

`correct` holds, for each problem, how many of its `samples` replies are right.
"""

import math
from collections import Counter
from collections.abc import Sequence

import numpy as np

_Z = 1.959963984540054  # The normal quantile of a two-sided 95% interval.


def accuracy_interval(correct: Sequence[float], samples: int = 1) -> tuple[float, float]:
    """Wilson's 95% interval, for as many independent replies as would give the same variance."""
    scores = np.asarray(correct, float) / samples
    mean, variance = float(scores.mean()), float(scores.var())
    # At 0% and 100% nothing shows how alike a problem's samples are, so assume the worst.
    worth = mean * (1 - mean) / max(variance, 1e-12) if 0 < mean < 1 else 1
    size = len(scores) * min(max(worth, 1), samples)
    centre = mean + _Z**2 / (2 * size)
    half = _Z * math.sqrt(mean * (1 - mean) / size + _Z**2 / (4 * size**2))
    scale = 1 + _Z**2 / size
    return max(0, (centre - half) / scale), min(1, (centre + half) / scale)


def difference_interval(differences: Sequence[int], samples: int = 1) -> tuple[float, float]:
    """Agresti and Min's 95% interval for paired scores.

    It is the normal interval after adding half a gained, half a lost and one unchanged problem.
    """
    changes = np.asarray(differences, float) / samples
    size = len(changes) + 2
    mean = float(changes.sum()) / size
    half = _Z * math.sqrt(((float(changes @ changes) + 1) / size - mean**2) / size)
    return max(-1, mean - half), min(1, mean + half)


def paired_p_value(differences: Sequence[int]) -> float:
    """The exact two-sided sign-flip test. With one sample a problem, it is McNemar's exact test."""
    sizes = [abs(difference) for difference in differences if difference]
    smaller_side = (sum(sizes) - abs(sum(differences))) // 2
    # chance[s]: that the differences which fall on one side by coin toss sum to s.
    chance = np.zeros(smaller_side + 1)
    chance[0] = 1
    for size in sizes:
        chance[size:] = chance[size:] + chance[:-size]
        chance /= 2
    return min(1.0, 2 * float(chance.sum()))


def holm(p_values: Sequence[float]) -> list[float]:
    """Adjusted for having tested several sets."""
    adjusted, highest = list(p_values), 0.0
    for rank, index in enumerate(np.argsort(p_values, kind="stable")):
        highest = max(highest, min(1.0, p_values[index] * (len(p_values) - rank)))
        adjusted[index] = highest
    return adjusted


def pass_at(k: int, correct: Sequence[int], samples: int) -> list[float]:
    """For each problem, the chance that k of its samples, drawn at random, hold a right one."""
    return [1 - math.comb(samples - right, k) / math.comb(samples, k) for right in correct]


def majority_score(votes: Sequence[int | None], right: int) -> float:
    """1 if the vote `right` wins. A tie gives the chance of winning its draw."""
    counts = Counter(vote for vote in votes if vote is not None)
    leaders = [vote for vote, count in counts.items() if count == max(counts.values())]
    return 1 / len(leaders) if right in leaders else 0.0
