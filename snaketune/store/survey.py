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
        """Whether an input now has other bytes than it had. One that was deleted does not count."""
        manifest = self._manifest(product)
        for name, source in self._steps[product].inputs.items():
            if not isinstance(source, Made):
                continue
            if self.is_stale(source.product):
                return True
            parent = self._manifest(source.product)
            if manifest and parent and manifest["inputs"][name] != digest(parent, source.folder):
                return True
        return False
