import json
import sys
from collections import Counter
from concurrent.futures import ThreadPoolExecutor

import pytest
from data.chat_models import made_up
from evaluate.hogs import misbehave
from json_lines import write_rows

from snaketune.config.eval_set import EvalSet
from snaketune.errors import UserError
from snaketune.evaluate.capped import run_capped
from snaketune.evaluate.grade_file import grade_file
from snaketune.evaluate.grading import grade_replies
from snaketune.evaluate.problems import build_problems
from snaketune.evaluate.records import Problem, ProblemSet, Reply
from snaketune.evaluate.scorers.maths import judge_all


def test_a_call_past_the_cpu_cap_is_ended_and_the_next_ones_run():
    calls = [("first",), ("spin in compiled code",), ("wait",), ("last",)]
    assert run_capped(misbehave, calls, "test", 1, 0.3) == ["first", None, "wait", "last"]


@pytest.mark.skipif(sys.platform != "linux", reason="only Linux caps memory")
def test_a_call_past_the_memory_cap_is_ended():
    assert run_capped(misbehave, [("eat memory",), ("next",)], "test", 1, 10) == [None, "next"]


def test_a_worker_killed_from_outside_is_an_error_and_not_a_grade():
    with pytest.raises(UserError, match="status -9"):
        run_capped(misbehave, [("get killed",)], "test", 1, 10)


def test_a_tower_of_powers_times_out_even_when_graded_from_a_thread():
    cases = [("1", rf"\boxed{{{answer}}}", False, False) for answer in ("9^{9^{9^{9}}}", "1.0")]
    with ThreadPoolExecutor() as pool:
        verdicts = pool.submit(judge_all, cases, 1, 1.5).result()
    assert [outcome for outcome, _ in verdicts] == ["timeout", "correct"]


def test_equal_answers_vote_together_and_a_missing_one_does_not_vote():
    problem_set = ProblemSet([Problem("", "", "2", "", [])], [], None, False, None, None, {})
    texts = [r"\boxed{0.5}", r"\boxed{2.0}", r"\boxed{\frac12}", "3", "No idea here", "2"]
    replies = [Reply(0, sample, text, 1, False) for sample, text in enumerate(texts)]
    assert [g.vote for g in grade_replies(problem_set, replies, 1, 10)] == [1, 0, 1, 3, None, 0]


@pytest.mark.parametrize("other", [r"\frac{%d}{7}", r"x^2 + \sqrt{%d}", r"(%d, 1)"])
def test_equal_answers_vote_together_among_many_samples(other):
    problem_set = ProblemSet([Problem("", "", "-2", "", [])], [], None, False, None, None, {})
    answers = [other % n for n in range(50)] + ["-2"] * 6 + ["0.5", r"\frac{1}{2}"] * 4
    replies = [Reply(0, n, rf"\boxed{{{text}}}", 1, False) for n, text in enumerate(answers)]
    votes = Counter(grade.vote for grade in grade_replies(problem_set, replies, 1, 1.5))
    assert [count for _, count in votes.most_common(3)] == [8, 6, 1]


def test_a_graded_file_keeps_its_rows_as_typed_and_gains_the_grade(tmp_path):
    typed = [
        '{"id": 1.50, "answer": 42, "response": "It is 42."',
        '{"Answer": 1e-05, "Response": "0.00001", "more": {"list": [1, null, "\\u00e9"]}',
        '{"answer": "So 3.\\n#### 3", "response": "3", "cut_off": true',
        '{"answer": "3", "response": "", "prompt": "Go <think>\\n"',
    ]
    (tmp_path / "rows.jsonl").write_text("".join(f"{row}}}\n" for row in typed))
    grade_file(tmp_path / "rows.jsonl", tmp_path / "rows.jsonl", 1, 10)
    lines = (tmp_path / "rows.jsonl").read_text().splitlines()
    assert [line.partition(', "correct"')[0] for line in lines] == typed
    graded = [(row["correct"], row["outcome"]) for row in map(json.loads, lines)]
    assert graded == [(True, "correct")] * 2 + [(False, "cut_off"), (False, "unparsable")]


@pytest.mark.parametrize(
    ("row", "message"),
    [
        ({"answer": "1", "response": None}, "'response' is missing or null"),
        ({"answer": "", "response": "1"}, "'answer' holds no final answer"),
    ],
)
def test_a_row_that_cannot_be_graded_is_not_called_wrong(tmp_path, row, message):
    path = write_rows(tmp_path / "rows.jsonl", [{"answer": "1", "response": "1"}, row])
    with pytest.raises(UserError, match=f"line 2: {message}") as raised:
        grade_file(path, tmp_path / "out.jsonl", 1, 10)
    assert "skip_bad_rows" not in str(raised.value)
    assert not (tmp_path / "out.jsonl").exists()


def problems_of(tmp_path, rows, instruction=None, **source):
    path = write_rows(tmp_path / "set.jsonl", rows)
    return build_problems(made_up(tmp_path), path, EvalSet(source="any", **source), instruction)


def test_gold_that_cannot_be_used_is_left_out_only_on_request(tmp_path):
    rows = [
        {"question": "A", "answer": "007"},
        {"problem": "B", "solution": "The claim follows by induction, as was to be shown."},
        {"question": "C", "answer": r"\boxed{3-}"},
    ]
    with pytest.raises(UserError, match=r"line 2: no final answer.*skip_bad_rows"):
        problems_of(tmp_path, rows)
    found = problems_of(tmp_path, rows, instruction="Box it.", skip_bad_rows=True)
    assert [each.gold for each in found.problems] == ["007", "3-"]
    assert found.problems[0].prompt == "<|start|>user\nA\n\nBox it.<|end|>\n<|start|>assistant\n"
    assert found.source["dropped"] == {"no_gold": 1}
    assert found.source["noted"] == {"gold_compared_as_text": 1}


@pytest.mark.parametrize(
    "gold",
    [
        *("0,5", "-0,5", "0,125", "1\u00a0234,5", "1.234,56", r"\boxed{2,5}", "2{,}5", "12,5 %"),
        *("(12)", "02-Jan", "1/2/2026", "N/A", "3-", "#DIV/0!", "She has 18 apples in all"),
    ],
)
def test_a_gold_that_would_be_misread_stops_the_run(tmp_path, gold):
    rows = [{"question": "A", "answer": "1"}, {"question": "B", "answer": gold}]
    with pytest.raises(UserError, match=r"line 2: .*(gold answer|no final answer).*skip_bad_rows"):
        problems_of(tmp_path, rows)


@pytest.mark.parametrize(("name", "count"), [("math500", 500), ("gsm8k", 1319)])
def test_every_gold_of_the_named_sets_is_accepted(tmp_path, real_data, name, count):
    found = build_problems(made_up(tmp_path), real_data / name / "test.jsonl")
    assert len(found.problems) == count


def test_copies_of_a_problem_count_once_and_must_agree(tmp_path):
    rows = [{"question": text, "answer": "2"} for text in ["Add 1 and 1"] * 11 + ["add 1  and 1"]]
    found = problems_of(tmp_path, rows)
    assert (len(found.problems), found.source["dropped"]) == (1, {"duplicate": 11})
    with pytest.raises(UserError, match=r"line 13: .* same question in line 1"):
        problems_of(tmp_path, [*rows, rows[0] | {"answer": "3"}])


def test_a_boxed_date_and_questions_that_differ_in_case_are_accepted(tmp_path):
    rows = {"When?": r"\boxed{2024-03-01}", "Reverse Go": "oG", "Reverse GO": "OG"}
    found = problems_of(tmp_path, [{"question": k, "answer": v} for k, v in rows.items()])
    assert [each.gold for each in found.problems] == ["2024-03-01", "oG", "OG"]


def test_a_set_that_is_mostly_without_gold_is_refused(tmp_path):
    rows = [{"prompt": "Write a poem", "completion": "Roses are red, and so on"}]
    with pytest.raises(UserError, match=r"1 of 1 rows.*line 1: no final answer.*'answer' column"):
        problems_of(tmp_path, rows, skip_bad_rows=True)
