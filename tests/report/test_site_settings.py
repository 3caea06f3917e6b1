"""What of the `cluster` section reaches the store and the pages."""

import pytest
import yaml
from report.made_up_run import write_run
from workflow.work_folder import TINY

from snaketune import ROOT
from snaketune.config.loading import load_config
from snaketune.pipeline.build import build_pipeline
from snaketune.report.page import Run, render_page


@pytest.fixture
def plan_for(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)

    def plan_for(**cluster):
        config = load_config(yaml.safe_load(TINY.read_text()) | {"cluster": cluster})
        return build_pipeline(config, ROOT / "envs").plan

    return plan_for


def test_variables_and_set_up_lines_reach_no_step_yet_tell_preflights_apart(plan_for):
    plans = [
        plan_for(),
        plan_for(environment={"SITE": "hush-1"}),
        plan_for(environment={"SITE": "hush-2"}),
        plan_for(stages={"train": {"setup": "export SITE=hush-1"}}),
    ]
    assert "hush" not in repr([plan.steps for plan in plans])
    assert len({plan.step("preflight").product for plan in plans}) == len(plans)


def test_the_report_repeats_the_images_and_the_layout(plan_for, tmp_path):
    image = {"source": "cuda", "args": {"TORCH_VERSION": "2.13.0"}}
    generate = {"image": "docker://lab/server:1", "gpus": 2}
    stages = {"generate": generate | {"account": "ours"}}
    plan = plan_for(nodes=2, image=image | {"push": "site.example/lab/own:1"}, stages=stages)
    shown = plan.step("report").fields["config"]
    assert (shown["cluster"]["image"], shown["cluster"]["stages"]) == (
        image,
        {"generate": generate},
    )
    assert load_config(shown).cluster.gpus_for("generate") == 2
    manifest = {"sealed": "", "software": {}, "files": {}}
    run = Run("run", write_run(tmp_path / "run"), shown, training_manifest=manifest)
    assert "snakemake --profile slurm all" in render_page(run)
    shown["cluster"]["nodes"] = 1
    assert "snakemake --cores all all" in render_page(run)
