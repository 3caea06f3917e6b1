"""Tiny models, samples and jobs for the training tests."""

import shutil

import numpy as np
import torch
from safetensors.torch import load_file, save_file
from transformers import AutoConfig, AutoModelForCausalLM

from snaketune.config.loading import load_config
from snaketune.data.samples import SampleWriter
from snaketune.job import Job
from snaketune.store.step import Local
from snaketune.train.stages import Train

SHAPE = {
    "vocab_size": 101,
    "hidden_size": 32,
    "intermediate_size": 48,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "initializer_range": 0.1,
    "bos_token_id": 0,
    "eos_token_id": 1,
}
MIXTURE = SHAPE | {"moe_intermediate_size": 24, "num_experts_per_tok": 2}
CONFIGS = {
    "llama": SHAPE | {"tie_word_embeddings": True, "rope_theta": 50.0},
    "qwen2": SHAPE | {"use_sliding_window": True, "sliding_window": 5, "max_window_layers": 1},
    "qwen3": SHAPE | {"head_dim": 16},
    "qwen3_moe": MIXTURE | {"num_experts": 4, "norm_topk_prob": True},
    "deepseek_v2": MIXTURE
    | {
        "num_key_value_heads": 4,
        "n_routed_experts": 4,
        "n_shared_experts": 2,
        "first_k_dense_replace": 1,
        "kv_lora_rank": 16,
        "q_lora_rank": None,
        "qk_nope_head_dim": 8,
        "qk_rope_head_dim": 8,
        "v_head_dim": 8,
    },
    "dense-first": MIXTURE | {"model_type": "qwen3_moe", "num_experts": 4, "mlp_only_layers": [0]},
    "gpt2": {"vocab_size": 101, "n_embd": 32, "n_layer": 2, "n_head": 4, "eos_token_id": 1}
    | {"bos_token_id": 0, "resid_pdrop": 0, "embd_pdrop": 0, "attn_pdrop": 0},
    "gemma2": SHAPE | {"head_dim": 8, "sliding_window": 5},
    "granite": SHAPE | {"logits_scaling": 4.0, "residual_multiplier": 0.5},
    "mistral": SHAPE | {"sliding_window": 5},
    # Its positions come from the attention mask, so packed samples would see each other.
    "bloom": {"vocab_size": 101, "hidden_size": 32, "n_layer": 2, "n_head": 4},
}
# Plain PEFT is no reference for these.
UNUSUAL = {
    # The samples lie on both sides of the switch.
    "phi3": SHAPE
    | {"pad_token_id": 0, "max_position_embeddings": 64, "original_max_position_embeddings": 14}
    | {"rope_scaling": {"type": "longrope", "short_factor": [1.0] * 4, "long_factor": [9.0] * 4}},
    "dynamic-rope": SHAPE
    | {"model_type": "llama", "max_position_embeddings": 8}
    | {"rope_scaling": {"type": "dynamic", "factor": 8.0}},
    "mamba": {"vocab_size": 101, "hidden_size": 32, "num_hidden_layers": 2, "state_size": 4},
    "falcon_h1": SHAPE
    | {"mamba_d_ssm": 32, "mamba_n_heads": 4, "mamba_d_state": 4, "mamba_chunk_size": 8},
}
# Their heads are as wide as real ones.
FOR_OWN_KERNELS = {
    "wide": SHAPE
    | {"model_type": "llama", "num_attention_heads": 2, "num_key_value_heads": 1}
    | {"head_dim": 64},
    "latent": CONFIGS["deepseek_v2"]
    | {"model_type": "deepseek_v3", "num_attention_heads": 1, "num_key_value_heads": 1}
    | {"qk_nope_head_dim": 128, "qk_rope_head_dim": 64, "v_head_dim": 128}
    | {"n_group": 1, "topk_group": 1},
}
_FEW_HEADS = {"num_attention_heads": 2, "num_key_value_heads": 1}
_WINDOWED = {"sliding_window": 5, "layer_types": ["sliding_attention", "full_attention"]}
# Each token takes every expert, so that rounding cannot tip the routing.
NEWER = {
    "sinks": SHAPE
    | _FEW_HEADS
    | _WINDOWED
    | {"model_type": "gpt_oss", "head_dim": 64, "num_local_experts": 2, "num_experts_per_tok": 2},
    "delta-net": MIXTURE
    | _FEW_HEADS
    | {"model_type": "qwen3_5_moe_text", "head_dim": 256, "num_experts": 2}
    | {"layer_types": ["linear_attention", "full_attention"], "shared_expert_intermediate_size": 24}
    | {"linear_num_key_heads": 1, "linear_num_value_heads": 2},
    "two-widths": SHAPE
    | _FEW_HEADS
    | _WINDOWED
    | {"model_type": "gemma4_text", "head_dim": 256, "global_head_dim": 512}
    | {"hidden_size_per_layer_input": 0, "final_logit_softcapping": 30.0},
}
OWN_KINDS = CONFIGS | UNUSUAL | FOR_OWN_KERNELS | NEWER


def write_model(folder, kind):
    torch.manual_seed(0)
    config = AutoConfig.for_model(**{"model_type": kind} | OWN_KINDS[kind])
    model = AutoModelForCausalLM.from_config(config)
    model.save_pretrained(folder)
    return folder


def starve_experts(deepseek, folder):
    """A copy whose routers choose only among experts 0 to 2, of eight."""
    shutil.copytree(deepseek, folder)
    for shard in folder.glob("*.safetensors"):
        tensors = {name: tensor.clone() for name, tensor in load_file(shard).items()}
        for name, tensor in tensors.items():
            if name.endswith("e_score_correction_bias"):
                tensor[:3] += 10
        save_file(tensors, shard, metadata={"format": "pt"})
    return folder


def write_samples(folder):
    """Nine training samples, so that at four a step each epoch ends with a single one."""
    random = np.random.default_rng(0)
    for name, count in {"train": 9, "validation": 3}.items():
        with SampleWriter(folder / name) as writer:
            for _ in range(count):
                length = int(random.integers(6, 24))
                prompt = int(random.integers(1, length - 2))
                writer.add(random.integers(2, 100, length), np.arange(length) >= prompt)
    return folder


def config_values(lora=None, cluster=None, precision=None, **train):
    return {
        "name": "toy",
        "model": "toy",
        "data": {"train": "unused"},
        "eval": {"sets": {"unused": "unused"}},
        "precision": precision,
        "lora": lora or ({} if train.get("method") == "full" else {"rank": 4}),
        "train": {"lr": 3e-3, "max_steps": 10, "samples_per_step": 4, "tokens_per_pass": 32}
        | {"weight_decay": 0.1, "max_grad_norm": 0.5}
        | train,
        "cluster": {"device": "cpu"} | (cluster or {}),
    }


def make_job(model, samples, output, start=None, **settings):
    if start:
        settings["lora"] = {"start_from": str(start)} | settings.get("lora", {})
    config = load_config(config_values(**settings))
    inputs = {"model": model, "train": samples / "train", "validation": samples / "validation"}
    inputs |= {"start": start} if start else {}
    stage = Train.configured(config, **{role: Local(path, "") for role, path in inputs.items()})
    return stage.in_job(Job({}, output, output / "state"))
