"""Held-out prompts with the data's own reply and both models', as the report shows them."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

from snaketune.evaluate.records import REPLIES, ProblemSet, Reply, read_records
from snaketune.evaluate.roles import MODELS
from snaketune.report.replies import parts_of, shortened

_MOST_CHARACTERS = 20_000


def read_examples(inputs: Mapping[str, Path]) -> list[dict[str, Any]]:
    if "examples/prompts" not in inputs:
        return []
    problems = ProblemSet.read(inputs["examples/prompts"]).problems
    replies = [read_records(inputs[f"examples/{model}"] / REPLIES, Reply) for model in MODELS]
    return [
        {
            "prompt": shortened(problem.question, _MOST_CHARACTERS),
            "reference": shortened(problem.gold, _MOST_CHARACTERS),
            "replies": {
                model: vars(reply) | {"parts": parts_of(reply, _MOST_CHARACTERS)}
                for model, reply in zip(MODELS, pair, strict=True)
            },
        }
        for problem, *pair in zip(problems, *replies, strict=True)
    ]
