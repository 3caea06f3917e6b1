"""A new model family or weight format, added as docs/extending-training.md says."""

import pytest
import torch
from train import recording, toys
from train.bench import losses
from transformers import AutoConfig

from snaketune.errors import UserError
from snaketune.models.families import FAMILIES, Family
from snaketune.train.engines import pytorch
from snaketune.train.formats import WeightFormat
from snaketune.train.formats.base import FrozenWeight
from snaketune.train.model.support import unsupported_settings


@pytest.mark.parametrize("model_type", FAMILIES)
def test_each_family_has_a_toy_and_only_settings_that_the_fast_path_applies(model_type):
    assert model_type in (*toys.CONFIGS, "deepseek_v3")
    assert not unsupported_settings(AutoConfig.for_model(model_type))


@pytest.mark.parametrize(
    ("kind", "named"),
    [
        ("granite", "embedding_multiplier, logits_scaling, residual_multiplier"),
        ("gemma2", "final_logit_softcapping.*pre_feedforward_layernorm"),
    ],
)
def test_a_family_that_the_fast_path_would_get_wrong_is_refused(
    bench, tmp_path, monkeypatch, kind, named
):
    monkeypatch.setitem(FAMILIES, kind, Family())
    with pytest.raises(UserError, match=named):
        recording.record(toys.make_job(bench.model(kind), bench.samples, tmp_path))


def test_a_family_like_llama_takes_one_line(bench, tmp_path, monkeypatch):
    monkeypatch.setitem(FAMILIES, "mistral", Family())
    recording.record(bench.job("mistral", tmp_path))
    bench.assert_matches("mistral", tmp_path)


class Int8Rows(FrozenWeight):
    @classmethod
    def read(cls, checkpoint, names, device):
        stack = torch.stack([checkpoint.read(name) for name in names]).to(device).float()
        scales = stack.abs().amax(dim=-1, keepdim=True).clamp(min=1e-30) / 127
        return cls((stack / scales).round().to(torch.int8), scales)

    def decode(self):
        return self.data * self.scales


@pytest.mark.parametrize("kind", ["llama", "qwen3_moe"])
def test_a_weight_format_takes_one_class(bench, tmp_path, monkeypatch, kind):
    int8 = WeightFormat(f"{__name__}:Int8Rows", 1)
    monkeypatch.setattr(pytorch, "choose_format", lambda *_: int8)
    recording.record(bench.job(kind, tmp_path))
    exact = bench.reference(kind).losses
    assert losses(tmp_path) == pytest.approx(exact, abs=0.02)
    assert losses(tmp_path) != pytest.approx(exact, abs=1e-4)
