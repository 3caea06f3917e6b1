"""`results/<name>/`: links into the store, and the resolved config."""

import logging
import os
from pathlib import Path

import yaml

from snaketune.errors import UserError
from snaketune.files import replace_link, write_text
from snaketune.store.plan import Plan
from snaketune.store.product import Product
from snaketune.store.survey import Survey

log = logging.getLogger(__name__)


class Results:
    def __init__(self, plan: Plan, survey: Survey) -> None:
        self._plan, self._survey = plan, survey
        self.folder = Path("results") / plan.config["name"]

    def check_replaceable(self) -> None:
        for path in (self.folder / name for name in self._plan.links):
            if path.exists() and not path.is_symlink():
                raise UserError(
                    f"{path} is not a link that snaketune made, so it will not be replaced. "
                    "Move it away, or give the run another `name`."
                )

    def is_current(self) -> bool:
        config = self.folder / "config.yaml"
        if not config.is_file() or config.read_bytes() != self._config_text().encode():
            return False
        paths = {name: self.folder / name for name in self._plan.links}
        found = {name: str(path.readlink()) for name, path in paths.items() if path.is_symlink()}
        return found == self._links()

    def update(self) -> None:
        """Link what is valid for this config and nothing else, so that two runs never mix."""
        self.check_replaceable()
        links = self._links()
        for name in self._plan.links:
            (self.folder / name).unlink(missing_ok=True)
        write_text(self.folder / "config.yaml", self._config_text())
        for name, target in links.items():
            replace_link(self.folder / name, target)
        if unfinished := [goal for goal in self._plan.goals if not self._survey.is_valid(goal)]:
            raise UserError(
                f"{self._plan.steps[unfinished[0]].name} is out of date, because one of its inputs "
                "was rebuilt with other bytes. Run the same command again."
            )
        log.info("Results are in %s", self.folder)

    def _links(self) -> dict[str, str]:
        # Relative, so that a work folder can be moved with its store.
        here, store = self.folder.resolve(), self._plan.store.resolve()
        return {
            name: os.path.relpath(Product(store, product).output / path, here)
            for name, (product, path) in self._plan.links.items()
            if self._survey.is_valid(product)
        }

    def _config_text(self) -> str:
        return yaml.safe_dump(self._plan.config, sort_keys=False, allow_unicode=True)
