"""Which of a plan's products are valid."""

from functools import cache

from snaketune.store.plan import Plan
from snaketune.store.product import Product, digest
from snaketune.store.step import Made


class Survey:
    """One look at the store. It does not see later changes."""

    def __init__(self, plan: Plan) -> None:
        self._steps = plan.steps
        self._manifest = cache(lambda product: Product(plan.store, product).manifest())
        self.is_stale = cache(self._is_stale)

    def is_valid(self, product: str) -> bool:
        return self._manifest(product) is not None and not self.is_stale(product)

    def _is_stale(self, product: str) -> bool:
        """Whether something that it was made from now has other bytes."""
        if any(map(self.is_stale, self._steps[product].parents)):
            return True
        manifest = self._manifest(product)
        return manifest is not None and self._inputs_differ(product, manifest["ancestors"])

    def _inputs_differ(self, product: str, recorded: dict[str, str]) -> bool:
        """An input that is gone does not count itself, but its own inputs do."""
        for source in self._steps[product].inputs.values():
            if not isinstance(source, Made):
                continue
            if parent := self._manifest(source.product):
                if digest(parent, source.folder) != recorded[source.identity]:
                    return True
            elif self._inputs_differ(source.product, recorded):
                return True
        return False
