"""torch.compile for functions of packed rows. Uncompiled, each function is its own plain path."""

import os
import shutil
from collections.abc import Callable
from functools import cache, wraps
from importlib.util import find_spec
from typing import Any

import torch
from torch.utils._pytree import tree_leaves

# Fewer rows run uncompiled: sizes 0 and 1 would each get a graph, and kernels are tuned for the
# first size that they see, which on an idle rank would be two tokens.
LEAST_ROWS = 16
_is_on = False


def set_fusion(is_on: bool) -> None:
    global _is_on
    _is_on = is_on
    if is_on:
        # One function serves every kind of layer, with and without gradients and recomputation.
        torch._dynamo.config.recompile_limit = max(64, torch._dynamo.config.recompile_limit)


def fusion_is_on() -> bool:
    return _is_on


def has_own_kernels(x: torch.Tensor) -> bool:
    """Whether those of our kernels that are tuned for Hopper can take this input."""
    return _is_on and x.dtype == torch.bfloat16 and is_hopper(x.device) and x.numel() > 0


def is_hopper(device: torch.device) -> bool:
    is_nvidia = device.type == "cuda" and torch.version.cuda is not None
    return is_nvidia and torch.cuda.get_device_properties(device).major == 9


def missing_for_fusion(device: torch.device) -> str | None:
    variable, names = ("CC", ("gcc", "clang")) if device.type == "cuda" else ("CXX", ("g++",))
    if not any(shutil.which(name) for name in (os.environ.get(variable, ""), *names)):
        return f"a compiler ({' or '.join(names)})"
    return "Triton" if device.type == "cuda" and not find_spec("triton") else None


def fused(function: Callable[..., Any]) -> Callable[..., Any]:
    """Compile once for any first dimension of its tensor arguments. Other sizes are fixed."""
    compiled = cache(lambda: torch.compile(function, dynamic=False))

    @wraps(function)
    def call(*arguments: Any) -> Any:
        if not _is_on:
            return function(*arguments)
        tensors = [leaf for leaf in tree_leaves(arguments) if isinstance(leaf, torch.Tensor)]
        if len(tensors[0]) < LEAST_ROWS:
            return function(*arguments)
        for tensor in tensors:
            torch._dynamo.maybe_mark_dynamic(tensor, 0)
        return compiled()(*arguments)

    return call
