"""What of the `cluster` section reaches the store and the pages."""

import json
from pathlib import Path

import pytest

from snaketune.config.loading import load_config
from snaketune.plan.pipeline import build_pipeline

ENVS = Path(__file__).parents[2] / "envs"


@pytest.fixture
def plan_for(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    return lambda **cluster: build_pipeline(load_config({"cluster": cluster}), ENVS).plan


def test_variables_and_set_up_lines_reach_no_step_yet_tell_preflights_apart(plan_for):
    plans = [
        plan_for(),
        plan_for(environment={"HF_TOKEN": "hush-1"}),
        plan_for(environment={"HF_TOKEN": "hush-2"}),
        plan_for(stages={"train": {"setup": "export HF_TOKEN=hush-1"}}),
    ]
    assert "hush" not in json.dumps([s.to_json() for plan in plans for s in plan.steps.values()])
    assert len({plan.step("preflight").product for plan in plans}) == len(plans)
