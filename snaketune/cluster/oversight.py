"""How a training job is checked and restarted. `config/supervision.py` explains the fields."""

from dataclasses import dataclass


@dataclass(frozen=True)
class Oversight:
    preflight: str = "enforce"
    expect_fabric: bool | None = None
    min_all_reduce_gb_per_s: float | None = None
    save_margin_seconds: int | None = None
    max_restarts: int = 20
