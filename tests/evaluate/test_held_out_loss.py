import numpy as np
import pytest

from snaketune.evaluate.held_out_loss import compare_losses


def compared(base, tuned, tokens):
    pairs = {"base": base, "tuned": tuned}
    return compare_losses(
        {m: {"summed": list(s), "tokens": list(tokens)} for m, s in pairs.items()}
    )


def test_with_equal_lengths_it_is_students_paired_test():
    """On the sleep data of Student's paper: t = 4.062, p = 0.002833."""
    base = [1.9, 0.8, 1.1, 0.1, -0.1, 4.4, 5.5, 1.6, 4.6, 3.4]
    tuned = [0.7, -1.6, -0.2, -1.2, -0.1, 3.4, 3.7, 0.8, 0.0, 2.0]
    found = compared(base, tuned, [1] * 10)
    assert found["p_value"] == pytest.approx(0.002833, abs=1e-6)
    assert found["difference_interval"] == pytest.approx([-2.4599, -0.7001], abs=1e-3)
    assert (found["verdict"], found["lower"]) == ("better", 9)
    assert compared(tuned, base, [1] * 10)["verdict"] == "worse"


def test_the_interval_covers_the_truth_when_a_samples_tokens_are_alike():
    rng, covered = np.random.default_rng(0), 0
    for _ in range(200):
        tokens = rng.lognormal(4, 0.8, 12).astype(int) + 1
        summed = tokens * rng.normal(2, 0.5, 12)
        low, high = compared(summed, summed, tokens)["tuned"]["interval"]
        covered += low <= 2 <= high
    assert 180 <= covered < 200


def test_too_few_samples_and_no_change_claim_nothing():
    assert compared([], [], []) is None
    one = compared([8], [2], [4])
    assert (one["tuned"], one["verdict"]) == ({"loss": 0.5, "interval": None}, "noise")
    assert compared([1, 2], [1, 2], [1, 1])["verdict"] == "noise"
