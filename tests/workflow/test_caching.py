"""The real workflow on the tiny DeepSeek preset: what runs, and what does not."""

import os
import shutil

import pytest
import yaml
from workflow.work_folder import AFTER_MERGE, AFTER_TRAIN, WorkFolder

pytestmark = pytest.mark.xdist_group("caching")

NEW_KINDS = {
    "download": {"download"},
    "cast": {"cast"},
    "prepare": {"prepare", "problems", "overlap", "code"},
    "train": {"train"},
    "merge": {"merge"},
    "export": {"merge"},
    "evaluate": {"generate", "grade", "validate", "compare"},
    "report": {"report", "card"},
}


@pytest.fixture(scope="module")
def stages(tmp_path_factory):
    """A finished run, built one target at a time, and the kinds of product that each one made."""
    work, made = WorkFolder(tmp_path_factory.mktemp("work") / "café's $runs"), {}
    for target in NEW_KINDS:
        before = work.products()
        work.run(target)
        made[target] = {product.split("-")[0] for product in work.products() - before}
    return work, made


@pytest.fixture
def work(stages, tmp_path):
    """A copy, so every test also shows that a moved store still hits."""
    return WorkFolder(shutil.copytree(stages[0].path, tmp_path / "moved {here}", symlinks=True))


def test_each_target_builds_its_own_stage_alone(stages):
    work, made = stages
    assert made == NEW_KINDS
    for name in ("adapter/adapter_config.json", "merged/config.json", "export/config.json"):
        assert (work.results() / name).is_file()
    assert "<html" in (work.results() / "report.html").read_text()


def test_a_second_run_does_nothing_whatever_was_touched_or_deleted(work):
    for path in work.path.rglob("*"):
        os.utime(path)
    for folder in (work.path / ".snakemake", *work.path.glob("store/cast-*")):
        shutil.rmtree(folder)
    assert work.jobs("all") == {}


def test_a_new_rate_reruns_training_and_what_follows_and_the_old_one_is_then_free(work):
    adapter = work.results() / "adapter/adapter_model.safetensors"
    first = adapter.read_bytes()
    assert work.jobs("all", "--config", "train={lr: 2e-3}") == AFTER_TRAIN | {"train_adapter": 1}
    assert adapter.read_bytes() != first
    assert yaml.safe_load((work.results() / "config.yaml").read_text())["train"]["lr"] == 2e-3
    assert not (work.results() / "export").exists()
    assert work.jobs("all") == {}
    assert adapter.read_bytes() == first


def test_the_saved_config_repeats_the_run(work):
    work.config = shutil.copy(work.results() / "config.yaml", work.path / "again.yaml")
    assert work.jobs("all") == {}


def test_layout_and_logging_rerun_nothing(work):
    train = "train={parallel: {shard: 2}, tokens_per_pass: 99, checkpoint_every_steps: 1}"
    assert work.jobs("all", "-n", "--config", train, "cluster={nodes: 2, partition: big}") == {}


def test_a_redo_rebuilds_the_stage_and_its_followers_and_keeps_the_old(work):
    assert work.jobs("all", "-R", "merge") == AFTER_MERGE | {"merge_shards": 1}
    assert len(list(work.path.glob("store/set-aside/merge-*/manifest.json"))) == 1
    both = {"cast_shards": 1, "train_adapter": 1, "generate": 2, "grade": 2, "validate": 2}
    assert work.jobs("all", "-n", "-R", "cast") == AFTER_TRAIN | both


def test_the_rule_graph_shows_every_stage_even_when_all_are_cached(work):
    graph = work.run("all", "--rulegraph")
    for rule in ("download_files", "cast_shards", "prepare_samples", "train_adapter", *AFTER_TRAIN):
        assert f'"{rule}"' in graph


def test_a_folder_of_the_users_in_results_is_never_replaced(work):
    (work.results() / "adapter").unlink()
    (work.results() / "adapter").mkdir()
    status, output = work.attempt("all")
    assert status == 1
    assert "Move it away" in output
    assert "Traceback" not in output
