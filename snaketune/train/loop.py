"""The training loop, which every rank of either engine runs."""

import logging
import math
import time
from collections.abc import Callable, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import ExitStack

import torch

from snaketune.data.samples import Samples
from snaketune.errors import UserError
from snaketune.files import write_json
from snaketune.progress import Progress
from snaketune.train.adapter import first_value, write_adapter
from snaketune.train.checkpoints import Checkpoints
from snaketune.train.engine import Engine, rank_in, size_of, total, world
from snaketune.train.metrics import Metrics, Row
from snaketune.train.packing import Pass, pack
from snaketune.train.profiling import profiler
from snaketune.train.schedule import Schedule, seed_for
from snaketune.train.spec import Spec
from snaketune.train.throughput import Throughput, summarise

log = logging.getLogger(__name__)


class Loop:
    def __init__(self, spec: Spec, engine: Engine) -> None:
        self.spec, self.engine = spec, engine
        self.samples, self.validation = Samples(spec.train), Samples(spec.validation)
        self.schedule = Schedule(spec, len(self.samples))
        self.checkpoints = Checkpoints(spec, engine)
        self._throughput = Throughput(engine.model_shape, spec.lora, engine.device)
        self._packer = ThreadPoolExecutor(1)
        self._packed_ahead: dict[int, Future[list[Pass]]] = {}
        self.is_leader = rank_in(world()) == 0
        self.done, self.seconds = self.checkpoints.resume()
        if not self.done:
            for factor in engine.factors:
                engine.restore(factor, [first_value(factor, spec)], step=0)
        elif self.is_leader:
            log.info("Resuming after step %d of %d", self.done, self.schedule.steps)

    def run(self, must_stop: Callable[[], bool] = lambda: False) -> bool:
        """False if it saved and stopped early. `must_stop` must answer alike on every rank."""
        spec, last = self.spec, self.schedule.steps
        validate_every = spec.validate_every_steps or math.ceil(last / 4)
        started = time.monotonic() - self.seconds
        with ExitStack() as held:
            tracer = held.enter_context(profiler(spec, self.engine.device))
            if self.is_leader:
                self.metrics = held.enter_context(Metrics(spec, self.done))
                self.progress = held.enter_context(Progress("train", last, "step", self.done))
            if not self.done:
                self._record({"step": 0} | self.validate())
            held.callback(self._packer.shutdown)
            for step in range(self.done + 1, last + 1):
                row = self.train_step(step)
                self.checkpoints.check()
                tracer.step()
                if step % validate_every == 0 or step == last:
                    row |= self.validate()
                self._record(row)
                self.done = step
                stops = step < last and must_stop()
                is_due = step % spec.checkpoint_every_steps == 0 or step in spec.scored_steps
                if stops or is_due or step == last:
                    self.seconds = time.monotonic() - started
                    if self.is_leader:
                        self.metrics.settle()
                    self.checkpoints.begin(step, self.seconds)
                if stops:
                    break
            self.checkpoints.finish()
        return self.done == last

    def train_step(self, step: int) -> Row:
        """A step's samples and its loss are the same for any number of ranks."""
        started = time.perf_counter()
        loss = self.backward(step)
        norm = self.engine.gradient_norm()
        self._check_finite(
            f"At step {step} the loss is {loss} and the gradient's norm {norm}", norm + loss
        )
        lr = self.schedule.lr(step)
        self.engine.step(lr, min(1.0, self.spec.max_grad_norm / (norm + 1e-6)))
        if self.engine.device.type == "cuda":
            torch.cuda.synchronize()
        seconds = time.perf_counter() - started
        speed = self._throughput.figures(self.samples, self.schedule.samples(step), seconds)
        return {"step": step, "loss": loss, "lr": lr, "grad_norm": norm} | speed

    def backward(self, step: int) -> float:
        """Compute a step's gradients. Returns its mean loss over trained tokens."""
        chosen = self.schedule.samples(step)
        trained_tokens = int(self.samples.trained_counts[chosen].sum())
        # Seeded anew each step, so that dropout repeats after a resume.
        torch.manual_seed(seed_for(self.spec.seed, "dropout", step, rank_in(world())))
        ahead = self._packed_ahead.pop(step, None)
        passes = ahead.result() if ahead else self._passes(self.samples, chosen)
        following = self.schedule.samples(step + 1)
        self._packed_ahead = {step + 1: self._packer.submit(self._passes, self.samples, following)}
        summed = self.engine.backward(self._on_device(passes), trained_tokens)
        return total(summed) / trained_tokens

    def validate(self) -> Row:
        if not len(self.validation):
            return {}
        passes = self._passes(self.validation, range(len(self.validation)))
        summed = self.engine.evaluate(self._on_device(passes))
        loss = total(summed) / int(self.validation.trained_counts.sum())
        self._check_finite(f"The validation loss is {loss}", loss)
        return {"validation_loss": loss}

    def write_results(self) -> None:
        """On the leader, once the last checkpoint is written."""
        spec, device = self.spec, self.engine.device
        tensors = self.checkpoints.adapter(self.schedule.steps)
        write_adapter(spec.output / "adapter", tensors, self.engine.layers, spec)
        losses = [row.get("validation_loss") for row in self.metrics.rows] or [None]
        summary = {
            "steps": self.schedule.steps,
            "trainable_parameters": sum(tensor.numel() for tensor in tensors.values()),
            "seconds": round(self.seconds, 1),
            "engine": spec.engine,
            "device": torch.cuda.get_device_name(device) if device.type == "cuda" else "cpu",
            "ranks": size_of(world()),
            "precision": spec.precision,
            "validation_loss_start": losses[0],
            "validation_loss_end": losses[-1],
        }
        write_json(spec.output / "summary.json", summary | summarise(self.metrics.rows))

    def _passes(self, samples: Samples, chosen: Sequence[int]) -> list[Pass]:
        engine, group = self.engine, self.engine.data_group
        shares = (rank_in(group), size_of(group), engine.least_passes)
        return pack(samples, chosen, engine.tokens_per_pass, *shares)

    def _on_device(self, passes: list[Pass]) -> list[Pass]:
        return [batch.to(self.engine.device) for batch in passes]

    def _check_finite(self, finding: str, value: float) -> None:
        if not math.isfinite(value):
            self.checkpoints.finish()
            newest = self.checkpoints.newest()
            kept = (
                f"The last good checkpoint is {newest}" if newest else "No checkpoint was due yet"
            )
            raise UserError(f"{finding}, so training stopped. {kept}. Try a lower train.lr.")

    def _record(self, row: Row) -> None:
        if not self.is_leader:
            return
        self.metrics.add(row)
        if "loss" in row:
            note = f"loss {row['loss']:.3f}, {row['tokens_per_second']:,.0f} tokens/s"
            if "flop_use" in row:
                note += f", {row['flop_use']:.0%} of peak FLOP/s"
            if "peak_memory_gib" in row:
                note += f", {row['peak_memory_gib']:.1f} GiB"
            self.progress.advance(note=note)
