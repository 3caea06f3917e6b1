"""The files that a run's steps would leave, with figures that a test chooses."""

from data.chat_models import made_up, turns
from json_lines import write_rows

from snaketune.config.data import DataConfig
from snaketune.data.prepare import prepare
from snaketune.evaluate.comparison import compare
from snaketune.evaluate.records import (
    GRADES,
    REPLIES,
    Grade,
    Problem,
    ProblemSet,
    Reply,
    write_records,
)
from snaketune.files import read_json, write_json

HOSTILE = '<script>alert("x")</script>{{ 7*7 }}'
TRAINING = {"steps": 3, "trainable_parameters": 1000, "seconds": 4.2, "engine": "torch"}
TRAINING |= {"device": "cpu", "precision": "fp32"}
OUTCOMES = {"c": "correct", "w": "wrong", "x": "cut_off"}


def write_grades(folder, letters):
    """One item for each problem, with a letter of OUTCOMES for each of its samples."""
    grades = [
        Grade(problem, sample, OUTCOMES[letter], "1", 0, 9)
        for problem, samples in enumerate(letters)
        for sample, letter in enumerate(samples)
    ]
    write_records(folder / GRADES, grades)
    return folder


def write_problems(folder, questions, gold="1"):
    """`questions` is by line number."""
    problems = [Problem(f"line {line}", text, gold, text, []) for line, text in questions.items()]
    ProblemSet(problems, [], None, False, None, None, {}).write(folder)
    return folder


def write_set(folder, name, questions, base, tuned, reply, gold="1"):
    """What a report reads of one set. `reply(model, problem, sample)` gives each text."""
    numbered = dict(enumerate(questions, 1))
    inputs = {f"problems/{name}": write_problems(folder / "problems", numbered, gold)}
    for model, letters in {"base": base, "tuned": tuned}.items():
        replies = (
            Reply(problem, sample, reply(model, problem, sample), 9, letter == "x")
            for problem, samples in enumerate(letters)
            for sample, letter in enumerate(samples)
        )
        write_records(folder / model / REPLIES, replies)
        inputs[f"{model}/{name}"] = write_grades(folder / model, letters)
        inputs[f"replies/{model}/{name}"] = folder / model
    return inputs


def write_run(folder, base="w" * 20, name="sums", kept=1.0, written_loss=0.5, overlapping=0):
    """The inputs of the compare step."""
    inputs = {key: folder / key for key in ("prepare", "train", "merge", "overlap")}
    for model, letters in {"base": base, "tuned": "c" * 12 + "w" * 8}.items():
        inputs[f"{model}/{name}"] = write_grades(folder / model, letters)
    rows = [turns("Q", f"A{number}") for number in range(30)] + [{HOSTILE: "1"}]
    data = DataConfig(train={"source": "any", "skip_bad_rows": True})
    paths = {"train": write_rows(folder / "rows.jsonl", rows)}
    prepare(made_up(folder / "model"), paths, data, 99, folder / "prepare")
    losses = {"validation_loss_start": 2.0, "validation_loss_end": 0.5 if written_loss else None}
    write_json(folder / "train/summary.json", TRAINING | losses)
    steps = [{"step": 0, "validation_loss": 2.0}] + [{"step": n, "loss": 2 / n} for n in (1, 2, 3)]
    write_rows(folder / "train/metrics.jsonl", steps)
    figures = {"kept": kept, "noise": 0.25}
    stats = {"dtype": "bf16", "rounding": "nearest", "total": figures, "kinds": {"q_proj": figures}}
    write_json(folder / "merge/merge_stats.json", stats)
    for model, loss in {"base": 2.0, "tuned": written_loss}.items():
        inputs[f"held_out/{model}"] = folder / f"held-out-{model}"
        summed = [share * loss for share in (9, 10, 11)] if written_loss else []
        figures = {"loss": loss, "summed": summed, "tokens": [10] * len(summed)}
        write_json(inputs[f"held_out/{model}"] / "held_out.json", figures)
    overlap = {"problems": overlapping, "rows": overlapping, "examples": [], "earlier_places": []}
    overlap["places"] = [f"line {line}" for line in range(overlapping)]
    if overlapping:
        inputs[f"problems/{name}"] = write_problems(folder / "set", dict.fromkeys(range(20), "Q"))
    write_json(folder / "overlap/overlap.json", {name: overlap})
    write_json(folder / "metrics.json", compare(inputs))
    return read_json(folder / "metrics.json")
