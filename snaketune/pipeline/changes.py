"""Why a step will run again: how it differs from the one that the run's results were made with."""

import json
import re
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from snaketune.config.differences import leaves
from snaketune.store.claims import RESULTS, linked_products, read_claims
from snaketune.store.plan import Plan
from snaketune.store.product import Product
from snaketune.store.step import Local, Step

_KEYED_BY_THE_WHOLE_CONFIG = ("report", "card", "sweep")


class Changes:
    def __init__(self, plan: Plan) -> None:
        self._plan = plan
        names = _earlier_products(plan) - plan.steps.keys()
        manifests = (Product(plan.store, name).sealed_as() for name in sorted(names))
        self._earlier = [manifest for manifest in manifests if manifest]

    def of(self, step: Step) -> list[str]:
        """Against the most alike of the earlier products. Empty if there is none."""
        alike = [each for each in self._earlier if each["kind"] == step.kind]
        if not alike:
            return []
        earlier = min(alike, key=lambda each: sum(map(len, self._differences(step, each))))
        if earlier["version"] != step.version:
            return ["this snaketune builds it in a new way"]
        own, followed = self._differences(step, earlier)
        if followed and step.kind in _KEYED_BY_THE_WHOLE_CONFIG:
            own = []
        follows = [f"follows {', '.join(_first_few(followed))}"] if followed else []
        return [*_first_few(own), *follows]

    def _differences(self, step: Step, earlier: dict[str, Any]) -> tuple[list[str], list[str]]:
        """What differs in the step itself, and which of the steps before it are new."""
        own, followed = list(self._other_settings(step, earlier)), []
        for role, source in step.inputs.items():
            if earlier["made_from"].get(role) == source.identity:
                continue
            if isinstance(source, Local):
                own.append(f"{source.path.name} has other content")
            else:
                followed.append(self._plan.steps[source.product].name)
        own += [f"without {role}" for role in earlier["made_from"] if role not in step.inputs]
        return list(dict.fromkeys(own)), list(dict.fromkeys(followed))

    def _other_settings(self, step: Step, earlier: dict[str, Any]) -> Iterator[str]:
        old, new = (leaves(each, into_lists=True) for each in (earlier["settings"], step.settings))
        for path in new | old:
            if old.get(path) == new.get(path):
                continue
            if step.kind == "download":
                yield "other files"
            else:
                key = self._config_key(path, new.get(path))
                yield f"{key} {_shown(old.get(path))} → {_shown(new.get(path))}"

    def _config_key(self, setting: tuple[str, ...], value: Any) -> str:
        """The key that the user typed, for a step's own name of it."""
        configs = (leaves(folder.config, into_lists=True) for folder in self._plan.folders)
        keys = [
            key
            for config in configs
            for key, typed in config.items()
            if key[-1] == setting[-1] and typed == value
        ]
        return ".".join(max(keys, key=lambda key: len({*key} & {*setting}), default=setting))


def _earlier_products(plan: Plan) -> set[str]:
    """What the results link to with all that went into it, and what the last run had planned."""
    names = set()
    for folder in plan.folders:
        for name in linked_products(RESULTS / folder.config["name"], plan.store):
            names |= {name, *Product(plan.store, name).ancestors()}
    for claim in read_claims(plan.store).values():
        if (claim.work_folder(plan.store), claim.name) == (Path.cwd(), plan.config["name"]):
            names.update(claim.products)
    return names


def _first_few(items: list[str]) -> list[str]:
    return items if len(items) <= 4 else [*items[:3], f"{len(items) - 3} more"]


def _shown(value: Any) -> str:
    if value is None:
        return "unset"
    if isinstance(value, float) and 0 < abs(value) < 0.01:
        return re.sub(r"\.?0*e-0?", "e-", f"{value:.9e}")
    text = json.dumps(value, ensure_ascii=False)
    return text if len(text) <= 40 else f"{text[:37]}..."
