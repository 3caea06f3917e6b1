"""The compare step: both models' grades, and what the other steps measured, as metrics.json."""

import json
import re
from collections import Counter
from collections.abc import Iterable, Mapping
from pathlib import Path
from statistics import fmean
from typing import Any, TypeVar

from snaketune.errors import UserError
from snaketune.evaluate import statistics
from snaketune.evaluate.records import (
    CORRECT_VOTE,
    GRADER,
    GRADES,
    OUTCOMES,
    Grade,
    ProblemSet,
    read_records,
)
from snaketune.files import read_json

K = TypeVar("K")

FORMAT = 1
SIGNIFICANCE = 0.05
LEAST_KEPT = 0.98
MOST_LOSS_ADDED = 0.02
_MODELS = ("base", "tuned")
_GRADED = re.compile(r"(base|tuned|step-\d+)/")


def compare(inputs: Mapping[str, Path]) -> dict[str, Any]:
    """`inputs` has `base/SET` and `tuned/SET`; the other steps' folders are optional."""

    def read(name: str, file: str) -> Any:
        return read_json(inputs[name] / file) if name in inputs else None

    names = sorted(name.removeprefix("base/") for name in inputs if name.startswith("base/"))
    graded = {key: path for key, path in inputs.items() if _GRADED.match(key)}
    check_one_grader(graded.values())
    overlap, data = read("overlap", "overlap.json") or {}, read("prepare", "summary.json")
    seen = {name: _trained_on(inputs, name, overlap.get(name), data) for name in names}
    unseen, apart = {}, {}
    for key, path in graded.items():
        everything, left_out = read_records(path / GRADES, Grade), seen[key.partition("/")[2]]
        unseen[key] = [grade for grade in everything if grade.problem not in left_out]
        apart[key] = [grade for grade in everything if grade.problem in left_out]
    sets = compare_sets({name: (unseen[f"base/{name}"], unseen[f"tuned/{name}"]) for name in names})
    for name, scores in sets.items():
        scores["source"] = (read(f"problems/{name}", "set.json") or {}).get("source")
        scores["overlap"] = overlap.get(name)
        if seen[name]:
            scores["trained_on"] = {
                "problems": len(seen[name]),
                **{m: fmean(g.outcome == "correct" for g in apart[f"{m}/{name}"]) for m in _MODELS},
                "places": list(seen[name].values()),
            }
    training, held_out = read("train", "summary.json"), read("held_out", "held_out.json")
    losses = ["loss", "validation_loss"]
    if training and data and not data.get("validation_is_held_out", True):
        training |= dict.fromkeys(("validation_loss_start", "validation_loss_end"))
        held_out, losses = None, ["loss"]
    metrics = {
        "format": FORMAT,
        "sets": sets,
        "data": data,
        "training": training,
        "loss_curve": _loss_curve(inputs["train"] / "metrics.jsonl", losses) if training else [],
        "merge": _survival(read("merge", "merge_stats.json"), training, held_out),
    }
    if checkpoints := _compare_checkpoints(unseen, names):
        metrics["checkpoints"] = checkpoints
    return metrics


def check_one_grader(folders: Iterable[Path]) -> None:
    """The plan keys grades by the login node's libraries, but a job may have had others."""
    files = (folder / GRADER for folder in folders)
    graders = sorted({json.dumps(read_json(file)) for file in files if file.exists()})
    if len(graders) > 1:
        raise UserError(
            f"Some replies were graded with {graders[0]}, and others with {graders[1]}. "
            "Grade them all again with -R grade."
        )


def _trained_on(inputs: Mapping[str, Path], name: str, overlap: Any, data: Any) -> dict[int, str]:
    """The places of the problems that the tuned model was trained on, by their number."""
    if not (overlap and overlap["problems"]):
        return {}
    own = [] if (data or {}).get("overlap_dropped") else overlap["places"]
    places = {*own, *overlap["earlier_places"]}
    problems = ProblemSet.read(inputs[f"problems/{name}"]).problems
    return {number: each.place for number, each in enumerate(problems) if each.place in places}


def _compare_checkpoints(
    grades: Mapping[str, list[Grade]], names: list[str]
) -> list[dict[str, Any]]:
    """Each checkpoint against the base and against the final model."""
    roles = {name.partition("/")[0] for name in grades if name.startswith("step-")}
    steps = sorted(int(role.removeprefix("step-")) for role in roles)
    own = {(step, name): grades[f"step-{step}/{name}"] for step in steps for name in names}
    against_base, against_final = (
        compare_sets({key: (grades[f"{model}/{key[1]}"], each) for key, each in own.items()})
        for model in _MODELS
    )
    return [
        {
            "step": step,
            "sets": {
                name: against_base[step, name]["tuned"]
                | {"against_base": paired(against_base[step, name])}
                | {"against_final": paired(against_final[step, name])}
                for name in names
            },
        }
        for step in steps
    ]


def paired(scores: dict[str, Any]) -> dict[str, Any]:
    """Of a comparison, the difference and its test."""
    return {k: v for k, v in scores.items() if k not in ("base", "tuned", "problems", "samples")}


def compare_sets(grades: Mapping[K, tuple[list[Grade], ...]]) -> dict[K, dict[str, Any]]:
    """Compare each pair's second grades with its first, as one family of tests."""
    sets = {name: _compare_set(name, *pair) for name, pair in grades.items() if any(pair)}
    adjusted = statistics.holm([scores["p_value"] for scores in sets.values()])
    for scores, p_value in zip(sets.values(), adjusted, strict=True):
        scores["p_adjusted"] = p_value
        scores["verdict"] = "better" if scores["difference"] > 0 else "worse"
        if p_value >= SIGNIFICANCE:
            scores["verdict"] = "noise"
        # Judged by the same adjusted bar as the difference itself.
        penalty = p_value / scores["p_value"] if scores["p_value"] else len(sets)
        survives = scores["p_without_cut_offs"] * penalty < SIGNIFICANCE
        scores["cut_offs_could_explain"] = scores["verdict"] != "noise" and not survives
        if scores["cut_offs_could_explain"]:
            scores["verdict"] = "inconclusive"
    return {name: sets.get(name) or _without_a_score() for name in grades}


def _without_a_score() -> dict[str, Any]:
    """For a set that has no problem left to score."""
    nothing = dict.fromkeys(("accuracy", "interval", "mean_tokens"))
    return {
        **dict.fromkeys(("problems", "samples", "gained", "lost"), 0),
        **{model: nothing | {"outcomes": dict.fromkeys(OUTCOMES, 0)} for model in _MODELS},
        **dict.fromkeys(("difference", "difference_interval", "verdict")),
        **dict.fromkeys(("p_value", "p_adjusted", "p_without_cut_offs")),
        "cut_offs_could_explain": False,
    }


def _compare_set(name: object, base: list[Grade], tuned: list[Grade]) -> dict[str, Any]:
    if not base or [(g.problem, g.sample) for g in base] != [(g.problem, g.sample) for g in tuned]:
        raise UserError(f"The base and the tuned grades of '{name}' are not of the same problems.")
    samples = max(grade.sample for grade in base) + 1
    before, after = _count(base, "correct"), _count(tuned, "correct")
    differences = [new - old for old, new in zip(before, after, strict=True)]
    # The test again, as if the model that is behind had been right whenever it was stopped.
    ahead, behind = (after, base) if sum(differences) > 0 else (before, tuned)
    best_case = _count(behind, "correct", "cut_off", "timeout")
    leads = [mine - theirs for mine, theirs in zip(ahead, best_case, strict=True)]
    return {
        "problems": len(before),
        "samples": samples,
        "base": _scores(base, samples),
        "tuned": _scores(tuned, samples),
        "difference": fmean(differences) / samples,
        "difference_interval": statistics.difference_interval(differences, samples),
        "gained": sum(difference > 0 for difference in differences),
        "lost": sum(difference < 0 for difference in differences),
        "p_value": statistics.paired_p_value(differences),
        "p_without_cut_offs": statistics.paired_p_value(leads) if sum(leads) > 0 else 1.0,
    }


def _scores(grades: list[Grade], samples: int) -> dict[str, Any]:
    correct = _count(grades, "correct")
    outcomes = Counter(grade.outcome for grade in grades)
    scores = {
        **_estimate(correct, samples),
        "outcomes": {outcome: outcomes[outcome] for outcome in OUTCOMES},
        "mean_tokens": fmean(grade.tokens for grade in grades),
    }
    if samples > 1:
        sizes = sorted({*(2**power for power in range(1, samples.bit_length())), samples})
        votes = [[grade.vote for grade in problem] for problem in _by_problem(grades)]
        scores["pass_at"] = {
            str(k): _estimate(statistics.pass_at(k, correct, samples)) for k in sizes
        }
        scores["majority"] = _estimate([statistics.majority_score(v, CORRECT_VOTE) for v in votes])
    return scores


def _estimate(correct: list[int] | list[float], samples: int = 1) -> dict[str, Any]:
    interval = statistics.accuracy_interval(correct, samples)
    return {"accuracy": fmean(correct) / samples, "interval": interval}


def _by_problem(grades: list[Grade]) -> list[list[Grade]]:
    problems: dict[int, list[Grade]] = {}
    for grade in grades:
        problems.setdefault(grade.problem, []).append(grade)
    return list(problems.values())


def _count(grades: list[Grade], *outcomes: str) -> list[int]:
    return [sum(grade.outcome in outcomes for grade in problem) for problem in _by_problem(grades)]


def _loss_curve(log: Path, losses: list[str]) -> list[dict[str, Any]]:
    """Each step, with those of its losses that were measured."""
    rows = map(json.loads, log.read_text(encoding="utf-8").splitlines())
    keys = ("step", *losses)
    return [{key: row[key] for key in keys if row.get(key) is not None} for row in rows]


def _survival(merge: Any, training: Any, held_out: Any) -> dict[str, Any] | None:
    """The merge's own figures, and whether the written model still holds the fine-tune."""
    if merge is None:
        return None
    adapter_loss = (training or {}).get("validation_loss_end")
    written_loss = (held_out or {}).get("loss")
    # Written so that a NaN fails.
    keeps_update = merge["total"]["kept"] >= LEAST_KEPT
    keeps_loss = (
        adapter_loss is None
        or written_loss is None
        or written_loss - adapter_loss <= MOST_LOSS_ADDED
    )
    return merge | {
        "adapter_loss": adapter_loss,
        "written_loss": written_loss,
        "survived": keeps_update and keeps_loss,
    }
