"""The prepare step: sources in; `train/`, `validation/` and `summary.json` out."""

import logging
from collections import Counter
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from snaketune.config.data import DataConfig
from snaketune.data.chat import ChatFormat
from snaketune.data.encoding import Encoder
from snaketune.data.overlap import ProblemIndex
from snaketune.data.pool import Pool, fingerprint
from snaketune.data.samples import SampleWriter
from snaketune.data.source import Source
from snaketune.errors import UserError
from snaketune.files import write_json

log = logging.getLogger(__name__)

VALIDATION = "validation"
MOST_HELD_OUT = 256
_ROWS_BETWEEN_LOG_LINES = 50_000


def prepare(
    chat: ChatFormat,
    paths: Mapping[str, Path],
    data: DataConfig,
    max_length: int | None,
    output: Path,
    problems: ProblemIndex | None = None,
) -> dict[str, Any]:
    """`paths` has the file or folder of each of the data's sources, by name."""
    sources = {name: Source(paths[name], each) for name, each in data.sources().items()}
    weights = {name: getattr(each, "weight", 1) for name, each in data.sources().items()}
    encoder = Encoder(chat, max_length, data.too_long)
    with Pool(output) as pool:
        # Validation goes first, so that a sample in both counts as a copy in training.
        for name in sorted(sources, key=lambda name: name != VALIDATION):
            excluded = None if name == VALIDATION else problems
            _fill(pool, name, sources[name], encoder, excluded, data.duplicates == "drop")
        is_held_out = _separate(pool, sources)
        pool.hold_out(0 if data.validation else data.validation_fraction, MOST_HELD_OUT)
        uses, splits = _write_splits(pool, weights, output)
    for source in sources.values():
        source.log_findings()
    if not splits["train"]["samples"]:
        raise UserError(
            f"No sample is left to train on from {', '.join(str(paths[name]) for name in sources)}."
            " Check data.duplicates, data.overlap and the sources' weights."
        )
    summary = {
        "format": 1,
        **splits,
        "chat_template": chat.has_template,
        "validation_is_held_out": is_held_out,
        "overlap_dropped": problems is not None,
        "sources": {
            name: source.summary() | dict(sorted(uses[name].items()))
            for name, source in sources.items()
        },
    }
    write_json(output / "summary.json", summary)
    log.info(
        "Prepared {samples:,} samples of {tokens:,} tokens, {trained_tokens:,} of them trained, "
        "and {held:,} for validation".format(**splits["train"], held=splits[VALIDATION]["samples"])
    )
    return summary


def _fill(
    pool: Pool,
    name: str,
    source: Source,
    encoder: Encoder,
    problems: ProblemIndex | None,
    drop_duplicates: bool,
) -> None:
    for count, sample in enumerate(encoder.encode(source, problems), 1):
        if count % _ROWS_BETWEEN_LOG_LINES == 0:
            log.info("%s: %s samples so far", source.path, f"{count:,}")
        key = fingerprint(sample.tokens, sample.trained)
        if earlier := pool.first_source_of(key):
            if earlier == VALIDATION != name:
                source.drop(sample.row, "in_validation")
            elif drop_duplicates:
                source.drop(sample.row, "duplicate")
                continue
            else:
                source.note(sample.row, "duplicate")
        pool.add(key, name, (sample.tokens, sample.trained))


def _separate(pool: Pool, sources: Mapping[str, Source]) -> bool:
    """Take validation's samples out of training. False if they are all that training has."""
    if pool.leave_out_copies_of(VALIDATION):
        return True
    log.info("data.validation holds every training sample, so no held-out loss is reported.")
    for source in sources.values():
        source.noted["in_validation"] = source.dropped.pop("in_validation", 0)
    return False


def _write_splits(
    pool: Pool, weights: Mapping[str, float], output: Path
) -> tuple[dict[str, Counter[str]], dict[str, dict[str, int]]]:
    """Returns what became of each source's samples, and each split's size."""
    uses = {name: Counter(samples=0, held_out=0, not_drawn=0) for name in weights}
    sizes = {
        split: {"samples": 0, "tokens": 0, "trained_tokens": 0, "longest": 0}
        for split in ("train", VALIDATION)
    }
    once_more = {name: pool.top_share(name, weight % 1) for name, weight in weights.items()}
    held_keys: set[bytes] = set()
    with SampleWriter(output / "train") as train, SampleWriter(output / VALIDATION) as validation:
        for key, name, is_held_out, (tokens, trained) in pool:
            if is_held_out:
                copies = int(key not in held_keys)
                held_keys.add(key)
                uses[name]["held_out"] += 1
            else:
                copies = int(weights[name]) + (key >= once_more[name])
                uses[name].update(samples=copies, not_drawn=int(not copies))
            is_validation = is_held_out or name == VALIDATION
            size = sizes[VALIDATION if is_validation else "train"]
            for _ in range(copies):
                (validation if is_validation else train).add(tokens, trained)
                size["samples"] += 1
                size["tokens"] += len(tokens)
                size["trained_tokens"] += int(trained.sum())
                size["longest"] = max(size["longest"], len(tokens))
    return uses, sizes
