"""From a sweep's config to one plan."""

from collections import Counter

import pytest
import yaml
from workflow.work_folder import TINY

from snaketune import ROOT
from snaketune.config.loading import load_config_file
from snaketune.config.origins import read_yaml
from snaketune.config.runs import load_runs
from snaketune.errors import UserError
from snaketune.pipeline.schedule import Request, schedule
from snaketune.pipeline.sweep import build_runs
from snaketune.store.survey import Survey

LEAST = """name: s
model: builtin:tiny-deepseek
data: {train: builtin:word-problems}
eval: {sets: [builtin:word-problems]}
"""
GRID = LEAST + "sweep:\n  values:\n    train.lr: [1e-4, 2e-4]\n    lora: {rank: [4, 8]}\n"


@pytest.fixture
def load(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)

    def load_text(text):
        (file := tmp_path / "run.yaml").write_text(text)
        return load_runs(read_yaml(file)[0], [file])

    return load_text


@pytest.fixture
def build(load):
    return lambda text: build_runs(load(text), ROOT / "envs")


def scheduled(pipeline, **request):
    schedule(pipeline.graph, pipeline.plan, Request(**request), Survey(pipeline.plan))
    return Counter(pipeline.plan.step(name).kind for name in pipeline.plan.waits)


def test_each_variant_runs_with_every_combination(load):
    configs = load(GRID + "  variants:\n    off:\n    short: {data.train.limit: 9}\n").configs
    assert len(configs) == 8
    first, last = configs["off_lr-1e-4_rank-4"], configs["short_lr-2e-4_rank-8"]
    assert (first.name, first.data.train.limit) == ("s_off_lr-1e-4_rank-4", None)
    assert (last.train.lr, last.lora.rank, last.data.train.limit) == (2e-4, 8, 9)
    assert last.data.train.source == "builtin:word-problems"


@pytest.mark.parametrize(
    ("values", "labels"),
    [
        ("model.source: [a/b, c/d]", ["model-b", "model-d"]),
        ("model: [a/b, c/b]", ["model-1", "model-2"]),
        ("lora.targets: [[q, v], all-linear]", ["targets-q+v", "targets-all-linear"]),
        ("data.system: [null, 'Be $(brief)']", ["system-null", "system-Be_brief_"]),
    ],
)
def test_a_label_is_short_and_safe_in_a_path(load, values, labels):
    assert list(load(LEAST + f"sweep: {{values: {{{values}}}}}").configs) == labels


def test_the_command_line_can_start_a_sweep_and_end_one():
    given = {"sweep": {"values": {"seed": ["1", "2"]}}}
    assert [run.seed for run in load_runs(given, demo=TINY).configs.values()] == [1, 2]
    assert not load_runs({"sweep": "null"}, demo=TINY).is_sweep


@pytest.mark.parametrize(
    ("sweep", "message"),
    [
        ("values:\n    train.lr:\n      - 1\n      - fast", "line 9: 'train.lr' is 'fast'"),
        ("values: {train.epoch: [1]}", "line 6: unknown key 'train.epoch'. Did you mean 'epochs'"),
        ("variants: {a: {trian.lr: 1}}", "line 6: unknown key 'trian'. Did you mean 'train'"),
        ("train.lr: [1, 2]", "line 5: .*under 'values'"),
        ("values: {train.lr: 1}", "train.lr must list its values"),
        ("values: {cluster.nodes: [1, 2]}", "cannot vary 'cluster'"),
        ("values: {eval.limit: [1, 2]}", "cannot vary 'eval.limit'"),
        ("values: {name: [a, b]}", "cannot vary 'name'"),
        ("variants: {../a: {}}", "folder's name"),
        ("values: {seed: [1]}\n  variants: {a: {seed: 2}}", "Vary it in one place"),
        (f"values: {{seed: {list(range(101))}}}", "over 100 runs"),
        ("values: {train.tokens_per_pass: [9, 99]}", "so they are one run"),
        ("values: {train.lr: [1e-4, 0.0001]}", "so they are one run"),
        ("values: {lora.targets: [o_proj, nope]}", "In the run targets-nope: lora.targets"),
        ("values: {lora.start_from: [results/s/adapter]}", "a folder that this sweep writes"),
        (
            "values: {seed: [1, 2], eval.backend: [server], "
            "eval.server.tuned: [{url: 'http://127.0.0.1:1/v1', model: m}]}",
            "scored by the one model",
        ),
    ],
)
def test_a_sweep_that_cannot_work_is_refused_with_its_cause(build, sweep, message):
    with pytest.raises(UserError, match=message):
        build(f"{LEAST}sweep:\n  {sweep}\n")


def test_a_command_for_one_run_refuses_a_sweep(load, tmp_path):
    load(GRID)
    with pytest.raises(UserError, match="line 5: this command takes one run"):
        load_config_file(tmp_path / "run.yaml")


def test_common_products_are_planned_once_and_each_target_covers_every_run(build):
    assert scheduled(build(GRID), targets=["train"]) == {"download": 2, "prepare": 1, "train": 4}
    pipeline = build(GRID)
    expected = {"cast": 1, "prepare": 1, "generate": 10, "report": 4, "card": 4, "sweep": 1}
    assert scheduled(pipeline).items() >= expected.items()
    assert pipeline.plan.waits["merge.lr-2e-4_rank-8"] == ["download.model", "train.lr-2e-4_rank-8"]


def test_a_saved_config_has_the_products_of_its_sweep_or_run(build):
    plan = build(GRID + "  variants: {a: , b: {data.system: '007', eval.top_p: 0.5}}").plan
    assert build(yaml.safe_dump(plan.config)).plan.steps.keys() == plan.steps.keys()
    assert [run.config["lora"]["alpha"] for run in plan.runs[:2]] == [8, 16]
    assert build(yaml.safe_dump(plan.runs[-1].config)).plan.steps.keys() < plan.steps.keys()


def test_scoring_checkpoints_changes_no_key_before_the_comparison(build):
    plain, scoring = build(LEAST), build(LEAST.replace("eval: {", "eval: {checkpoints: [9, 3], "))
    replaced = plain.plan.steps.keys() - scoring.plan.steps.keys()
    assert {plain.plan.steps[product].kind for product in replaced} == {"compare", "report", "card"}
    assert scoring.plan.step("train").fields["scored_steps"] == [3, 9]
    assert scheduled(scoring, targets=["merge"])["merge"] == 1


def test_a_checkpoint_that_training_never_reaches_is_refused(load):
    with pytest.raises(UserError, match=r"lists step 9, but train\.max_steps is 8"):
        load(LEAST.replace("eval: {", "eval: {checkpoints: 9, ") + "train: {max_steps: 8}")
