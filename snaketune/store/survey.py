"""Which of a plan's products are valid."""

from functools import cache
from typing import Any

from snaketune.store.plan import Plan
from snaketune.store.product import Product, digest, revision_of
from snaketune.store.step import Made


class Survey:
    """One look at the store. It does not see later changes."""

    def __init__(self, plan: Plan) -> None:
        self._steps = plan.steps
        self._sealed_as = cache(lambda product: Product(plan.store, product).sealed_as())
        self._is_whole = cache(lambda product: bool(Product(plan.store, product).manifest()))
        self.is_stale = cache(self._is_stale)

    def is_valid(self, product: str) -> bool:
        return not self.is_stale(product) and self._is_whole(product)

    def is_outdated(self, product: str) -> bool:
        """Whether its stage has been corrected since it was made."""
        manifest = self._sealed_as(product)
        return manifest is not None and revision_of(manifest) < self._steps[product].revision

    def _is_stale(self, product: str) -> bool:
        """Whether something that it was made from has other bytes now, or may get them."""
        if self.is_outdated(product) or any(map(self.is_stale, self._steps[product].parents)):
            return True
        manifest = self._sealed_as(product)
        return manifest is not None and self._inputs_differ(product, manifest)

    def _inputs_differ(self, product: str, recorded: dict[str, Any]) -> bool:
        sources = self._steps[product].inputs.values()
        return any(self._differs(each, recorded) for each in sources if isinstance(each, Made))

    def _differs(self, source: Made, recorded: dict[str, Any]) -> bool:
        """An input that is gone is judged by its revision and its own inputs."""
        if parent := self._sealed_as(source.product):
            return digest(parent, source.read) != recorded["ancestors"].get(source.place)
        revision = recorded.get("revisions", {}).get(source.product, 1)
        is_outdated = revision < self._steps[source.product].revision
        return is_outdated or self._inputs_differ(source.product, recorded)
