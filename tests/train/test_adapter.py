import json
from types import SimpleNamespace

import pytest
import torch
from commands import script
from peft import PeftModel
from train import reference, toys
from train.bench import adapter, rows
from train.reference import divergence, plain

from snaketune.builtin.tiny_deepseek import tensor_specs
from snaketune.data.samples import Samples
from snaketune.errors import UserError
from snaketune.train.held_out import held_out_loss
from snaketune.train.launch import launch_training
from snaketune.train.methods.adapter import factors
from snaketune.train.model.building import build_network

pytestmark = pytest.mark.xdist_group("layouts")


@pytest.mark.parametrize(
    ("kind", "lora"),
    [
        *((kind, {}) for kind in ("deepseek_v3", "qwen3_moe", "llama", "gpt2")),
        *((kind, {"use_rslora": True}) for kind in ("qwen3_moe", "llama")),
    ],
)
def test_the_adapter_loads_in_plain_peft_and_its_merge_in_plain_transformers(
    bench, tmp_path, kind, lora
):
    base, merged, output = tmp_path / "bf16", tmp_path / "merged", tmp_path / "run"
    script("cast", "--input-fp8-hf-path", bench.model(kind), "--output-bf16-hf-path", base)
    launch_training(toys.make_job(base, bench.samples, output, lora=lora))
    script(
        "merge", "--base", bench.model(kind), "--adapter", output / "adapter", "--output", merged
    )

    adapted = PeftModel.from_pretrained(plain(base), output / "adapter")
    validation, ours = Samples(bench.samples / "validation"), rows(output)[-1]["validation_loss"]
    assert reference.mean_loss(adapted, validation, range(3)).item() == pytest.approx(
        ours, abs=1e-4
    )
    tokens = torch.from_numpy(Samples(bench.samples / "train")[0][0])[None]
    assert divergence(adapted, plain(merged), tokens) < 0.05 * divergence(
        adapted, plain(base), tokens
    )
    written = held_out_loss(merged, validation, torch.device("cpu"), "fp32", False)["loss"]
    assert written == pytest.approx(reference.mean_loss(plain(merged), validation, range(3)).item())


def test_routers_and_the_head_stay_frozen_and_each_expert_has_its_own_keys(bench, tmp_path):
    launch_training(toys.make_job(bench.model("deepseek_v3"), bench.samples, tmp_path, max_steps=1))
    names = set(adapter(tmp_path))
    assert "base_model.model.model.layers.3.mlp.experts.7.up_proj.lora_A.weight" in names
    assert not [name for name in names if ".gate." in name or "lm_head" in name]


def test_the_real_r1_config_builds_with_the_recipes_adapter_and_names(real_data, tmp_path):
    folder, targets = real_data / "models/DeepSeek-R1", "gate_proj up_proj down_proj"
    config = json.loads((folder / "config.json").read_text())
    job = toys.make_job(folder, tmp_path, tmp_path, lora={"rank": 8, "targets": targets})
    shapes = {name: tuple(shape) for name, _, shape in tensor_specs(config)}
    headers = SimpleNamespace(names=list(shapes), matrix_shape=lambda part: shapes[part.name])
    network = build_network(job, headers, None).network.hf_model
    values = sum(factor.parameter.numel() for factor in factors(network))
    assert round(values / 1e9, 1) == 3.3
    frozen = {name for name in network.state_dict() if ".update." not in name}
    assert {name.replace(".experts.", ".experts.255.") for name in frozen} <= shapes.keys()


def test_first_values_depend_on_the_seed_and_the_name_alone(bench, tmp_path):
    def first_a(folder, targets, seed=0):
        settings = {"max_steps": 1, "lora": {"targets": targets}, "weight_decay": 0}
        job = toys.make_job(bench.model("llama"), bench.samples, tmp_path / folder, **settings)
        launch_training(job.model_copy(update={"seed": seed}))
        # B starts at zero, so the first step leaves A as it was.
        return adapter(job.output)["base_model.model.model.layers.1.self_attn.v_proj.lora_A.weight"]

    alone = first_a("alone", "v_proj")
    assert torch.equal(alone, first_a("among", "all-linear"))
    assert not torch.equal(alone, first_a("other", "v_proj", seed=1))
    assert alone[0, :3].tolist() == pytest.approx([-0.14816844, -0.02763273, 0.00270573], abs=1e-7)


def test_the_same_settings_give_the_same_losses_in_every_release(bench, tmp_path):
    """If this must change, so must the train step's version."""
    job = toys.make_job(bench.model("deepseek_v3"), bench.samples, tmp_path, max_steps=4)
    launch_training(job)
    assert [row["loss"] for row in rows(tmp_path)[1:]] == pytest.approx(
        [6.83339, 6.76126, 6.99114, 6.38476], abs=1e-4
    )


def test_a_misspelt_target_is_named(bench, tmp_path):
    job = toys.make_job(bench.model("llama"), bench.samples, tmp_path, lora={"targets": "qproj"})
    with pytest.raises(UserError, match=r"no layer 'qproj'.*Did you mean 'q_proj'"):
        launch_training(job)


@pytest.mark.parametrize(("other", "message"), [("gpt2", "not a linear layer"), ("qwen3", "shape")])
def test_another_models_adapter_is_refused(bench, tmp_path, other, message):
    start = bench.job(other, tmp_path).start.path
    with pytest.raises(UserError, match=message):
        launch_training(toys.make_job(bench.model("llama"), bench.samples, tmp_path, start))


def test_a_rank_that_contradicts_the_starting_adapter_is_refused(bench, tmp_path):
    with pytest.raises(UserError, match=r"lora\.rank is 8, but .* has 4"):
        bench.job("llama", tmp_path, lora={"rank": 8})


def test_asking_for_a_gpu_never_falls_back_to_the_cpu(bench, tmp_path, monkeypatch):
    monkeypatch.setattr(torch.cuda, "device_count", lambda: 0)
    job = bench.job("llama", tmp_path, cluster={"device": "auto", "gpus_per_node": 1})
    with pytest.raises(UserError, match="sees 0 GPUs"):
        launch_training(job)


def test_metrics_reach_both_trackers_and_a_trace_is_recorded(bench, tmp_path, monkeypatch):
    from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

    for name, value in {"MODE": "offline", "ERROR_REPORTING": "false", "CONSOLE": "off"}.items():
        monkeypatch.setenv(f"WANDB_{name}", value)
    launch_training(bench.job("llama", tmp_path, log_to="tensorboard, wandb", profile_steps=2))
    logs = tmp_path / "state/logs"
    scalars = EventAccumulator(str(logs / "tensorboard")).Reload().Scalars("loss")
    assert [event.value for event in scalars] == pytest.approx(bench.reference("llama").losses)
    [run] = logs.glob("wandb/offline-run-*/*.wandb")
    assert run.read_bytes().count(b"grad_norm") >= 10
    events = json.loads((logs / "trace-rank-0.json").read_text())["traceEvents"]
    assert sum(event["name"].startswith("ProfilerStep") for event in events) == 2
