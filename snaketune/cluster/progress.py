"""Whether an allocation got anywhere: it did if it left saved work that was not there before."""

from contextlib import suppress

from snaketune.files import PARTIAL_SUFFIX
from snaketune.store.product import Product


def saved_work(product: Product, kind: str) -> set[str]:
    if kind == "train":
        return set(map(str, product.checkpoints.steps()))
    found = set()
    # Other parts of the step may be renaming files meanwhile.
    for path in (*product.state.rglob("*"), *product.output.rglob("*")):
        place = path.relative_to(product.folder)
        if not ("logs" in place.parts or path.suffix in (PARTIAL_SUFFIX, ".log")):
            with suppress(OSError):
                if path.is_file() and (size := path.stat().st_size):
                    found.add(f"{place} {size}")
    return found
