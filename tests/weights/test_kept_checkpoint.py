import pytest
import torch
from safetensors.torch import load_file, save_file

from snaketune.errors import UserError
from snaketune.files import hash_file, write_json
from snaketune.weights.lora.kept_checkpoint import find_checkpoint, write_adapter

TENSORS = {"b.lora_A.weight": torch.randn(2, 5), "a.lora_B.weight": torch.randn(7, 2).bfloat16()}


def keep(state, step, ranks):
    """A checkpoint in which each rank holds the named tensors."""
    folder = state / f"checkpoints/step-{step}"
    folder.mkdir(parents=True)
    for rank, names in enumerate(ranks):
        held = {n + end: TENSORS[n] + len(end) for n in names for end in ("", ":exp_avg")}
        save_file(held, folder / f"rank-{rank}.safetensors")
    write_json(
        folder / "checkpoint.json", {"files": {p.name: hash_file(p) for p in folder.iterdir()}}
    )
    write_json(state / "adapter_config.json", {"r": 2})
    return folder


def test_the_adapter_has_no_moments_and_the_same_bytes_from_any_layout(tmp_path):
    for step, ranks in {1: [TENSORS], 2: [[name] for name in TENSORS]}.items():
        write_adapter(keep(tmp_path, step, ranks), tmp_path, tmp_path / str(step))
    one, two = (tmp_path / f"{step}/adapter_model.safetensors" for step in (1, 2))
    torch.testing.assert_close(load_file(two), TENSORS, rtol=0, atol=0)
    assert one.read_bytes() == two.read_bytes()


def test_a_damaged_checkpoint_is_never_scored(tmp_path):
    file = keep(tmp_path, 1, [TENSORS]) / "rank-0.safetensors"
    file.write_bytes(file.read_bytes()[:-2] + b"\xff\xff")
    with pytest.raises(UserError, match=r"rank-0\.safetensors is damaged"):
        write_adapter(file.parent, tmp_path, tmp_path / "out")


@pytest.mark.parametrize(("step", "fix"), [(5, "-R train"), (11, "It ended at step 10")])
def test_a_missing_step_is_named_with_the_kept_ones(tmp_path, step, fix):
    for kept in (9, 10):
        keep(tmp_path, kept, [TENSORS])
    with pytest.raises(UserError, match=f"kept: 9, 10. .*{fix}"):
        find_checkpoint(tmp_path, step)
