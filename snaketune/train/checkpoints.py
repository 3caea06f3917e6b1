"""Checkpoints by PEFT name, so that a run can resume on any layout.

`step-N/` holds one safetensors file for each rank, and appears by rename when all are written.
Beside a tensor NAME stand AdamW's moments, `NAME:exp_avg` and `NAME:exp_avg_sq`.
"""

import logging
import shutil
from pathlib import Path
from typing import Any

import torch
import torch.distributed as dist
from safetensors import safe_open
from safetensors.torch import save_file

from snaketune.errors import UserError
from snaketune.files import hash_file, read_json, replacing, write_json
from snaketune.train.engine import MOMENTS, Engine, rank_in, size_of, total, world
from snaketune.train.spec import Spec

log = logging.getLogger(__name__)
FORMAT = 1
_SUFFIXES = ("", *(f":{moment}" for moment in MOMENTS))


class Checkpoints:
    def __init__(self, spec: Spec, engine: Engine) -> None:
        self._folder, self._engine = spec.state / "checkpoints", engine
        self._keep, self._scored = spec.keep_checkpoints, spec.scored_steps
        self._rank = rank_in(world())

    def save(self, step: int, seconds: float) -> None:
        # A name of its own: over NFS, a reused one could still lead into the last checkpoint.
        unfinished = self._folder / f"unfinished-{step}"
        if self._rank == 0:
            for abandoned in self._folder.glob("unfinished-*"):
                shutil.rmtree(abandoned)
            unfinished.mkdir(parents=True)
        owned = {id(factor) for factor in self._engine.owned_factors()}
        tensors: dict[str, torch.Tensor] = {}
        for factor in self._engine.factors:
            for suffix, value in zip(_SUFFIXES, self._engine.state(factor), strict=True):
                if id(factor) in owned:
                    slices = factor.split(value.cpu()).items()
                    tensors |= {name + suffix: piece.clone() for name, piece in slices}
        _barrier()
        written = {}
        if tensors:
            name = f"rank-{self._rank}.safetensors"
            with replacing(unfinished / name) as partial:
                save_file(tensors, partial)
                written[name] = hash_file(partial)
        files = {name: digest for part in _from_all(written) for name, digest in part.items()}
        if self._rank == 0:
            record = {"format": FORMAT, "step": step, "seconds": seconds, "files": files}
            write_json(unfinished / "checkpoint.json", record)
            unfinished.rename(self._path(step))
            for old in set(self._steps()[: -self._keep]).difference(self._scored):
                shutil.rmtree(self._path(old))

    def resume(self) -> tuple[int, float]:
        """Restore the newest whole checkpoint. Returns its step and seconds, or zeros."""
        for step in reversed(_from_all(self._steps())[0]):
            if not self._is_whole(step):
                if self._rank == 0:
                    damaged = self._folder / f"damaged-{step}"
                    shutil.rmtree(damaged, ignore_errors=True)
                    self._path(step).rename(damaged)
                    log.warning("Passing over a damaged checkpoint, now %s", damaged)
                continue
            files = self._files_by_name(step)
            for factor in self._engine.factors:
                state = [
                    factor.join([files[name].get_tensor(name + suffix) for name in factor.names])
                    for suffix in _SUFFIXES
                ]
                self._engine.restore(factor, state, step)
            return step, self._record(step)["seconds"]
        return 0, 0.0

    def adapter(self, step: int) -> dict[str, torch.Tensor]:
        return {name: file.get_tensor(name) for name, file in self._files_by_name(step).items()}

    def newest(self) -> Path | None:
        return self._path(self._steps()[-1]) if self._steps() else None

    def _path(self, step: int) -> Path:
        return self._folder / f"step-{step}"

    def _steps(self) -> list[int]:
        return sorted(int(path.name.removeprefix("step-")) for path in self._folder.glob("step-*"))

    def _record(self, step: int) -> dict[str, Any]:
        return read_json(self._path(step) / "checkpoint.json")

    def _is_whole(self, step: int) -> bool:
        """Each rank hashes a share of the files, and all reach the same verdict."""
        try:
            share = list(self._record(step)["files"].items())[self._rank :: size_of(world())]
            faults = sum(hash_file(self._path(step) / name) != digest for name, digest in share)
        except (UserError, FileNotFoundError):
            faults = 1
        return total(torch.tensor(faults, device=self._engine.device)) == 0

    def _files_by_name(self, step: int) -> dict[str, Any]:
        files = [safe_open(self._path(step) / name, "pt") for name in self._record(step)["files"]]
        return {name: file for file in files for name in file.keys() if ":" not in name}  # noqa: SIM118


def _barrier() -> None:
    if dist.is_initialized():
        dist.barrier()


def _from_all(value: Any) -> list[Any]:
    values = [value] * size_of(world())
    if dist.is_initialized():
        dist.all_gather_object(values, value)
    return values
