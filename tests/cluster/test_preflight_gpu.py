"""Preflight with real NCCL. Ranks that share one GPU talk over sockets: a real fall-back."""

import json

import pytest
import torch
from cluster import staged

from snaketune.cluster.launch import launch_ranks
from snaketune.config.supervision import Supervision
from snaketune.preflight import checks

pytestmark = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")


def test_one_gpu_is_measured_and_left_as_it_was(tmp_path):
    device = torch.device("cuda", 0)
    torch.cuda.empty_cache()
    held, random = torch.cuda.memory_reserved(), torch.cuda.get_rng_state()
    checks.Preflight(device, Supervision(), 1, tmp_path, tmp_path).run()
    found = json.loads((tmp_path / "preflight.json").read_text())
    (node,) = found["nodes"]
    assert node["device"] == torch.cuda.get_device_name(device)
    assert 1 < node["matmul_tflops"][0] < 5000
    assert node["driver"] or torch.version.hip
    # cuBLAS keeps a workspace.
    assert torch.cuda.memory_reserved() - held < 128 << 20
    assert torch.equal(torch.cuda.get_rng_state(), random)


def test_sockets_are_a_fault_only_where_a_fabric_is_expected(tmp_path, monkeypatch):
    monkeypatch.setenv("NCCL_IB_DISABLE", "1")
    monkeypatch.setenv("NCCL_NET_PLUGIN", "none")
    launch_ranks(
        [staged.__file__, str(tmp_path), "gpu", "ethernet", "infiniband"], 1, 2, 2, tmp_path
    )
    assert not [path.read_text() for path in tmp_path.glob("ethernet/error-*")]
    found = json.loads((tmp_path / "ethernet/preflight.json").read_text())
    assert found["transport"] == "NCCL Socket"
    assert 0.01 < found["all_reduce_gb_per_s"] < 100
    assert all(node["link_gb_per_s"][0] for node in found["nodes"])
    assert not [warning for warning in found["warnings"] if "TCP" in warning]
    error = (tmp_path / "infiniband/error-0.txt").read_text()
    assert "NCCL_IB_DISABLE is set to 1" in error
    assert "On node0, node1, NCCL fell back to TCP: it uses Socket." in error
