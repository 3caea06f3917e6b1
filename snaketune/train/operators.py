"""Functions that the compiler calls without looking inside."""

from collections.abc import Callable
from typing import Any

import torch

Function = Callable[..., Any]


def operator(name: str, fake: Function) -> Callable[[Function], Function]:
    """For a function that needs no gradient. `fake` gives empty results of the right shapes.

    `torch.library.custom_op` does the same, but its checks cost the host more than a launch does.
    """

    def define(function: Function) -> Function:
        full_name = f"snaketune::{name}"
        torch.library.define(full_name, torch.library.infer_schema(function, mutates_args=()))
        torch.library.impl(full_name, "default", torch.compiler.disable(function))
        torch.library.register_fake(full_name, fake)
        return getattr(torch.ops.snaketune, name).default

    return define
