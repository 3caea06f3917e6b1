"""The core of the cast, the merge and the export: one model folder streamed into another."""

import logging
import shutil
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any

from snaketune import files
from snaketune.errors import UserError
from snaketune.job import Job
from snaketune.progress import Progress, in_units
from snaketune.weights import formats
from snaketune.weights.checkpoint import Checkpoint, write_index
from snaketune.weights.formats import INDEX
from snaketune.weights.merging import survival
from snaketune.weights.side_files import STATS, copy_side_file, side_files, without_missing_code
from snaketune.weights.writing.shards import OutputTensor, Shard, plan_shards
from snaketune.weights.writing.workers import write_shards

log = logging.getLogger(__name__)
WARN_BELOW_KEPT = 0.9


class Conversion:
    """A plan. Making it checks all that can be checked without reading the weights."""

    def __init__(
        self,
        label: str,
        base: Checkpoint,
        sources: Sequence[OutputTensor],
        config: dict[str, Any],
        keeps_fp8: bool = False,
        stats: dict[str, str] | None = None,
    ) -> None:
        """With `stats`, the share of the update that was kept is added to them and written."""
        self.label, self.base, self.stats = label, base, stats
        self.shards = plan_shards(sources)
        self.config = without_missing_code(config, base.folder)
        self.side_files = [
            name for name in side_files(base.folder) if keeps_fp8 or name != formats.MODELOPT_CONFIG
        ]

    def write(self, job: Job) -> None:
        """Write this part's share of the shards, apart from those that are finished."""
        missing = {shard.name: shard for shard in self.shards if not _record(shard, job)}
        share = self.shards[job.part :: job.parts]
        todo = [shard for shard in share if shard.name in missing]
        job.output.mkdir(parents=True, exist_ok=True)
        for shard in todo:
            forget(shard.name, job)
        if missing:
            # Without them, no loader takes the unfinished folder for a model.
            for name in ("config.json", INDEX):
                (job.output / name).unlink(missing_ok=True)
        _check_space(job.output, list(missing.values()))
        if len(todo) < len(share):
            finished = len(share) - len(todo)
            log.info("%s: %d of %d shards are already written", self.label, finished, len(share))

        def keep_record(shard: Shard, result: dict[str, Any]) -> None:
            files.write_json(_record_path(shard.name, job), {"layout": _layout(shard), **result})

        total = sum(shard.size for shard in share)
        with Progress(self.label, total, "B", total - sum(s.size for s in todo)) as progress:
            write_shards(todo, job.output, job.cores, progress.advance, keep_record)

    def finish(self, job: Job) -> dict[str, str]:
        """Make the shards a model folder. Returns the hashes taken while they were written."""
        records = {}
        for shard in self.shards:
            if not (record := _record(shard, job)):
                raise UserError(
                    f"{job.output / shard.name} is missing or damaged. "
                    "Run the same command again to write it."
                )
            records[shard.name] = record
        for name in self.side_files:
            copy_side_file(name, self.base.folder, job.output)
        if self.stats:
            summary = survival.summarise(record["tally"] for record in records.values())
            files.write_json(job.output / STATS, {**self.stats, **summary})
            self._log_survival(**summary["total"])
        specs = [(source.spec, shard.name) for shard in self.shards for source in shard.sources]
        write_index(job.output, specs)
        files.write_json(job.output / "config.json", self.config)
        return {name: record["hash"] for name, record in records.items()}

    def _log_survival(self, kept: float, noise: float) -> None:
        log.info(
            "%s: kept %.1f%% of the update, with rounding noise %.2f times its size",
            *(self.label, 100 * kept, noise),
        )
        if kept < WARN_BELOW_KEPT:
            log.warning(
                "warning: rounding erased much of the fine-tune. Use stochastic rounding, "
                "or serve the adapter unmerged."
            )


def forget(shard_name: str, job: Job) -> None:
    """Remove a shard, its record, and what a killed attempt left of it."""
    _record_path(shard_name, job).unlink(missing_ok=True)
    for path in [job.output / shard_name, *_partials(job.output, {shard_name})]:
        path.unlink(missing_ok=True)


def _record_path(shard_name: str, job: Job) -> Path:
    return job.state / f"{shard_name}.json"


def _layout(shard: Shard) -> str:
    return files.hash_json(shard.header.hex())


def _record(shard: Shard, job: Job) -> dict[str, Any] | None:
    """What was noted when the shard was finished, if it still is."""
    try:
        record = files.read_json(_record_path(shard.name, job))
        whole = (job.output / shard.name).stat().st_size == shard.size
    except (UserError, FileNotFoundError):
        return None
    return record if whole and record.get("layout") == _layout(shard) else None


def _partials(folder: Path, shard_names: set[str]) -> list[Path]:
    found = folder.glob(f".*{files.PARTIAL_SUFFIX}")
    return [path for path in found if path.name[1:].rsplit(".", 2)[0] in shard_names]


def _check_space(folder: Path, missing: list[Shard]) -> None:
    """For all parts, so that a model that cannot fit fails now and not at nine tenths."""
    free = shutil.disk_usage(folder).free
    needed = sum(shard.size for shard in missing)
    names = {shard.name for shard in missing}
    # Other parts are writing already, and what they have written is no longer free.
    for path in [*_partials(folder, names), *(folder / name for name in names)]:
        with suppress(FileNotFoundError):
            needed -= path.stat().st_size
    if needed > free:
        raise UserError(
            f"{folder} needs {in_units(needed)} more, but its disk has "
            f"{in_units(free)} free. Make room, or write to another disk."
        )
