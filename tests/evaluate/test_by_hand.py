"""The scripts without the workflow, each reading what the one before wrote."""

import json

from commands import printed, script
from json_lines import read_rows

from snaketune.data.samples import Samples


def succeeds(name, *arguments):
    return printed(script(name, *arguments))


def test_prepare_shows_and_writes_samples_and_names_a_bad_line(tiny_deepseek, tmp_path):
    (tmp_path / "sums.csv").write_text("Frage;Answer\nTwo and two?;004\n")
    flags = ["--model", tiny_deepseek, "--input", tmp_path / "sums.csv"]
    shown = json.loads(succeeds("prepare", *flags, "--column", "prompt=Frage", "--show"))
    assert "Two and two?" in shown["text"] and shown["text"].endswith(shown["trained"])
    assert shown["trained"].endswith("004<｜end▁of▁sentence｜>") and "two" not in shown["trained"]
    succeeds("prepare", *flags, "--column", "prompt=Frage", "--output", tmp_path / "out")
    assert len(Samples(tmp_path / "out/train")) == 1
    failed = script("prepare", *flags, "--show")
    assert failed.returncode == 1 and "Traceback" not in failed.stderr
    assert "sums.csv, line 2: no column holds the prompt" in failed.stderr


def test_grade_adds_correct(tmp_path):
    (tmp_path / "in.jsonl").write_text(
        '{"answer": 4, "response": "4"}\n{"answer": 4, "response": "5"}'
    )
    succeeds("grade", "--input", tmp_path / "in.jsonl", "--output", tmp_path / "out.jsonl")
    assert [row["correct"] for row in read_rows(tmp_path / "out.jsonl")] == [True, False]


def test_a_file_of_problems_becomes_a_report(tiny_deepseek, tmp_path):
    (tmp_path / "sums.tsv").write_text("question\tanswer\nTwo and two?\t4\nOne and one?\t2\n")
    problems, replies, grades = (tmp_path / name for name in ("problems", "replies", "grades"))
    model, metrics = ["--model", tiny_deepseek], tmp_path / "metrics.json"
    succeeds(
        "prepare", *model, "--input", tmp_path / "sums.tsv", "--problems", "--output", problems
    )
    sampling = ["--max-new-tokens", "3", "--samples", "2", "--temperature", "1"]
    succeeds("generate", *model, "--problems", problems, "--output", replies, *sampling)
    succeeds("grade", "--problems", problems, "--input", replies, "--output", grades)
    succeeds("compare", "--base", grades, "--tuned", grades, "--output", metrics)
    succeeds("report", "--metrics", metrics, "--output", tmp_path / "report.html")
    page = (tmp_path / "report.html").read_text()
    assert "2 problems, 2 samples each" in page and "pass@2" in page and "majority vote" in page
