"""The CPU image, built on a base made here, and the tiny DeepSeek pipeline inside it.

SNAKETUNE_TEST_IMAGE=cuda builds that image instead, and a .sqsh file there is used as it is.
"""

import json
import os
import shutil
import sys
from pathlib import Path

import pytest
import yaml
from images.tools import SLOW, add_base_image, all_output_of, need_runtime, output_of, with_a_driver
from installed import need_image_tools
from workflow.work_folder import TINY, WorkFolder

from snaketune import ROOT
from snaketune.images.container import Container
from snaketune.store.plan import Plan
from snaketune.store.step import Step

pytestmark = SLOW

SOURCE = os.environ.get("SNAKETUNE_TEST_IMAGE") or "cpu"
# With no index for torch, the wheel folder in PIP_FIND_LINKS decides which build it is.
IMAGE = {"source": SOURCE, "args": {"BASE_IMAGE": "localhost/base", "TORCH_INDEX_URL": ""}}
# Every Python that a job starts runs this, and so says where it ran and what it could see.
WITNESS = """
import json as _json, os as _os, sys as _sys
if _os.path.isdir(".witnessed"):
    _seen = [p for p in _os.environ["HOSTS_PACKAGES"].split(":") if _os.path.exists(p)]
    _said = {"argv": _sys.orig_argv, "prefix": _sys.prefix, "hosts_packages": _seen}
    with open(f".witnessed/{_os.urandom(8).hex()}", "w") as _file:
        _json.dump(_said | {"node": _os.environ.get("SLURMD_NODENAME")}, _file)
"""
SERVER = """
import json, sys
from http.server import BaseHTTPRequestHandler, HTTPServer

class Answers(BaseHTTPRequestHandler):
    def do_GET(self):
        self.answer({"data": []})

    def do_POST(self):
        body = json.loads(self.rfile.read(int(self.headers["Content-Length"])))
        model_type = json.load(open(sys.argv[1] + "/config.json"))["model_type"]
        choice = {"text": f"{model_type} in {sys.prefix}", "finish_reason": "stop"}
        usage = {"prompt_tokens": len(body["prompt"]), "completion_tokens": 2}
        self.answer({"choices": [choice], "usage": usage})

    def answer(self, value):
        self.send_response(200)
        self.end_headers()
        self.wfile.write(json.dumps(value).encode())

HTTPServer(("127.0.0.1", int(sys.argv[2])), Answers).serve_forever()
"""
WHAT_A_GPU_NEEDS = """
import ctypes, json, pathlib, sys, torch, triton
from triton.backends.nvidia import driver
from triton.runtime.build import compile_module_from_src

for name in ("libcuda.so.1", "libcudart.so", "libibverbs.so.1", "libmlx5.so.1"):
    ctypes.CDLL(name)
# Triton's first step on a GPU. It needs gcc, Python.h and the driver's library.
source = pathlib.Path(driver.__file__).with_name("driver.c").read_text()
try:
    compile_module_from_src(
        source, "cuda_utils", driver.library_dirs(), driver.include_dirs, driver.libraries
    )
except ImportError as error:
    assert "undefined symbol: cu" in str(error), "only the empty driver may stop it"

@triton.jit
def fill(out):
    triton.language.store(out, 1.0)

hopper = triton.backends.compiler.GPUTarget("cuda", 90, 32)
kernel = triton.compile(triton.compiler.ASTSource(fill, {"out": "*fp32"}), target=hopper)
print(json.dumps([torch.__version__, torch.cuda.nccl.version(), len(kernel.asm["cubin"]) > 0]))
"""


@pytest.fixture(scope="module")
def work(scratch, slurm):
    """A copy of the checkout with a .venv in it, and its store behind a link."""
    import torch

    folder = WorkFolder(scratch / "checkout", "run.yaml")
    folder.copy_checkout()
    (scratch / "store").mkdir()
    (folder.path / "store").symlink_to("../store")
    beside_the_work = folder.path / ".venv/lib/python3.11/site-packages/host.py"
    beside_the_work.parent.mkdir(parents=True)
    beside_the_work.touch()
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("HOSTS_PACKAGES", f"{torch.__file__}:{beside_the_work}")
        yield folder


@pytest.fixture(scope="module")
def image(work, scratch):
    """Built by the `image` target, as a Slurm job."""
    if SOURCE.endswith(".sqsh"):
        return {"source": SOURCE}
    need_image_tools("mmdebstrap")
    output_of("mmdebstrap", "--quiet", "--variant=apt", "bookworm", scratch / "base.tar")
    add_base_image("localhost/base", scratch / "base.tar")
    stages = {"image": {"local": False, "partition": "other", "cpus": 2}}
    output = run(work, "image", {"image": IMAGE, "builder": "buildah", "stages": stages})
    assert "SLURM jobid" in output
    (built,) = work.path.glob("store/image-*/output/image.sqsh")
    assert "opt/venv/bin/python3" in output_of("unsquashfs", "-l", built, "opt/venv/bin")
    return IMAGE


def file_of(work):
    if SOURCE.endswith(".sqsh"):
        return Path(SOURCE)
    return next(work.path.glob("store/image-*/output/image.sqsh"))


def run(work, target, cluster, **changes):
    config = yaml.safe_load(TINY.read_text()) | changes | {"cluster": cluster}
    (work.path / "run.yaml").write_text(yaml.safe_dump(config))
    # On a busy machine, a build outlasts the patience of `work.run`.
    words = [sys.executable, "-m", "snakemake", "--profile", "slurm", target]
    return all_output_of(*words, "--configfile", "run.yaml", cwd=work.path)


def witnessed(work, target, cluster, **changes):
    """Run, and return what each of our Python processes in an image said, by what it ran."""
    package = work.path / "snaketune/__init__.py"
    package.write_text((ROOT / "snaketune/__init__.py").read_text() + WITNESS)
    shutil.rmtree(work.path / ".witnessed", ignore_errors=True)
    (work.path / ".witnessed").mkdir()
    output = run(work, target, cluster, **changes)
    assert "image_file" not in output, "an edit to our code rebuilt the image"
    inside = {}
    for path in (work.path / ".witnessed").iterdir():
        said = json.loads(path.read_text())
        assert len(said["hosts_packages"]) == (0 if said["prefix"] == "/opt/venv" else 2), said
        if said["prefix"] == "/opt/venv":
            words = said["argv"]
            what = words[words.index("-m") + 1] if "-m" in words else Path(words[1]).name
            if what == "snaketune.pipeline.job":
                what = words[words.index("--step") + 1].partition(".")[0]
            inside.setdefault(what, set()).add(said["node"])
    return inside


def two_nodes(runtime, image, **more):
    on_fake_gpus = {"nodes": 2, "gpus_per_node": 1, "device": "cpu", "gpu_type": "fake"}
    return {"runtime": runtime, "image": image, **on_fake_gpus, **more}


def assert_it_learnt(work, engine):
    summary = work.training_summary()
    assert summary.items() >= {"engine": engine, "ranks": 2}.items()
    assert summary["validation_loss_end"] < summary["validation_loss_start"] - 1


def test_the_whole_pipeline_runs_in_the_image_under_apptainer(work, image):
    need_runtime("apptainer")
    preset = yaml.safe_load(TINY.read_text())
    train = preset["train"] | {"parallel": {"shard": 2, "experts": 2}}
    # The generation jobs then run sympy in a sandbox in the image. Root needs this for it.
    as_root = {} if os.geteuid() else {"APPTAINER_ADD_CAPS": "CAP_SETFCAP"}
    cluster, scoring = two_nodes("apptainer", image, environment=as_root), {"run_code": True}
    inside = witnessed(work, "all", cluster, train=train, eval=preset["eval"] | scoring)
    assert inside["snaketune.train.worker"] == {"node1", "node2"}
    stages = ("cast", "prepare", "merge", "generate", "validate", "grade")
    assert inside.keys() >= set(stages)
    assert_it_learnt(work, "torch")
    assert "<html" in (work.results() / "report.html").read_text()
    assert list(work.path.glob(".snakemake/containers/*/home/.cache/snaketune/kernels-*.so"))


def test_colossalai_trains_from_the_images_own_stack(work, image):
    need_runtime("apptainer")
    train = yaml.safe_load(TINY.read_text())["train"]
    train |= {"engine": "colossalai", "parallel": {"experts": 2}}
    inside = witnessed(work, "train", two_nodes("apptainer", image), train=train)
    assert inside["snaketune.train.worker"] == {"node1", "node2"}
    assert_it_learnt(work, "colossalai")
    if image == IMAGE:
        assert not list(work.path.glob("store/environment-*"))


@pytest.mark.parametrize(("runtime", "seed"), [("enroot", 1), ("pyxis", 2)])
def test_the_same_file_trains_merges_and_serves(work, image, runtime, seed):
    need_runtime(runtime)
    ready = str(file_of(work))
    (work.path / "server.py").write_text(SERVER)
    evaluation = yaml.safe_load(TINY.read_text())["eval"] | {"backend": "server"}
    evaluation["server"] = {"command": ["python3", "server.py", "{model}", "{port}"]}
    cluster = two_nodes(runtime, ready, stages={"grade": {"image": "host", "local": True}})
    inside = witnessed(work, "all", cluster, seed=seed, eval=evaluation)
    assert inside["snaketune.train.worker"] == {"node1", "node2"}
    assert "merge" in inside
    assert inside.keys().isdisjoint({"generate", "grade"})
    assert_it_learnt(work, "torch")
    tuned = max(work.path.glob("store/generate-*/output/replies.*"), key=os.path.getmtime)
    assert "deepseek_v3 in /opt/venv" in tuned.read_text()


@pytest.mark.skipif("cuda" not in Path(SOURCE).name, reason="SNAKETUNE_TEST_IMAGE is not cuda")
def test_the_cuda_image_has_all_that_a_gpu_needs_but_the_driver(work, image, tmp_path, monkeypatch):
    need_runtime("apptainer")
    monkeypatch.chdir(tmp_path)
    step, file = Step("cast", "cast", 1, {}, {}), file_of(work)
    Plan("run", tmp_path, {}, {step.product: step}, {}).write(tmp_path / "plan.json")
    container = Container(
        "apptainer", str(file), "plan.json", "cast", 1, True, False, [], [], None, []
    )
    (tmp_path / "check.py").write_text(WHAT_A_GPU_NEEDS)
    environment = os.environ | with_a_driver(tmp_path) | {"TRITON_INTERPRET": "0"}
    words, environment = container.command(["python3", "check.py"], environment, {})
    assert json.loads(output_of(*words, env=environment)) == ["2.11.0+cu130", [2, 28, 9], True]
    variables = output_of("unsquashfs", "-cat", file, "etc/environment").splitlines()
    assert "NVIDIA_DRIVER_CAPABILITIES=compute,utility" in variables
