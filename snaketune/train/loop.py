"""The training loop, which every rank of either engine runs."""

import logging
import math
import time
from collections.abc import Callable, Sequence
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
from snaketune.train.packing import Pass, default_tokens_per_pass, pack
from snaketune.train.profiling import profiler
from snaketune.train.schedule import Schedule, seed_for
from snaketune.train.spec import Spec

log = logging.getLogger(__name__)


class Loop:
    def __init__(self, spec: Spec, engine: Engine) -> None:
        self.spec, self.engine = spec, engine
        self.samples, self.validation = Samples(spec.train), Samples(spec.validation)
        self.schedule = Schedule(spec, len(self.samples))
        self.checkpoints = Checkpoints(spec, engine)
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
            for step in range(self.done + 1, last + 1):
                row = self.train_step(step)
                tracer.step()
                if step % validate_every == 0 or step == last:
                    row |= self.validate()
                self._record(row)
                stops = step < last and must_stop()
                if (
                    stops
                    or step % spec.checkpoint_every_steps == 0
                    or step in (*spec.scored_steps, last)
                ):
                    self.seconds = time.monotonic() - started
                    if self.is_leader:
                        self.metrics.settle()
                    self.checkpoints.save(step, self.seconds)
                self.done = step
                if stops:
                    return False
        return True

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
        tokens = int(self.samples.lengths[self.schedule.samples(step)].sum())
        return {
            "step": step,
            "loss": loss,
            "lr": lr,
            "grad_norm": norm,
            "tokens": tokens,
            "tokens_per_second": round(tokens / (time.perf_counter() - started), 1),
        }

    def backward(self, step: int) -> float:
        """Compute a step's gradients. Returns its mean loss over trained tokens."""
        chosen = self.schedule.samples(step)
        trained_tokens = int(self.samples.trained_counts[chosen].sum())
        # Seeded anew each step, so that dropout repeats after a resume.
        torch.manual_seed(seed_for(self.spec.seed, "dropout", step, rank_in(world())))
        summed = self.engine.backward(self._passes(self.samples, chosen), trained_tokens)
        return total(summed) / trained_tokens

    def validate(self) -> Row:
        if not len(self.validation):
            return {}
        summed = self.engine.evaluate(self._passes(self.validation, range(len(self.validation))))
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
        write_json(spec.output / "summary.json", summary)

    def _passes(self, samples: Samples, chosen: Sequence[int]) -> list[Pass]:
        engine = self.engine
        capacity = self.spec.tokens_per_pass or default_tokens_per_pass(engine.device)
        return pack(
            samples,
            chosen,
            engine.device,
            capacity if engine.can_pack else 0,
            rank_in(engine.data_group),
            size_of(engine.data_group),
            engine.least_passes,
        )

    def _check_finite(self, finding: str, value: float) -> None:
        if not math.isfinite(value):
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
            self.progress.advance(note=note)
