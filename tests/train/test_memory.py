"""What is chosen to fit a card, for published models' sizes."""

from dataclasses import replace
from pathlib import Path
from types import SimpleNamespace

import pytest
import torch
from train import toys

from benchmarks.model_sizes import (
    GEMMA4_31B,
    GPT_OSS_20B,
    LLAMA_8B,
    LLAMA_70B,
    QWEN3_5_9B,
    QWEN3_5_35B,
)
from snaketune.data.samples import SampleWriter
from snaketune.models.description import structure_of
from snaketune.train.memory import fitting
from snaketune.train.memory.estimate import GIB, USABLE_SHARE, MemoryEstimate, MemoryPlan
from snaketune.train.memory.host import free_host_bytes
from snaketune.train.memory.set_ups import SetUps


def memory(dropout=0.0, config=LLAMA_8B, **train):
    settings = {"tokens_per_pass": None, "samples_per_step": 64} | train
    lora = {"rank": 16, "dropout": dropout}
    job = toys.make_job(Path(), Path(), Path(), precision="bf16", lora=lora, **settings)
    is_quantised = "quantization_config" in config
    return MemoryEstimate(
        job, structure_of(config), config, is_quantised, is_compiled=True, is_hopper=True
    )


@pytest.mark.parametrize(
    ("config", "tokens", "measured"),
    [
        (LLAMA_8B, 16896, 74.0),
        (GPT_OSS_20B, 16896, 52.1),
        (GEMMA4_31B, 4224, 117.2),
        (QWEN3_5_9B, 16896, 87.6),
    ],
)
def test_the_estimate_stays_near_what_an_h200_measured(config, tokens, measured):
    peak = memory(config=config).peak(MemoryPlan(tokens, 0))
    assert peak / GIB == pytest.approx(measured, rel=0.03)


def set_ups(card, host=1000, longest=2048, is_known=True, **settings):
    return SetUps(memory(**settings), card * GIB, host * GIB, longest, 700, is_known)


def test_narrow_experts_get_micro_batches_that_keep_the_gpu_busy():
    assert set_ups(140, config=QWEN3_5_35B).chosen().tokens_per_pass > 10_500


def test_layers_whose_needs_are_unknown_get_the_smallest_choice():
    assert set_ups(140, is_known=False).chosen() == MemoryPlan(2112, 32)


@pytest.mark.parametrize("dropout", [0, 0.05])
@pytest.mark.parametrize("card", [24, 32, 40, 80, 140])
def test_layers_are_recomputed_only_as_far_as_memory_demands(card, dropout):
    choices = set_ups(card, dropout=dropout)
    plan = choices.chosen()
    assert choices.peak(plan) <= USABLE_SHARE * card * GIB and not plan.parks_activations
    if plan.recomputed_layers:
        assert not choices.fits(MemoryPlan(plan.tokens_per_pass, plan.recomputed_layers - 1))


def test_dropout_a_long_sample_and_a_small_step_each_change_the_choice():
    usual = set_ups(80).chosen()
    assert usual == MemoryPlan(12672, 0)
    assert set_ups(80, dropout=0.05).chosen().tokens_per_pass < usual.tokens_per_pass
    assert set_ups(80, longest=32_000).chosen().recomputed_layers > 16
    assert set_ups(80, samples_per_step=4).chosen() == MemoryPlan(4224, 0)


def test_what_the_config_sets_is_kept_even_if_it_does_not_fit():
    choices = set_ups(24, tokens_per_pass=9999, activation_checkpointing=False)
    assert choices.chosen() == MemoryPlan(9999, 0)


@pytest.mark.parametrize(
    ("card", "longest", "kind"),
    [
        (80, 2048, "resident"),
        (24, 2048, "recomputed"),
        (40, 96_000, "parked"),
        (12, 2048, "streamed"),
    ],
)
def test_less_room_moves_more_off_the_gpu(card, longest, kind):
    choices = set_ups(card, longest=longest)
    assert choices.chosen().kind == kind and choices.fits(choices.chosen())


def test_what_fits_stays_on_the_gpu_and_then_in_host_memory():
    choices = set_ups(80, host=80, config=LLAMA_70B)
    plan = choices.chosen()
    assert choices.fits(plan) and 0 < plan.disk_layers < plan.streamed_layers < 80
    assert not choices.fits(replace(plan, streamed_layers=plan.streamed_layers - 1))
    assert not choices.fits(replace(plan, disk_layers=plan.disk_layers - 1))
    assert set_ups(80, config=LLAMA_70B).chosen().disk_layers == 0
    assert set_ups(80, config=LLAMA_70B, offload_parameters=True).chosen().streamed_layers == 80


@pytest.mark.parametrize(
    ("config", "steps", "card", "is_worth_it"),
    [
        (LLAMA_8B, 5, 80, False),
        (LLAMA_8B, 500, 80, True),
        (LLAMA_8B, 5, 12, True),
        (QWEN3_5_9B, 5, 140, True),
    ],
)
def test_only_a_short_run_that_loses_nothing_else_stays_uncompiled(
    tmp_path, monkeypatch, config, steps, card, is_worth_it
):
    with SampleWriter(tmp_path / "train") as writer:
        writer.add([1] * 700, [True] * 700)
    monkeypatch.setattr(fitting, "card_bytes", lambda _: card * GIB)
    monkeypatch.setattr(fitting, "is_hopper", lambda _: True)
    monkeypatch.setattr(fitting, "all_reduce", lambda value, *_: value)
    settings = {"tokens_per_pass": None, "samples_per_step": 32, "max_steps": steps}
    job = toys.make_job(Path(), tmp_path, Path(), precision="bf16", **settings)
    checkpoint = SimpleNamespace(config=config, is_quantised=False)
    found = fitting.is_worth_compiling(job, structure_of(config), checkpoint, torch.device("cuda"))
    assert found == is_worth_it


def test_weights_that_no_file_holds_must_fit_host_memory():
    choices = set_ups(24, host=24, config=LLAMA_70B, frozen_weights="nf4")
    assert choices.chosen().disk_layers == 0 and not choices.fits(choices.chosen())


@pytest.mark.parametrize(
    ("line", "folder", "name"),
    [("0::/job/step", "", "memory.max"), ("4:memory:/job/step", "memory", "memory.limit_in_bytes")],
)
def test_a_jobs_cgroup_limits_its_host_memory(tmp_path, line, folder, name):
    step = tmp_path / "sys/fs/cgroup" / folder / "job/step"
    for made in (step, tmp_path / "proc/self"):
        made.mkdir(parents=True)
    assert free_host_bytes(tmp_path) > 5000
    (tmp_path / "proc/self/cgroup").write_text(f"3:cpu,cpuacct:/other\n{line}\n")
    (step / name).write_text("max\n")
    (step.parent / name).write_text("5000\n")
    assert free_host_bytes(tmp_path) == 5000
