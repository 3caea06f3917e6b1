"""A profiler trace of a few steps, for Perfetto or chrome://tracing."""

from collections.abc import Iterator
from contextlib import contextmanager
from types import SimpleNamespace
from typing import Any

import torch
from torch.profiler import ProfilerActivity, profile, schedule

from snaketune.train.engine import rank_in, world
from snaketune.train.spec import Spec


@contextmanager
def profiler(spec: Spec, device: torch.device) -> Iterator[Any]:
    """Call `.step()` on what this yields after each training step."""
    if not spec.profile_steps:
        yield SimpleNamespace(step=lambda: None)
        return
    trace = spec.logs / f"trace-rank-{rank_in(world())}.json"
    trace.parent.mkdir(parents=True, exist_ok=True)
    activities = [ProfilerActivity.CPU, *([ProfilerActivity.CUDA] if device.type == "cuda" else [])]
    with profile(
        activities=activities,
        schedule=schedule(wait=1, warmup=1, active=spec.profile_steps, repeat=1),
        on_trace_ready=lambda finished: finished.export_chrome_trace(str(trace)),
    ) as running:
        yield running
