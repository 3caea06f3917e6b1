"""Time and GPU-hours by stage, from the store's record of each job."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from snaketune.store.product import Product


@dataclass
class Cost:
    jobs: int = 0
    interrupted: int = 0
    """Jobs that failed, were killed, or stopped to be requeued."""
    seconds: float = 0
    gpu_hours: float = 0

    def add(self, attempt: dict[str, Any], gpus: int) -> None:
        self.jobs += 1
        self.interrupted += attempt["outcome"] not in ("done", "running")
        self.seconds += attempt["seconds"]
        self.gpu_hours += gpus * attempt["seconds"] / 3600


def stage_costs(products: Mapping[str, Product], found_a_gpu: bool) -> tuple[dict[str, Cost], Cost]:
    """Each stage's cost, and the total. `products` is by step name."""
    stages: dict[str, Cost] = {}
    total = Cost()
    for name, product in products.items():
        cost = stages.setdefault(_stage(name), Cost())
        for attempt in product.attempts():
            for counted in (cost, total):
                counted.add(attempt, _gpus(attempt["layout"], found_a_gpu))
    kinds = [stage.partition(",")[0] for stage in stages]
    ordered = sorted(stages, key=lambda stage: kinds.index(stage.partition(",")[0]))
    return {stage: stages[stage] for stage in ordered}, total


def _stage(step_name: str) -> str:
    kind, _, detail = step_name.partition(".")
    model = detail.partition(".")[0]
    if kind in ("generate", "merge", "validate") and model:
        return f"{kind}, {'checkpoints' if model.startswith('step-') else model}"
    return kind


def _gpus(layout: dict[str, Any], found_a_gpu: bool) -> int:
    if layout.get("device") == "auto":
        # None was asked for. Training's summary tells whether this machine had one anyway.
        return int(found_a_gpu)
    if "gpus" in layout:
        return int(layout["gpus"] or layout["device"] == "gpu")
    return layout["nodes"] * layout["ranks_per_node"] if layout.get("device") == "gpu" else 0
