"""preflight.json, and the same in a few lines. Imports no torch."""

from itertools import groupby
from typing import Any

from snaketune.preflight.findings import Rank

FILE = "preflight.json"


def of(ranks: list[Rank], warnings: list[str]) -> dict[str, Any]:
    nodes = [list(node) for _, node in groupby(ranks, lambda rank: rank.node)]
    return {
        "format": 1,
        "nodes": [
            {
                "host": node[0].host,
                "device": node[0].device,
                "gpus": node[0].gpu.visible if node[0].gpu else 0,
                "driver": node[0].gpu.driver or None if node[0].gpu else None,
                "matmul_tflops": [_rounded(rank.matmul_tflops) for rank in node],
                "link_gb_per_s": [_rounded(rank.across_nodes) for rank in node],
            }
            for node in nodes
        ],
        "versions": {name: v for name, v in ranks[0].versions.items() if v != "missing"},
        "transport": _transport(ranks),
        "all_reduce_gb_per_s": _rounded(min(rank.all_reduce or 0 for rank in ranks)),
        "all_to_all_gb_per_s": _rounded(min(rank.all_to_all or 0 for rank in ranks)),
        "warnings": warnings,
    }


def summary(figures: dict[str, Any]) -> str:
    nodes = figures["nodes"]
    rates = [rate for node in nodes for rate in node["matmul_tflops"]]
    devices = " and ".join(sorted({node["device"] for node in nodes}))
    span = f"{min(rates):g}" + f" to {max(rates):g}" * (min(rates) < max(rates))
    line = f"Preflight: {len(rates)} × {devices} at {span} TFLOP/s"
    if figures["all_reduce_gb_per_s"]:
        line += (
            f"; on {len(nodes)} node{'s' * (len(nodes) > 1)} over {figures['transport']}, "
            f"all-reduce {figures['all_reduce_gb_per_s']:g} GB/s, "
            f"all-to-all {figures['all_to_all_gb_per_s']:g} GB/s"
        )
    return "\n".join([line, *(f"Warning: {warning}" for warning in figures["warnings"])])


def _transport(ranks: list[Rank]) -> str:
    logged = [rank.transport for rank in ranks if rank.transport]
    if not logged:
        return "gloo" if len(ranks) > 1 else "none"
    paths = {path for transport in logged for path in transport.paths}
    names = {transport.name for transport in logged} if "NET" in paths else paths
    return f"NCCL {' and '.join(sorted(names))}".strip()


def _rounded(rate: float | None) -> float | None:
    return float(f"{rate:.3g}") if rate else None
