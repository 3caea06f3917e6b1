"""Take over work that the store holds under another key.

A key names a step's parents, so it changes even where a new parent has the old one's bytes: a
corrected gold answer leaves the prompts as they were. Twins differ in nothing else.
"""

import itertools
import logging
import os
import shutil
from contextlib import suppress
from dataclasses import replace
from pathlib import Path

from snaketune.files import PARTIAL_SUFFIX
from snaketune.store.hashes import vouch_for
from snaketune.store.product import TRASH, Product, digest, products_in, revision_of, trash_lock
from snaketune.store.step import Input, Made, Step

log = logging.getLogger(__name__)


def adopt_twin(product: Product, step: Step, digests: dict[str, str]) -> None:
    """Fill a product that does not exist yet from its twin, a finished one if there is any."""
    twins = [each for each in products_in(product.store) if _is_twin(each, step, digests)]
    for twin in sorted(twins, key=lambda each: not each.sealed_as()):
        is_sealed = bool(twin.sealed_as())
        # A finished twin may have other readers, but nobody may be writing an unfinished one.
        with twin.lock("use", shared=is_sealed).if_free() as taken:
            if taken and (twin.manifest() or not is_sealed):
                _copy(twin, product, step, digests)
                log.info("%s has the same inputs as %s, and takes it over", step.name, twin.name)
                return


def _is_twin(other: Product, step: Step, digests: dict[str, str]) -> bool:
    if other.kind != step.kind:
        return False
    record = other.sealed_as() or other.stamp() or {}
    if record.get("inputs") != digests or revision_of(record) < step.revision:
        return False
    if "settings" in record:
        return (record["version"], record["settings"]) == (step.version, step.settings)
    if step.repeatable:
        return False
    # Unfinished work shows its settings in its key alone.
    choices = [_equals(other.store, source, digests[role]) for role, source in step.inputs.items()]
    return any(
        replace(step, inputs=dict(zip(step.inputs, chosen, strict=True))).product == other.name
        for chosen in itertools.product(*choices)
    )


def _equals(store: Path, source: Input, wanted: str) -> list[Input]:
    """The inputs that have these bytes."""
    if not isinstance(source, Made):
        return [source]
    kind = Product(store, source.product).kind
    sealed = ((each.name, each.sealed_as()) for each in products_in(store) if each.kind == kind)
    return [
        replace(source, product=name)
        for name, manifest in sealed
        if manifest and digest(manifest, source.read) == wanted
    ]


def _copy(twin: Product, product: Product, step: Step, digests: dict[str, str]) -> None:
    # Under a name that gc clears away, if we are killed.
    draft = Product(product.store, f"{TRASH}-{os.urandom(8).hex()}")
    foreign = set(twin.foreign_files())

    def left_out(folder: str, names: list[str]) -> list[str]:
        return [n for n in names if n.endswith(PARTIAL_SUFFIX) or Path(folder, n) in foreign]

    with trash_lock(product.store, shared=True):
        shutil.copytree(twin.folder, draft.folder, True, left_out, _link_or_copy)
        draft.note_origin(step, digests)
        draft.folder.rename(product.folder)
    for name, entry in (product.sealed_as() or {}).get("files", {}).items():
        vouch_for(product.output / name, product.store, entry["hash"])


def _link_or_copy(source: str, target: str) -> None:
    """Weights are large, and never changed in place. Logs and journals are appended to."""
    if source.endswith(".safetensors"):
        with suppress(OSError):
            os.link(source, target)
            return
    shutil.copy2(source, target)
