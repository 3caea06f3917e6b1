"""What the workflow does around a server that its jobs start."""

import os
import subprocess
import sys
from contextlib import chdir

import pytest
import yaml
from json_lines import write_rows
from workflow import in_process
from workflow.work_folder import WorkFolder

from snaketune import ROOT
from snaketune.config.runs import load_runs
from snaketune.errors import UserError
from snaketune.evaluate.stages import Generate
from snaketune.pipeline.commands import step_script
from snaketune.pipeline.sweep import build_runs
from snaketune.pipeline.turns import run_in_turn

SERVER = """
import json, os, sys
from http.server import BaseHTTPRequestHandler, HTTPServer
class Answers(BaseHTTPRequestHandler):
    def do_GET(self):
        self.send_error(404)
    def do_POST(self):
        body = json.loads(self.rfile.read(int(self.headers["Content-Length"])))
        choice = {"text": "40" if "merge" in sys.argv[1] else "0", "finish_reason": "stop"}
        usage = {"prompt_tokens": len(body["prompt"]), "completion_tokens": 1}
        # The last set has the longest prompts.
        self.send_response(401 if os.path.exists("fail") and len(body["prompt"]) > 100 else 200)
        self.end_headers()
        self.wfile.write(json.dumps({"choices": [choice], "usage": usage}).encode())
print(os.getpid(), file=open("starts", "a"), flush=True)
HTTPServer(("127.0.0.1", int(sys.argv[2])), Answers).serve_forever()
"""


@pytest.fixture
def served(project, monkeypatch):
    (project.folder / "serve.py").write_text(SERVER)
    write_rows(project.folder / "b.jsonl", in_process.sums([20, 30]))
    write_rows(project.folder / "c.jsonl", [{"question": "Add. " * 40, "answer": "40"}])
    project.config["eval"] |= {
        "sets": {"a": "exam.jsonl", "b": "b.jsonl", "c": "c.jsonl"},
        "backend": "server",
        "server": {"command": [sys.executable, "serve.py", "{model}", "{port}"]},
    }
    monkeypatch.setattr(
        in_process, "run_step", lambda plan, step, *_: run_in_turn(plan, step, 0, 1, None)
    )
    project.starts = lambda: (project.folder / "starts").read_text().split()
    return project


def test_each_model_is_loaded_once_for_all_sets_and_a_failure_keeps_the_earlier_ones(served):
    (served.folder / "fail").touch()
    served.config["data"]["validation_fraction"] = 0.5
    served.config["eval"]["examples"] = 1
    with pytest.raises(UserError, match=r"(?s)HTTP 401.*server-0-.*log ends"):
        served.run("evaluate")
    assert len(list(served.folder.glob("store/generate-*/manifest.json"))) == 3
    assert len(served.starts()) == 1
    (served.folder / "fail").unlink()
    served.run("evaluate")
    assert len(served.starts()) == 3
    scores = [
        (s["base"]["accuracy"], s["tuned"]["accuracy"]) for s in served.metrics()["sets"].values()
    ]
    assert scores == [(0, 0.25), (0, 0.5), (0, 1)]
    for pid in served.starts():
        with pytest.raises(ProcessLookupError):
            os.kill(int(pid), 0)


def test_no_second_job_is_queued_while_a_models_server_may_do_its_work(served):
    (served.folder / "run.yaml").write_text(yaml.safe_dump(served.config))
    listing = WorkFolder(served.folder, "run.yaml").run("evaluate", "--dry-run")
    inputs = {
        job.partition("step=")[2].partition(",")[0]: job.partition("output:")[0]
        for job in listing.split("rule generate:")[1:]
    }
    assert "/problems.c.0" in inputs["generate.base.a"]
    assert "/generate.base.a.0" in inputs["generate.base.b"]
    assert "/generate.base.b.0" in inputs["generate.base.c"]
    assert "/generate.base" not in inputs["generate.tuned.a"]


def planned(project, **changes):
    with chdir(project.folder):
        plan = build_runs(load_runs(project.config | changes), ROOT / "envs").plan
    return plan, plan.step("generate.base.a")


def test_replies_that_a_server_gave_as_text_are_out_of_date_and_local_ones_are_not(served):
    local = {"sets": served.config["eval"]["sets"]}
    assert planned(served, eval=local)[1].revision == Generate.revision
    assert planned(served)[1].revision > Generate.revision + 1


@pytest.mark.parametrize(
    ("cluster", "seen"),
    [
        ({"gpus_per_node": 2}, "unset unset"),
        ({"gpus_per_node": 2, "environment": {"OMP_NUM_THREADS": "3"}}, "3 unset"),
        ({"gpus_per_node": 0}, "64 64"),
    ],
)
def test_a_gpu_servers_workers_do_not_each_get_all_the_cores(served, cluster, seen):
    plan, step = planned(served, cluster=cluster)
    show = 'echo "${OMP_NUM_THREADS-unset} ${MKL_NUM_THREADS-unset}" #'
    script = step_script(plan, served.folder / "plan.json", step, show, 64, False)
    as_snakemake_does = os.environ | {"OMP_NUM_THREADS": "64", "MKL_NUM_THREADS": "64"}
    done = subprocess.run(
        ["bash", "-c", script], env=as_snakemake_does, capture_output=True, text=True
    )
    assert done.stdout.strip() == seen
