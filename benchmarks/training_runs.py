"""What training.py measures of one contender, in that contender's own process."""

import gc
import itertools
import statistics
import time
from collections.abc import Callable
from contextlib import suppress
from dataclasses import replace
from pathlib import Path
from typing import Any

import torch
import triton.testing
from torch._dynamo.utils import counters
from torch._inductor.runtime.benchmarking import benchmarker
from torch.profiler import ProfilerActivity, profile
from training_models import Case, RandomCheckpoint, write_samples

from snaketune.config.loading import load_config
from snaketune.devices import is_hopper
from snaketune.job import Job
from snaketune.store.step import Local
from snaketune.train.engines.pytorch import TorchEngine
from snaketune.train.loop import Loop
from snaketune.train.memory import estimate_memory
from snaketune.train.memory.estimate import GIB
from snaketune.train.memory.set_ups import SetUps
from snaketune.train.model import attention, experts, latent_attention, swiglu
from snaketune.train.model.building import build_network
from snaketune.train.stages import Train
from snaketune.train.torch_private import use_expandable_segments

Figures = dict[str, Any]
CURVE_STEPS = 100
_SAMPLES = 480
_SWITCHES = {
    "no-attention": [(attention, "has_own_kernels"), (latent_attention, "has_own_kernels")],
    "no-latent": [(latent_attention, "has_own_kernels")],
    "no-swiglu": [(swiglu, "has_own_kernels")],
    "no-grouped": [(experts, "can_fuse")],
}


def tune_in_turn(lock: Any) -> None:
    """A kernel that was tuned while other processes tuned theirs may be twice as slow."""

    def in_turn(time_it: Callable[..., Any]) -> Callable[..., Any]:
        def call(function: Callable[[], Any], *args: Any, **kwargs: Any) -> Any:
            # The first call may compile.
            function()
            with lock:
                return time_it(function, *args, **kwargs)

        return call

    triton.testing.do_bench = in_turn(triton.testing.do_bench)
    benchmarker.benchmark_gpu = in_turn(benchmarker.benchmark_gpu)  # type: ignore[method-assign]


class Contender:
    engine = TorchEngine

    def __init__(self, case: Case, setup: str, folder: Path, device: torch.device) -> None:
        self.case, self.setup, self.folder, self.device = case, setup, folder, device
        torch._inductor.config.autotune_local_cache = False
        self.is_ours = setup in ("bf16", "fp8", "nf4", *_SWITCHES)
        for module, name in _SWITCHES.get(setup, ()):
            setattr(module, name, lambda x: False)
        if device.type == "cuda":
            # For the peers too.
            use_expandable_segments()
        self._write_samples()

    def _write_samples(self) -> None:
        # Whole steps, since a short one at an epoch's end would be timed too.
        count = _SAMPLES + -_SAMPLES % self.case.samples_per_step
        write_samples(self.folder / "varied", count, 4096)
        # Few enough tokens for an adapter on random weights to learn most of what follows each.
        write_samples(self.folder / "simple", _SAMPLES, 32)

    def warm_up(self) -> None:
        """Compile on a few layers."""
        short = self.case.shortened()
        if self.is_ours:
            # The engine then finds the proof done.
            whole = RandomCheckpoint(self.case, self.folder, self.device)
            build_network(self.job(self.case), whole, None)
            for recomputes in [False, True] if short.recomputes is None else [short.recomputes]:
                few = replace(short, samples_per_step=10, recomputes=recomputes)
                # Two micro-batches, since a second size shows the compiler which sizes vary.
                self._loop(few, tokens_per_pass=6336).train_step(1)
                self.release()
        else:
            # All contenders share the GPU's memory for now.
            config = short.config | {"vocab_size": 4096}
            peer = self._peer(replace(short, config=config, samples_per_step=1))
            for sizes, recomputes in self._peer_choices():
                peer.set_batches(sizes[0] if "compiled" in self.setup else 4, recomputes)
                peer.step()
            del peer
        self.release()

    def measure(self, steps: int, profile_file: Path | None) -> Figures:
        figures: Figures = {}
        started = time.perf_counter()
        if self.is_ours:
            loop, numbers = self._loop(self.case), itertools.count(1)

            def step() -> int:
                figures["row"] = loop.train_step(next(numbers))
                return figures["row"]["tokens"]

            figures |= predictions(loop)
            step()
        else:
            peer = self._peer(self.case)
            step, figures["tried"] = peer.step, self._choose_batches(peer)
        figures["start_seconds"] = round(time.perf_counter() - started)
        graphs = counters["stats"]["unique_graphs"]
        rates = [self._rate(step) for _ in range(steps)]
        figures["compiled_while_timed"] = counters["stats"]["unique_graphs"] - graphs
        figures |= {"rate": statistics.median(rates), "rates": [round(rate) for rate in rates]}
        if self.device.type == "cuda":
            figures["peak_gib"] = torch.cuda.max_memory_allocated() / GIB
            # Each one waits for the GPU, so with many of them the rate is the allocator's.
            figures["allocator_retries"] = torch.cuda.memory_stats()["num_alloc_retries"]
            figures["free_gib"] = torch.cuda.mem_get_info()[0] / GIB
        if profile_file:
            _write_profile(step, profile_file)
        return figures

    def check(self) -> Figures:
        """The accuracy checks need no quiet GPU."""
        short = self.case.shortened()
        return self._curve(short) | self._gradient_errors(short)

    def _peer_choices(self) -> list[tuple[tuple[int, ...], bool]]:
        choices = [(self.case.peer_rows, False), (self.case.peer_recomputed_rows, True)]
        return [choice for choice in choices if choice[0]]

    def _choose_batches(self, peer: Any) -> list[tuple[int, int, bool]]:
        """Leave the peer at its fastest. Returns each rate, with its rows and its recomputation."""
        tried = []
        for sizes, recomputes in self._peer_choices():
            for rows in sizes:
                peer.set_batches(rows, recomputes)
                with suppress(torch.OutOfMemoryError):
                    peer.step()
                    tried.append((round(self._rate(peer.step)), rows, recomputes))
                    break
                self.release()
        peer.set_batches(*max(tried)[1:])
        return tried

    def _curve(self, case: Case) -> Figures:
        loop = self._loop(
            replace(case, samples_per_step=4), "simple", lr=1e-3, max_steps=CURVE_STEPS
        )
        losses = [loop.train_step(step)["loss"] for step in range(1, CURVE_STEPS + 1)]
        return {
            "losses": [round(loss, 3) for loss in losses[::10]],
            "last_losses": statistics.mean(losses[-10:]),
        }

    def _gradient_errors(self, case: Case) -> Figures:
        """Against uncompiled fp32, with uncompiled bf16 as the measure of bf16's own error."""

        def gradient(**settings: Any) -> torch.Tensor:
            self.release()
            loop = self._loop(replace(case, samples_per_step=3), **settings)
            torch.manual_seed(0)
            for factor in loop.engine.trainables:
                if factor.names[0].endswith("lora_B.weight"):
                    factor.parameter.data.normal_(std=0.02)
            loop.forward_backward(1)
            return torch.cat([loop.engine.gradient(f).flatten() for f in loop.engine.trainables])

        plain = {"compile": False, "fp8_compute": False}
        exact = gradient(precision="fp32", **plain)
        found = {"gradient_error": gradient(), "plain_gradient_error": gradient(**plain)}
        return {name: ((x - exact).norm() / exact.norm()).item() for name, x in found.items()}

    def _loop(self, case: Case, data: str = "varied", **settings: Any) -> Loop:
        job, checkpoint = (
            self.job(case, data, **settings),
            RandomCheckpoint(case, self.folder, self.device),
        )
        return Loop(job, self.engine(job, self.device, checkpoint))

    def job(self, case: Case, data: str = "varied", precision: str = "bf16", **train: Any) -> Any:
        chosen = {
            "samples_per_step": case.samples_per_step,
            "activation_checkpointing": case.recomputes,
            "fp8_compute": self.setup == "fp8",
            "frozen_weights": "nf4" if self.setup == "nf4" else None,
            "max_steps": 1000,
            # Even for the few layers of a warm-up.
            "compile": self.device.type == "cuda",
        }
        unused = {"name": "x", "model": "x", "data": {"train": "x"}, "eval": {"sets": {"x": "x"}}}
        config = load_config(
            unused | {"precision": precision, "lora": case.lora, "train": chosen | train}
        )
        folder = self.folder
        inputs = {name: Local(folder / data / name, "") for name in ("train", "validation")}
        stage = Train.configured(config, model=Local(folder, ""), **inputs)
        return stage.in_job(Job({}, folder, folder))

    def _peer(self, case: Case) -> Any:
        from training_peers import Peer

        return Peer(case, self.setup, self.device)

    def _rate(self, step: Callable[[], int]) -> float:
        started = time.perf_counter()
        tokens = step()
        if self.device.type == "cuda":
            torch.cuda.synchronize()
        return tokens / (time.perf_counter() - started)

    def release(self) -> None:
        gc.collect()
        if self.device.type == "cuda":
            torch.cuda.empty_cache()
            torch.cuda.reset_peak_memory_stats()


def predictions(loop: Loop) -> Figures:
    """The set-up that the engine chose, and what `snaketune plan` would expect of it."""
    engine, lengths = loop.engine, loop.samples.lengths
    traits = (
        engine.checkpoint.config,
        engine.checkpoint.is_quantised,
        True,
        is_hopper(engine.device),
    )
    memory, plan = estimate_memory(loop.job, engine.structure, *traits), engine.memory_plan
    set_ups = SetUps(memory, 0, 0, int(lengths.max()), float(lengths.mean()))
    # The steps that are timed may all be smaller than a micro-batch could be.
    steps = (int(lengths[loop.schedule.samples(step)].sum()) for step in range(1, 7))
    fullest = replace(plan, tokens_per_pass=min(plan.tokens_per_pass, max(steps)))
    return vars(plan) | {
        "paths_off": engine.paths_off,
        "predicted_peak_gib": set_ups.peak(fullest) / GIB,
        "predicted_rate": 1 / set_ups.speed.seconds(plan),
    }


def _write_profile(step: Callable[[], int], file: Path) -> None:
    """The host's share too, since the GPU waits whenever the host is the slower."""
    gpu = _profile(step, ProfilerActivity.CUDA, "self_device_time_total")
    file.write_text(f"{gpu}\n{_profile(step, ProfilerActivity.CPU, 'self_cpu_time_total')}")


def _profile(step: Callable[[], int], activity: ProfilerActivity, field: str) -> str:
    with profile(activities=[activity]) as recorded:
        started, tokens = time.perf_counter(), step()
        torch.cuda.synchronize()
        passed = 1e6 * (time.perf_counter() - started) / tokens
    rows = [(getattr(e, field) / tokens, e.count, e.key) for e in recorded.key_averages()]
    lines = [f"{sum(row[0] for row in rows):7.3f} µs a token in all, by {field}, of {passed:.3f}"]
    lines += [f"{us:7.3f} {count:5d}× {key[:170]}" for us, count, key in sorted(rows, reverse=True)]
    return "\n".join(lines[:60]) + "\n"
