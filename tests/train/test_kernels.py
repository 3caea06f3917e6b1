"""The Triton kernels against plain torch: in bf16 on Hopper, or in fp32 in Triton's interpreter."""

import copy
import os
import subprocess
import sys
from types import SimpleNamespace

import pytest
import torch
from train.bench import error
from train.hardware import DEVICE, needs_hopper
from transformers import AutoConfig, AutoModel
from transformers.activations import ACT2FN
from transformers.models.gpt_oss.modeling_gpt_oss import GptOssExperts
from transformers.models.qwen3_moe.modeling_qwen3_moe import Qwen3MoeExperts

from snaketune import ROOT
from snaketune.config.lora import LoraConfig
from snaketune.train.formats.fp8 import FP8, Fp8Blocks, Fp8Compute, quantise
from snaketune.train.kernels.groups import ExpertGroups, Sorting
from snaketune.train.methods.lora import LoraUpdate
from snaketune.train.model import attention, delta_net, latent_attention, swiglu
from snaketune.train.model.experts import StackedLinear, grouped
from snaketune.train.model.network import Network

fp8_kernels = pytest.importorskip("snaketune.train.kernels.fp8")
DTYPE, TOLERANCE = (torch.bfloat16, 0.01) if DEVICE.type == "cuda" else (torch.float32, 1e-5)
MIXED, SINKS = (130, 1, 64, 2, 191), torch.tensor([-3.0, 0.0, 2.0, 5.0], device=DEVICE)
rounds_to_fp8 = pytest.mark.skipif(DEVICE.type != "cuda", reason="the interpreter misrounds to fp8")


def leaves(*shapes):
    torch.manual_seed(0)
    return [torch.randn(shape, device=DEVICE, dtype=DTYPE, requires_grad=True) for shape in shapes]


def assert_same_both_ways(found, wanted, inputs, slack=1):
    grad_outputs = [torch.randn_like(y) for y in found]
    ours = torch.autograd.grad(found, inputs, grad_outputs)
    theirs = torch.autograd.grad(
        wanted, inputs, [grad_output.float() for grad_output in grad_outputs]
    )
    errors = [error(*pair) for pair in zip([*found, *ours], [*wanted, *theirs], strict=True)]
    assert all(each < slack * TOLERANCE for each in errors), errors


def trainable(module):
    return [parameter for parameter in module.parameters() if parameter.requires_grad]


def packing_of(lengths, uses_varlen):
    cu_seqlens = torch.tensor([0, *lengths], device=DEVICE).cumsum(0, dtype=torch.int32)
    positions = torch.cat([torch.arange(length, device=DEVICE) for length in lengths])
    return attention.Packing(lengths, cu_seqlens, max(lengths), uses_varlen, positions)


def check_attention(lengths, key_heads, key_width, value_width, options):
    shapes = [(4, key_width), (key_heads, key_width), (key_heads, value_width)]
    inputs = leaves(*((sum(lengths), *shape) for shape in shapes))

    def attend(dtype, uses_varlen):
        heads_first = [x.to(dtype).transpose(0, 1)[None] for x in inputs]
        packing = packing_of(lengths, uses_varlen)
        return attention.packed_attention(None, *heads_first, packing=packing, **options)[:1]

    wanted = attend(torch.float32, uses_varlen=False)
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(attention, "_one_by_one", None)
        assert_same_both_ways(attend(DTYPE, uses_varlen=True), wanted, inputs)


@needs_hopper
@pytest.mark.parametrize(
    ("lengths", "key_heads", "key_width", "value_width", "options"),
    [
        (MIXED, 1, 64, 64, {}),
        (MIXED, 2, 128, 128, {"scaling": 0.1}),
        (MIXED, 4, 192, 128, {}),
        ((128,), 2, 128, 128, {}),
        ((3,), 4, 192, 128, {}),
        (MIXED, 1, 64, 64, {"sliding_window": 128, "s_aux": SINKS}),
        ((200, 3), 2, 256, 256, {"sliding_window": 5, "softcap": 2.0}),
        ((70, 3), 1, 512, 512, {}),
    ],
)
def test_attention_equals_each_sample_alone(
    monkeypatch, lengths, key_heads, key_width, value_width, options
):
    monkeypatch.setattr(attention, "has_own_kernels", lambda x: True)
    monkeypatch.setattr(attention, "varlen_attn", None)
    check_attention(lengths, key_heads, key_width, value_width, options)


@pytest.mark.skipif(DEVICE.type != "cuda", reason="needs a GPU")
@pytest.mark.parametrize("window", [None, 20])
@pytest.mark.parametrize("sinks", [None, SINKS])
def test_torchs_kernel_honours_windows_and_sinks(monkeypatch, window, sinks):
    monkeypatch.setattr(attention, "has_own_kernels", lambda x: False)
    check_attention(MIXED, 2, 64, 64, {"sliding_window": window, "s_aux": sinks})


@pytest.mark.parametrize(
    ("change", "reason"),
    [
        ({"packing": None}, "keywords"),
        ({"attention_mask": torch.ones(3, 3)}, "mask"),
        ({"is_causal": False}, "not causal"),
        ({"key": torch.ones(1, 1, 4, 8)}, "one key for each token"),
        ({"position_bias": torch.ones(3)}, "position_bias"),
    ],
)
def test_attention_refuses_what_it_would_answer_wrongly(change, reason):
    call = dict.fromkeys(("query", "key", "value"), torch.ones(1, 1, 3, 8))
    with pytest.raises(NotImplementedError, match=reason):
        attention.packed_attention(None, **call | {"packing": packing_of((3,), False)} | change)


@needs_hopper
@pytest.mark.parametrize(
    ("model_type", "lengths", "has_kernel"),
    [("qwen3_5_text", (1, 130, 2, 64), True), ("qwen3_next", (9, 2), False)],
)
def test_a_packed_delta_net_equals_transformers_on_each_sample(
    monkeypatch, model_type, lengths, has_kernel
):
    monkeypatch.setattr(delta_net, "has_own_kernels", lambda x: has_kernel)
    heads = {"linear_num_key_heads": 2, "linear_num_value_heads": 4, "num_hidden_layers": 1}
    small = {"hidden_size": 32, "vocab_size": 8, "intermediate_size": 8, "mlp_only_layers": [0]}
    (x,) = leaves((1, sum(lengths), 32))
    config = AutoConfig.for_model(model_type, **heads, **small, initializer_range=0.2)
    plain = AutoModel.from_config(config).layers[0].linear_attn.to(DEVICE, DTYPE).float()
    # From a state that outlasts the sample to one that is gone in a few tokens.
    plain.A_log.data = torch.tensor([-7.0, -4.0, -2.0, 0.0], device=DEVICE)
    plain.conv1d.requires_grad_(False)
    packed = copy.deepcopy(plain).to(DTYPE)
    delta_net.pack_delta_nets(packed)
    found = packed(x, packing=packing_of(lengths, uses_varlen=True))
    wanted = torch.cat([plain(sample.float()) for sample in x.split(lengths, dim=1)], dim=1)
    assert_same_mixing(x, (found, packed), (wanted, plain))


def assert_same_mixing(x, *outputs_and_mixers):
    grad_output = torch.randn_like(x)
    ours, theirs = (
        [y, *torch.autograd.grad(y, [x, *trainable(mixer)], grad_output.to(y.dtype))]
        for y, mixer in outputs_and_mixers
    )
    errors = [error(*pair) for pair in zip(ours, theirs, strict=True)]
    assert all(each < 5 * TOLERANCE for each in errors), errors


@needs_hopper
@pytest.mark.parametrize(
    ("heads", "query_rank", "lengths"), [(3, 16, MIXED), (1, None, (70, 3)), (34, 16, (5,))]
)
def test_latent_attention_in_place_equals_transformers_on_each_sample(
    monkeypatch, heads, query_rank, lengths
):
    monkeypatch.setattr(latent_attention, "has_own_kernels", lambda x: True)
    monkeypatch.setattr(latent_attention, "packed_attention", None)
    sizes = {"num_attention_heads": heads, "num_key_value_heads": heads, "q_lora_rank": query_rank}
    small = {"hidden_size": 32, "vocab_size": 8, "intermediate_size": 8, "num_hidden_layers": 1}
    (x,) = leaves((1, sum(lengths), 32))
    config = AutoConfig.for_model("deepseek_v3", **sizes, **small, kv_lora_rank=16)
    config.initializer_range = 0.2
    model, packing = AutoModel.from_config(config).to(DEVICE), packing_of(lengths, uses_varlen=True)
    plain = model.layers[0].self_attn.to(DTYPE).float()
    network = Network(packed := copy.deepcopy(plain).to(DTYPE))
    network.hands_on_packing = True
    latent_attention.keep_latent_layout(network)
    found = packed(x, model.rotary_emb(x, packing.positions[None]), packing=packing)[0]
    samples = zip(
        x.float().split(lengths, 1), packing.positions[None].split(lengths, 1), strict=True
    )
    wanted = [plain(rows, model.rotary_emb(rows, places), None)[0] for rows, places in samples]
    assert_same_mixing(x, (found, packed), (torch.cat(wanted, dim=1), plain))


def clamped_gate(gate, up):
    gpt_oss = SimpleNamespace(alpha=1.702, limit=2.5)
    return GptOssExperts._apply_gate(gpt_oss, torch.stack([gate, up], dim=-1).flatten(-2))


def gate_with(activation):
    return lambda gate, up: ACT2FN[activation](gate) * up


@pytest.mark.parametrize("activation", ["gelu", "relu", "relu2", "mish"])
def test_a_gate_that_the_kernel_lacks_has_no_form(activation):
    assert swiglu.form_of(gate_with(activation)) is None


@needs_hopper
@pytest.mark.parametrize(
    ("counts", "width", "rank", "gating"),
    [
        ([70], 2100, 3, gate_with("silu")),
        ([17], 128, 16, gate_with("gelu_pytorch_tanh")),
        ([0, 70, 0, 1100, 1, 0], 144, 8, gate_with("silu")),
        ([64, 65], 40, 32, clamped_gate),
    ],
)
def test_fused_updates_equal_the_gate_with_separate_ones(counts, width, rank, gating):
    rows, is_routed = sum(counts), len(counts) > 1
    x, gate, up, weights = leaves((rows, 24), (rows, width), (rows, width), (rows, 1))
    groups, stack = ExpertGroups(torch.tensor(counts, device=DEVICE)), (len(counts),) * is_routed
    shapes, lora = [(width, 24), (width, 24), (24, width)], LoraConfig(rank=rank)
    updates = [LoraUpdate(stack, *shape, lora).to(DEVICE) for shape in shapes]
    factors = [torch.nn.init.normal_(p, std=0.1) for each in updates for p in each.parameters()]
    routing = [groups, weights, groups.offsets] if is_routed else []
    form = swiglu.form_of(gating)
    found = swiglu.fused_swiglu(x, gate, up, updates, form, *routing)
    parts = zip((gate, up), updates, strict=False)
    inner = gating(*(y + update(x.float(), *routing[:1]) for y, update in parts))
    inner = inner * (weights if is_routed else 1)
    wanted = [inner, updates[2](inner, *routing[:1])]
    # In bf16, a few values fall on the other side of the clamp, where the gradient jumps.
    slack = 5 if form.limit else 1
    assert_same_both_ways(found, wanted, [x, gate, up, *factors, *routing[1:2]], slack)


@needs_hopper
@pytest.mark.parametrize(
    ("experts_class", "hidden", "width", "rank", "in_fp8"),
    [
        (GptOssExperts, 72, 320, 3, False),
        (Qwen3MoeExperts, 320, 64, 16, False),
        pytest.param(GptOssExperts, 80, 336, 3, True, marks=rounds_to_fp8),
        pytest.param(Qwen3MoeExperts, 512, 256, 8, True, marks=rounds_to_fp8),
    ],
)
def test_fused_experts_equal_plain_ones(monkeypatch, experts_class, hidden, width, rank, in_fp8):
    sizes = {"intermediate_size": width, "moe_intermediate_size": width, "num_local_experts": 4}
    model_type = "gpt_oss" if experts_class is GptOssExperts else "qwen3_moe"
    config = AutoConfig.for_model(model_type, hidden_size=hidden, **sizes)
    x, weights = leaves((140, hidden), (140, 2))
    original = experts_class(config).to(DEVICE, DTYPE).requires_grad_(False)
    for parameter in original.parameters():
        parameter.normal_(std=0.1)
    experts = grouped("experts", original, None)
    for layer in (experts.gate_proj, experts.up_proj, experts.down_proj):
        layer.update = LoraUpdate((4,), *layer.weight.shape[1:], LoraConfig(rank=rank)).to(DEVICE)
        if in_fp8:
            layer.frozen_weight = Fp8Compute(*quantise(layer.weight), (1, layer.weight.shape[2]))
    if experts.biases:
        experts.up_proj.update.a, experts.up_proj.update.borrows_a = (
            experts.gate_proj.update.a,
            True,
        )
    factors = [torch.nn.init.normal_(factor, std=0.05) for factor in trainable(experts)]
    # Expert 1 is idle, and expert 3 has more rows than one tile.
    chosen = torch.tensor([[0, 3]] * 100 + [[3, 2]] * 40, device=DEVICE)
    monkeypatch.setattr(swiglu, "has_own_kernels", lambda x: False)
    wanted = experts(x, chosen, weights).float()
    monkeypatch.setattr(swiglu, "has_own_kernels", lambda x: True)
    monkeypatch.setattr(StackedLinear, "product", None)
    # Values that differ in bf16's last digit may round to different fp8 codes.
    slack = 5 if in_fp8 else 2
    assert_same_both_ways([experts(x, chosen, weights)], [wanted], [x, weights, *factors], slack)


@needs_hopper
@pytest.mark.parametrize("is_sorted", [False, True])
def test_a_grouped_product_of_fp8_codes_takes_each_of_their_scales(is_sorted):
    from snaketune.train.kernels.grouped import SortedRuns

    chosen = torch.tensor([[0, 3]] * 100 + [[3, 2]] * 40, device=DEVICE)
    sorting, groups = Sorting.by(chosen), ExpertGroups(chosen.flatten().bincount())
    runs, rows = SortedRuns(groups.offsets, sorting), 280 if is_sorted else 140
    x, other, weight = (each.detach() for each in leaves((rows, 144), (rows, 144), (4, 272, 144)))
    other[5] = 0
    xs, x_scales = zip(quantise(x * 1e3), quantise(other * 300), strict=True)
    codes, scales = quantise(weight)
    found = runs.product(xs, [codes] * 2, is_sorted, x_scales=x_scales, weight_scales=scales)
    summed = sum(each.float() * scale for each, scale in zip(xs, x_scales, strict=True))
    summed = summed if is_sorted else summed[sorting.order // 2]
    assert torch.equal(runs.experts, chosen.flatten()[sorting.order])
    assert error(found, groups.looped(summed, codes.float() * scales)) < 0.01


@pytest.mark.skipif(DEVICE.type != "cuda", reason="the interpreter does not round to bf16")
@pytest.mark.parametrize("block", [(128, 128), (1, 300), (200, 300), (32, 48), (128, 256)])
def test_dequantising_and_transposing_are_exact_for_every_code_and_block(block):
    codes = torch.randint(0, 256, (3, 200, 300), dtype=torch.uint8, device=DEVICE)
    codes = codes.masked_fill(codes % 128 == 127, 1).view(FP8)
    scales = torch.rand(3, -(-200 // block[0]), -(-300 // block[1]), device=DEVICE)
    wanted = Fp8Blocks(codes.cpu(), scales.cpu(), block).decode()
    assert torch.equal(fp8_kernels.dequantise(codes, scales, *block).cpu(), wanted)
    assert torch.equal(fp8_kernels.transposed(codes).float(), codes.float().mT)


@needs_hopper
@rounds_to_fp8
@pytest.mark.parametrize("width", [48, 7168, 2**15])
@pytest.mark.parametrize("form", ["plain", "scaled", "by expert", "copied", "copied by expert"])
def test_rounding_rows_equals_plain_torch(width, form):
    x = leaves((37, width))[0].detach()
    x[5] = 0
    factors, choices = torch.rand(4, width, device=DEVICE), torch.randint(4, (37,), device=DEVICE)
    places = torch.randperm(111, device=DEVICE).view(37, 3)
    options = {
        "plain": (None, None, None),
        "scaled": (factors[:1], None, None),
        "by expert": (factors, choices, None),
        "copied": (None, None, places),
        "copied by expert": (factors, choices.repeat(3), places),
    }[form]
    found, wanted = (run(x, *options) for run in (fp8_kernels.quantise, quantise))
    torch.testing.assert_close(found[1], wanted[1])
    # The kernel multiplies by the scale's inverse, which tips some ties.
    assert error(found[0], wanted[0]) < TOLERANCE


@pytest.mark.slow
def test_the_installed_triton_compiles_the_kernels_within_hoppers_shared_memory(tmp_path):
    environment = os.environ | {"TRITON_INTERPRET": "0", "TRITON_CACHE_DIR": str(tmp_path)}
    program = [sys.executable, ROOT / "tests/train/compile_for_hopper.py"]
    printed = subprocess.check_output(program, env=environment, text=True).split()
    assert {"attend_keys", "key_gradients", "_swiglu_backward", "_quantise"} <= set(printed[::2])
    assert max(map(int, printed[1::2])) <= 227 * 1024
