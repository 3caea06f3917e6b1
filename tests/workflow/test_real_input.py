"""A published model from the Hub, on GSM8K."""

import torch
import yaml
from json_lines import read_rows
from peft import PeftModel
from train.reference import divergence, plain
from transformers import AutoTokenizer
from workflow.work_folder import WorkFolder

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"


def test_a_slice_of_gsm8k_reaches_its_report_and_the_merge_keeps_the_adapter(real_data, tmp_path):
    test = real_data / "gsm8k/test.jsonl"
    config = {
        "name": "gsm8k",
        "model": {"source": MODEL},
        "data": {"train": {"source": str(real_data / "gsm8k/train.jsonl"), "limit": 100}},
        "train": {"lr": 3e-4, "max_steps": 4, "samples_per_step": 2},
        "eval": {"sets": {"gsm8k": str(test)}, "limit": 4, "max_new_tokens": 32, "examples": 0},
    }
    (tmp_path / "run.yaml").write_text(yaml.safe_dump(config))
    work = WorkFolder(tmp_path, "run.yaml")
    work.run("all", how=("--cores", "1"))
    results = work.results("gsm8k")
    assert "gsm8k" in (results / "report.html").read_text()
    summary = work.training_summary("gsm8k")
    assert summary["validation_loss_end"] < summary["validation_loss_start"]

    [base] = (path.parent for path in tmp_path.glob("store/download-*/output/model.safetensors"))
    row = read_rows(test)[0]
    text = AutoTokenizer.from_pretrained(results / "merged")(row["question"] + row["answer"])
    tokens = torch.tensor([text.input_ids])
    adapted = PeftModel.from_pretrained(plain(base), results / "adapter")
    to_merged, to_base = (divergence(adapted, plain(f), tokens) for f in (results / "merged", base))
    print(f"KL to the merge {to_merged:.6f}, to the base {to_base:.6f}")
    assert to_merged < 0.05 * to_base
