"""Each fast path against its plain one. With a GPU these run the real kernels."""

import json
from unittest.mock import Mock

import pytest
import torch
from safetensors.torch import load_file
from torch._dynamo.utils import counters
from torch.nn.functional import cross_entropy
from train import recording, toys
from train.bench import adapter, error, losses
from train.hardware import CLUSTER, DEVICE, HAS_GPU
from train.like_a_gpu import as_on_a_gpu, as_on_hopper

from snaketune.config.lora import LoraConfig
from snaketune.data.samples import Samples
from snaketune.models.description import structure_of
from snaketune.train import compiling
from snaketune.train.engines.pytorch import TorchEngine
from snaketune.train.formats.fp8 import FP8, Fp8Blocks, Fp8Compute, quantise
from snaketune.train.kernels.groups import ExpertGroups
from snaketune.train.loop import Loop
from snaketune.train.methods.lora import LoraUpdate, adapt_linear
from snaketune.train.model import attention, loss
from snaketune.train.model.experts import StackedLinear
from snaketune.train.model.projections import project
from snaketune.train.packing import pack
from snaketune.weights.checkpoint import Checkpoint


@pytest.fixture(autouse=True)
def fresh_compiler():
    compiling.set_compiling(HAS_GPU)
    counters.clear()
    yield
    compiling.set_compiling(False)


def test_weights_kept_in_fp8_are_dequantised_to_the_casts_own_bits(tiny_deepseek):
    checkpoint = Checkpoint(tiny_deepseek)
    names = [name for name in checkpoint.names if checkpoint.block(name)]
    assert any(checkpoint.shape(name)[0] % 128 for name in names)
    for name in names:
        codes, scales = (x.to(DEVICE) for x in checkpoint.read_fp8(name))
        found = Fp8Blocks(codes.view(FP8), scales, checkpoint.block(name)).decode()
        assert torch.equal(found.cpu(), checkpoint.read(name))


def test_training_on_the_download_equals_training_on_bf16_weights(bench, tmp_path):
    sizes = {}
    for kind in ("fp8", "bf16"):
        job = bench.job("deepseek_v3", tmp_path / kind, frozen_weights=kind, max_steps=3)
        recording.record(job)
        network = TorchEngine(job, torch.device("cpu")).network
        layers = network.hf_model.model.layers
        sizes[kind] = sum(p.numel() for p in layers.parameters() if not p.requires_grad)
    assert sizes["fp8"] < 0.05 * sizes["bf16"]
    wanted = adapter(tmp_path / "bf16")
    assert all(torch.equal(x, wanted[name]) for name, x in adapter(tmp_path / "fp8").items())


@pytest.mark.parametrize("counts", [None, [0, 37, 0, 1, 26]])
def test_fp8_compute_stays_within_fp8_error_in_both_directions(counts):
    torch.manual_seed(0)
    stack = (len(counts),) if counts else ()
    rows = torch.logspace(-3, 0, 48, device=DEVICE)[:, None]
    weight = torch.randn(*stack, 48, 96, device=DEVICE) * rows
    rounded = Fp8Compute(*quantise(weight), (1, 96))
    x = torch.randn(64, 96, device=DEVICE).bfloat16().requires_grad_()
    grad_output = torch.randn(64, 48, device=DEVICE).bfloat16()
    if counts:
        layer = StackedLinear(range(len(counts)), weight.bfloat16(), [])
        layer.frozen_weight, groups = rounded, ExpertGroups(torch.tensor(counts, device=DEVICE))
        found, wanted = layer.product(x, groups), groups.looped(x.float(), weight)
    else:
        layer = torch.nn.Linear(96, 48, bias=False)
        layer.frozen_weight = rounded
        (found,), wanted = project(x, [layer]), x.float() @ weight.T
    assert 0.005 < error(found, wanted) < 0.05
    gradients = [torch.autograd.grad(y, x, grad_output.to(y.dtype))[0] for y in (found, wanted)]
    assert 0.005 < error(*gradients) < 0.05


@pytest.mark.parametrize(("outputs", "inputs"), [(16, 32), (3, 32), (16, 5)])
def test_the_grouped_matmul_equals_the_loop_with_idle_experts_and_odd_ranks(outputs, inputs):
    groups = ExpertGroups(torch.tensor([0, 5, 0, 18, 0], device=DEVICE))
    x = torch.randn(23, inputs, device=DEVICE).bfloat16().requires_grad_()
    matrices = torch.randn(5, outputs, inputs, device=DEVICE).bfloat16().requires_grad_()
    results = []
    for multiply in (groups.grouped, groups.looped):
        y = multiply(x, matrices)
        results.append([y, *torch.autograd.grad(y.square().sum(), [x, matrices])])
    for fast, plain in zip(*results, strict=True):
        assert (fast - plain).float().norm() < 0.01 * plain.float().norm()


@pytest.mark.parametrize("rows", [0, 5, 50])
def test_the_chunked_loss_equals_cross_entropy(monkeypatch, rows):
    monkeypatch.setattr(loss, "LOSS_ROWS", 20)
    hidden = torch.randn(rows, 16, device=DEVICE, requires_grad=True)
    head, targets = torch.randn(33, 16, device=DEVICE), torch.randint(33, (rows,), device=DEVICE)
    found = loss.summed_loss(hidden, head, targets)
    wanted = cross_entropy(hidden @ head.T, targets, reduction="sum")
    torch.testing.assert_close(found, wanted)
    torch.testing.assert_close(*(torch.autograd.grad(y / 7, hidden) for y in (found, wanted)))


@pytest.mark.parametrize("dropout", [0, 0.5])
@pytest.mark.parametrize("adapted", [(), (1,), (0, 2), (0, 1, 2)])
def test_joint_projections_equal_each_layer_alone(adapted, dropout):
    layers = torch.nn.ModuleList(torch.nn.Linear(8, 5 + n, bias=n == 1) for n in range(3))
    layers.requires_grad_(False)
    for number in adapted:
        lora = LoraConfig(rank=3, alpha=5, dropout=dropout)
        adapt_linear(layers[number], LoraUpdate((), 5 + number, 8, lora))
    x = torch.randn(1, 6, 8, requires_grad=True)
    leaves = [x, *(torch.nn.init.normal_(p) for p in layers.parameters() if p.requires_grad)]
    results = []
    for run in (lambda: project(x, layers), lambda: [layer(x) for layer in layers]):
        torch.manual_seed(0)
        y = torch.cat(run(), dim=-1)
        results.append([y, *torch.autograd.grad(y.square().sum(), leaves)])
    torch.testing.assert_close(*results, rtol=1e-4, atol=1e-3)


@pytest.fixture
def varlen_attention(monkeypatch):
    if not HAS_GPU:
        as_on_a_gpu(monkeypatch.setattr)


@pytest.mark.parametrize("kind", ["qwen2", "qwen3_moe", "deepseek_v3"])
def test_varlen_attention_matches_the_reference(
    bench, tmp_path, varlen_attention, monkeypatch, kind
):
    monkeypatch.setattr(attention, "varlen_attn", kernel := Mock(wraps=attention.varlen_attn))
    precision = "bf16" if HAS_GPU else "fp32"
    recording.record(bench.job(kind, tmp_path, cluster=CLUSTER, precision=precision, compile=False))
    (bench.assert_matches_in_bf16 if HAS_GPU else bench.assert_matches)(kind, tmp_path)
    assert kernel.called


@pytest.mark.slow
@pytest.mark.parametrize(
    ("kind", "recomputes"),
    [("llama", False), ("deepseek_v3", True), ("starved", True), ("wide", False), ("latent", True)],
)
def test_compiled_layers_match_the_reference_and_compile_only_once(
    bench, tmp_path, varlen_attention, monkeypatch, kind, recomputes
):
    if kind in toys.FOR_OWN_KERNELS and not HAS_GPU:
        as_on_hopper(monkeypatch.setattr)
        monkeypatch.setattr(attention, "varlen_attn", None)
    graphs, real_step = [], Loop.train_step

    def counted_step(loop, step):
        row = real_step(loop, step)
        graphs.append(counters["stats"]["unique_graphs"])
        return row

    monkeypatch.setattr(Loop, "train_step", counted_step)
    settings = {"activation_checkpointing": recomputes, "tokens_per_pass": 48, "compile": True}
    precision = "bf16" if HAS_GPU else "fp32"
    recording.record(bench.job(kind, tmp_path, cluster=CLUSTER, precision=precision, **settings))
    if HAS_GPU:
        bench.assert_matches_in_bf16(kind, tmp_path, compiled=True)
    else:
        bench.assert_matches(kind, tmp_path)
    assert not counters["graph_break"]
    assert graphs[0] == graphs[-1]
    # The starved model has the other one's shapes, and may find its graphs.
    assert graphs[0] or kind == "starved"


@pytest.mark.slow
@pytest.mark.parametrize("kind", ["llama", "deepseek_v3", *toys.FOR_OWN_KERNELS])
def test_a_compiled_and_recomputed_layer_keeps_only_its_two_inputs(
    bench, tmp_path, varlen_attention, monkeypatch, kind
):
    if kind in toys.FOR_OWN_KERNELS and not HAS_GPU:
        as_on_hopper(monkeypatch.setattr)
    precision = "bf16" if HAS_GPU else "fp32"
    settings = {"activation_checkpointing": True, "tokens_per_pass": 999}
    job = bench.job(kind, tmp_path, precision=precision, **settings)
    # The loop gives the adapter its first values.
    network = Loop(job, TorchEngine(job, DEVICE)).engine.network.train()
    (batch,) = pack(Samples(bench.samples / "train"), range(9), 999)
    decoder = network.hf_model.model
    hidden = decoder.embed_tokens(batch.tokens.to(DEVICE)).requires_grad_()
    rotation = decoder.rotary_emb(hidden, batch.positions.to(DEVICE))
    kept, tokens = {}, batch.tokens.numel()

    def note(tensor):
        if tokens in tensor.shape:
            kept[tensor.data_ptr()] = tensor
        return tensor

    with torch.autograd.graph.saved_tensors_hooks(note, lambda tensor: tensor):
        boundaries = {"packing": attention.boundaries(batch.to(DEVICE), varlen=True)}
        network.blocks[-1](hidden, attention_mask=None, position_embeddings=rotation, **boundaries)
    for angles in rotation:
        kept.pop(angles.data_ptr(), None)
    assert [x.shape for x in kept.values()] == [hidden.shape[1:]] * 2
    # After a break, a half would run uncompiled and keep just as little.
    assert not counters["graph_break"]


@pytest.mark.parametrize(("kind", "compiles"), [("llama", True), ("deepseek_v3", False)])
def test_fp8_compute_gives_nearly_the_references_gradients(
    bench, tmp_path, varlen_attention, kind, compiles
):
    settings = {"fp8_compute": True, "precision": "bf16", "compile": compiles, "max_steps": 1}
    recording.record(bench.job(kind, tmp_path, cluster=CLUSTER, **settings))
    found, reference = load_file(tmp_path / "gradients-1-0.safetensors"), bench.reference(kind)
    ours, theirs = (
        torch.cat([gradients[name].flatten() for name in found])
        for gradients in (found, reference.gradients[1])
    )
    assert 0.04 < error(ours, theirs) < 0.4
    assert not counters["graph_break"]
    assert losses(tmp_path) == pytest.approx(reference.losses[:1], rel=0.01)


def test_recomputation_leaves_out_the_experts_down_projection(bench, tmp_path, monkeypatch):
    job = bench.job("qwen3_moe", tmp_path, activation_checkpointing=True, tokens_per_pass=999)
    engine, calls, real = (
        TorchEngine(job, torch.device("cpu")),
        [],
        StackedLinear.product,
    )
    monkeypatch.setattr(StackedLinear, "product", lambda *x: calls.append(x[0]) or real(*x))
    Loop(job, engine).forward_backward(1)
    experts = engine.network.blocks[0].mlp.experts
    assert (calls.count(experts.up_proj), calls.count(experts.down_proj)) == (2, 1)


@pytest.mark.parametrize("kind", ["llama", "qwen3", "dense-first", "deepseek_v2", "deepseek_v3"])
def test_the_sizes_worked_out_from_the_config_are_the_real_ones(bench, tmp_path, kind):
    job = toys.make_job(bench.model(kind), bench.samples, tmp_path, frozen_weights="bf16")
    engine = TorchEngine(job, torch.device("cpu"))
    model = structure_of(json.loads((bench.model(kind) / "config.json").read_text()))
    matrices = [matrix for layer in model.layers for matrix in layer.matrices]
    weights = [p for name, p in engine.network.named_parameters() if "_proj" in name]
    frozen = sum(p.numel() for p in weights if not p.requires_grad)
    assert sum(m.copies * m.values for m in matrices) == frozen
    trained = sum(factor.parameter.numel() for factor in engine.trainables)
    assert model.adapter_values(job.lora) == trained
