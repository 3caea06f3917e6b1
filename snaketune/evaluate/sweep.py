"""A sweep's runs against each other, as sweep.json."""

import itertools
from collections.abc import Mapping
from dataclasses import replace
from pathlib import Path
from typing import Any

from snaketune.evaluate.comparison import check_one_grader
from snaketune.evaluate.records import GRADES, Grade, ProblemSet, read_records
from snaketune.evaluate.roles import MODELS, models_in
from snaketune.evaluate.scores import GradeCounts, paired_tests
from snaketune.files import read_json

FORMAT = 1


def compare_runs(runs: list[dict[str, Any]], inputs: Mapping[str, Path]) -> dict[str, Any]:
    """For the run at index N, `inputs` has `N/compare`, `N/problems/SET` and `N/MODEL/SET`."""
    labels = [run["label"] for run in runs]
    metrics = [read_json(inputs[f"{n}/compare"] / "metrics.json") for n in range(len(runs))]
    check_one_grader(path for role, path in inputs.items() if role.split("/")[1] in MODELS)
    grades = {name: _common_grades(inputs, name, metrics) for name in metrics[0]["sets"]}
    rankings = {name: _highest_first(each) if each[0] else [] for name, each in grades.items()}
    counts = {name: list(map(GradeCounts, each)) for name, each in grades.items()}
    # The leader is picked after the fact, so every pair counts as a test, not only its own.
    tests = paired_tests(
        {
            (name, ahead, behind): (counts[name][behind], counts[name][ahead])
            for name, ranking in rankings.items()
            for ahead, behind in itertools.combinations(ranking, 2)
        }
    )
    sets: dict[str, dict[str, Any]] = {
        name: {
            "problems": len({grade.problem for grade in grades[name][0]}),
            "ranking": [labels[run] for run in ranking],
            "pairs": [],
        }
        for name, ranking in rankings.items()
    }
    for (name, ahead, behind), test in tests.items():
        pair = {"ahead": labels[ahead], "behind": labels[behind]}
        sets[name]["pairs"].append(pair | test)
    return {
        "format": FORMAT,
        "sets": sets,
        "runs": {
            run["label"]: {"name": run["name"], "settings": run["settings"], "metrics": own}
            for run, own in zip(runs, metrics, strict=True)
        },
    }


def _common_grades(inputs: Mapping[str, Path], name: str, metrics: list[Any]) -> list[list[Grade]]:
    """Of the problems that every run has, and none was trained on. A template can refuse a row."""
    seen = {p for run in metrics for p in run["sets"][name].get("trained_on", {}).get("places", ())}
    sets = (ProblemSet.read(inputs[f"{run}/problems/{name}"]) for run in range(len(metrics)))
    rows = [[(problem.place, problem.gold) for problem in each.problems] for each in sets]
    common = {row for row in rows[0] if row[0] not in seen}.intersection(*rows)
    grades = []
    for run, own in enumerate(rows):
        kept = (index for index, row in enumerate(own) if row in common)
        numbers = {index: number for number, index in enumerate(kept)}
        model = models_in(metrics[run]["sets"][name])[-1]
        read = read_records(inputs[f"{run}/{model}/{name}"] / GRADES, Grade)
        grades.append(
            [replace(g, problem=numbers[g.problem]) for g in read if g.problem in numbers]
        )
    return grades


def _highest_first(grades: list[list[Grade]]) -> list[int]:
    correct = [sum(grade.outcome == "correct" for grade in run) for run in grades]
    return sorted(range(len(grades)), key=lambda run: -correct[run])
