"""What ColossalAI 0.5.0 takes for granted and does not get here, each with its reason."""

import importlib
import sys
import warnings
from contextlib import nullcontext
from types import ModuleType
from typing import Any

import torch
import torch.distributed as dist


def replace_unused_imports() -> None:
    """Its optimiser package imports GaLore and bitsandbytes, which nothing that we run calls."""
    # Nor do we use the fused kernels and the asynchronous saving that it warns about.
    warnings.filterwarnings("ignore", "Please install (apex|the latest tensornvme)")
    # First, so that these three note that bitsandbytes is not installed.
    for library in ("transformers", "peft", "colossalai.quantization"):
        importlib.import_module(library)
    classes = {
        "galore_torch": ("GaLoreAdafactor", "GaLoreAdamW"),
        "bitsandbytes": (),
        "bitsandbytes.optim": (),
        "bitsandbytes.optim.optimizer": ("Optimizer2State",),
    }
    for name, members in classes.items():
        sys.modules[name] = ModuleType(name)
        for member in members:
            setattr(sys.modules[name], member, type(member, (), {}))
    try:
        importlib.import_module("colossalai.nn.optimizer")
    finally:
        for name in classes:
            del sys.modules[name]


def run_on_cpu() -> None:
    from colossalai.accelerator import CpuAccelerator, set_accelerator

    class Accelerator(CpuAccelerator):
        # ZeRO asserts that the accelerator is called cuda or npu, and then needs neither.
        name = "cuda"

        # CpuAccelerator raises in each of these. On the CPU, work is in order and never pending.
        def current_device(self) -> torch.device:
            return torch.device("cpu")

        def synchronize(self, *args: Any, **kwargs: Any) -> None:
            pass

        Stream = current_stream = synchronize

        def stream(self, stream: Any) -> nullcontext[None]:
            return nullcontext()

    set_accelerator(Accelerator())
    # ZeRO's buckets pin each gradient to a stream, which a CPU tensor refuses.
    torch.Tensor.record_stream = lambda self, s: None  # type: ignore[method-assign]
    # The pipeline asks this of any group that is not NCCL's, and only Huawei's torch has it.
    dist.is_hccl_available = lambda: False  # type: ignore[attr-defined]
