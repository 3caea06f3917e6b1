"""How a training job is checked and restarted. The `cluster` section explains the fields."""

from dataclasses import dataclass


@dataclass(frozen=True)
class Oversight:
    preflight: str = "enforce"
    network: str | None = None
    min_all_reduce_gb_per_s: float | None = None
    save_margin_seconds: int | None = None
    max_restarts: int = 20
