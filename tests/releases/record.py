"""PYTHONPATH=tests python tests/releases/record.py

Keep a small work folder, as this version writes it, in tests/releases/VERSION.tar.xz. Run it once
for each release that changes what is stored, and never replace an archive.
"""

import os
import shutil
import subprocess
import sys
import tarfile
import tempfile
from pathlib import Path

from sources.fake_hub import FakeHub, folder_files

from snaketune import ROOT, __version__
from snaketune.builtin import tiny_deepseek
from snaketune.files import write_json
from snaketune.store.product import products_in

CONFIG = """\
name: kept
model: {source: fixture/tiny}
data: {train: train.jsonl, validation: train.jsonl}
lora: {rank: 2, targets: [gate_proj, up_proj, down_proj]}
train:
  lr: 1e-2
  max_steps: 4
  samples_per_step: 2
  checkpoint_every_steps: 2
  frozen_weights: bf16
eval: {sets: {sums: fixture/sums}, max_new_tokens: 4}
"""
SMALLER = {
    **dict.fromkeys(("hidden_size", "intermediate_size", "moe_intermediate_size"), 16),
    **dict.fromkeys(("kv_lora_rank", "q_lora_rank", "v_head_dim"), 8),
    **{"qk_nope_head_dim": 4, "qk_rope_head_dim": 4, "n_routed_experts": 4},
    **{"num_hidden_layers": 2, "num_nextn_predict_layers": 0},
}


def sums(numbers):
    row = '{{"question": "What is {0} + {0}?", "answer": "{1}"}}\n'
    return "".join(row.format(number, 2 * number) for number in numbers)


def run(work, *words):
    subprocess.run([sys.executable, "-m", *words], cwd=work, check=True)


def pause_after_step_2(train):
    """Leave the folder as a kill after that checkpoint does."""
    train.manifest_path.unlink()
    shutil.rmtree(train.state / "checkpoints/step-4")
    shutil.rmtree(train.output / "adapter")
    (train.output / "summary.json").unlink()
    (attempt,) = train.attempts()
    write_json(next(train.attempts_folder.iterdir()), attempt | {"outcome": "running"})


def without_this_machine(work):
    for product in products_in(work / "store"):
        for path, attempt in zip(
            sorted(product.attempts_folder.iterdir()), product.attempts(), strict=True
        ):
            write_json(path, attempt | {"host": "node"})
    for folder in (".snakemake", "logs"):
        shutil.rmtree(work / folder)


def main():
    scratch, hub = Path(tempfile.mkdtemp(dir="/tmp")), FakeHub()
    os.environ |= {"HF_ENDPOINT": hub.url, "HF_HOME": str(scratch / "hub"), "PYTHONPATH": str(ROOT)}
    tiny_deepseek.CONFIG |= SMALLER
    tiny_deepseek.write_tiny_deepseek(scratch / "model")
    hub.publish("fixture/tiny", folder_files(scratch / "model"))
    hub.publish("fixture/sums", {"test.jsonl": sums(range(20, 24))}, kind="datasets")

    work = scratch / "work"
    run(scratch, "snaketune", "init", work)
    (work / "snaketune.schema.json").unlink()
    (work / "snaketune.yaml").write_text(CONFIG)
    (work / "train.jsonl").write_text(sums(range(8)))
    run(work, "snakemake", "--cores", "1", "all")
    finished = {product.name for product in products_in(work / "store")}
    run(work, "snakemake", "--cores", "1", "train", "--config", "name=paused", "seed=1")
    shutil.copy(work / "results/paused/adapter/adapter_model.safetensors", work / "unpaused")
    (work / "results/paused/adapter").unlink()
    (paused,) = (each for each in products_in(work / "store") if each.name not in finished)
    pause_after_step_2(paused)
    without_this_machine(work)
    with tarfile.open(Path(__file__).with_name(f"{__version__}.tar.xz"), "x:xz") as archive:
        archive.add(work, "work")
    shutil.rmtree(scratch)


if __name__ == "__main__":
    main()
