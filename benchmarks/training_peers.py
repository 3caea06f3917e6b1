"""transformers with PEFT, set up for speed, for training.py.

The peer gets rows of equal length, so it has no padding and needs no packing, and a bf16 adapter.
"""

from collections.abc import Callable
from typing import Any

import torch
from peft import LoraConfig, get_peft_model
from training_models import MEAN_LENGTH, Case
from transformers import AutoConfig, AutoModelForCausalLM

ROWS = 12


def peer_step(case: Case, setup: str, device: torch.device) -> Callable[[], int]:
    """A function that runs one optimiser step and returns its tokens."""
    if setup == "liger":
        from liger_kernel.transformers import apply_liger_kernel_to_llama

        apply_liger_kernel_to_llama()
    with device:
        config = AutoConfig.for_model(**case.config, use_cache=False)
        base: Any = AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16)
    if case.recomputes:
        base.gradient_checkpointing_enable({"use_reentrant": False})
    # For a type that it knows, PEFT moves the shared experts' targets to the routed ones.
    base.config.model_type = "unknown"
    model = get_peft_model(base, _lora(case), autocast_adapter_dtype=False).train()
    if setup == "compiled":
        for block in base.model.layers:
            block.compile()
        base.loss_function = _compiled_loss
    adapter = [parameter for parameter in model.parameters() if parameter.requires_grad]
    optimiser = torch.optim.AdamW(adapter, lr=1e-4, fused=device.type == "cuda")
    micro_batches = max(1, case.samples_per_step // ROWS)

    def step() -> int:
        for _ in range(micro_batches):
            tokens = torch.randint(config.vocab_size, (ROWS, MEAN_LENGTH), device=device)
            (model(input_ids=tokens, labels=tokens).loss / micro_batches).backward()
        torch.nn.utils.clip_grad_norm_(adapter, 1.0)
        optimiser.step()
        optimiser.zero_grad()
        return micro_batches * ROWS * MEAN_LENGTH

    return step


@torch.compile
def _compiled_loss(logits: torch.Tensor, labels: torch.Tensor, **unused: Any) -> torch.Tensor:
    targets = torch.nn.functional.pad(labels[:, 1:], (0, 1), value=-100)
    return torch.nn.functional.cross_entropy(logits.float().flatten(0, 1), targets.flatten())


def _lora(case: Case) -> LoraConfig:
    sizes = {"r": case.lora["rank"], "lora_alpha": case.lora["alpha"]}
    if not case.has_experts:
        return LoraConfig(**sizes, target_modules="all-linear")
    return LoraConfig(
        **sizes,
        target_modules=r".*shared_experts\.(gate|up|down)_proj",
        target_parameters=["mlp.experts.gate_up_proj", "mlp.experts.down_proj"],
    )
