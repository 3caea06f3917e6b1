"""`snaketune plan`, against a stand-in Hub that has R1's config and the real files' sizes."""

import json
import re
import subprocess
import sys

import pytest
from workflow.work_folder import ROOT, TINY, WorkFolder

from snaketune.builtin.tiny_deepseek import CONFIG

R1 = CONFIG | {
    "vocab_size": 129_280,
    "hidden_size": 7168,
    "intermediate_size": 18_432,
    "moe_intermediate_size": 2048,
    "num_hidden_layers": 61,
    "first_k_dense_replace": 3,
    "num_attention_heads": 128,
    "q_lora_rank": 1536,
    "kv_lora_rank": 512,
    "qk_nope_head_dim": 128,
    "qk_rope_head_dim": 64,
    "v_head_dim": 128,
    "n_routed_experts": 256,
    "num_experts_per_tok": 8,
}


def plan(folder, config, *flags):
    command = [sys.executable, ROOT / "scripts/plan.py", "--configfile", config, *flags]
    done = subprocess.run(command, cwd=folder, capture_output=True, text=True, check=False)
    assert done.returncode == 0, done.stderr
    return done.stdout


@pytest.fixture
def locked(hub, tmp_path):
    """A work folder whose lock gives R1 its true 689 GB, with a Hub that is no longer needed."""
    hub.publish(
        "deepseek-ai/DeepSeek-R1", {"config.json": json.dumps(R1), "model.safetensors": "w" * 77}
    )
    for repo in ("AI-MO/NuminaMath-TIR", "HuggingFaceH4/MATH-500"):
        hub.publish(repo, {"train.jsonl": repo, "test.jsonl": f"{repo} test"}, "datasets")
    hub.publish("openai/gsm8k", {"main/test-00000-of-00001.parquet": "gsm8k"}, "datasets")
    plan(tmp_path, ROOT / "config/deepseek-r1.yaml")
    lock = tmp_path / "snaketune.lock"
    lock.write_text(re.sub(r'"size": 77\b', '"size": 689000000000', lock.read_text()))
    assert "model.safetensors" not in hub.downloads
    return tmp_path


def test_r1_on_one_node_needs_no_cast_and_fits_only_the_larger_card(locked):
    said = plan(locked, ROOT / "config/deepseek-r1-one-node.yaml")
    assert not re.search(r"^cast", said, re.MULTILINE)
    assert re.search(r"^download.model +will run +689GB", said, re.MULTILINE)
    assert re.search(r"^merge +will run +689GB", said, re.MULTILINE)
    assert re.search(r"h200 .*: fits, an estimated 12\d\.\d GiB", said)
    assert re.search(r"h100 .*: DOES NOT FIT.*\n.*\n.*train.parallel: \{experts: 16\}", said)
    assert not list(locked.glob("store/*-*"))


def test_the_recipes_layout_counts_the_cast_and_the_named_card(locked):
    said = plan(locked, ROOT / "config/deepseek-r1.yaml", "--config", "cluster={gpu_type: H200}")
    assert re.search(r"^cast +will run +1.38TB", said, re.MULTILINE)
    assert re.search(r"needs an estimated 2\.9\dTB more", said)
    assert "15 × 8 ranks, colossalai engine, bf16, experts 8, pipeline 3, zero 1" in said
    assert "h200 (139.8 GiB): fits" in said
    assert "h100" not in said


def test_what_is_built_shows_as_cached(tmp_path):
    WorkFolder(tmp_path).run("cast")
    said = plan(tmp_path, TINY)
    assert re.search(r"^cast +cached$", said, re.MULTILINE)
    assert re.search(r"^train +will run +\d", said, re.MULTILINE)
    assert "train: asks for no GPU." in said
