"""A DeepSeek-V3 of a few megabytes, with random weights, in the on-disk form of the real one."""

import math
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np
import xxhash
from tokenizers import AddedToken, Tokenizer, decoders, models, pre_tokenizers, processors

from snaketune import files
from snaketune.weights.formats import INDEX
from snaketune.weights.tensors import floats
from snaketune.weights.tensors.tensor_file import FP8, Spec, header_bytes

BLOCK = 128
SHARDS = 4
VOCABULARY_SIZE = 768
CONFIG: dict[str, Any] = {
    "architectures": ["DeepseekV3ForCausalLM"],
    "model_type": "deepseek_v3",
    "attention_bias": False,
    "attention_dropout": 0.0,
    "bos_token_id": 0,
    "eos_token_id": 1,
    "first_k_dense_replace": 1,
    "hidden_act": "silu",
    "hidden_size": 160,
    "initializer_range": 0.02,
    "intermediate_size": 320,
    "kv_lora_rank": 128,
    "max_position_embeddings": 4096,
    "moe_intermediate_size": 144,
    "moe_layer_freq": 1,
    "n_group": 2,
    "n_routed_experts": 8,
    "n_shared_experts": 1,
    "norm_topk_prob": True,
    "num_attention_heads": 4,
    "num_experts_per_tok": 2,
    "num_hidden_layers": 4,
    "num_key_value_heads": 4,
    "num_nextn_predict_layers": 1,
    "q_lora_rank": 64,
    "qk_nope_head_dim": 32,
    "qk_rope_head_dim": 16,
    "quantization_config": {
        "activation_scheme": "dynamic",
        "fmt": "e4m3",
        "quant_method": "fp8",
        "weight_block_size": [BLOCK, BLOCK],
    },
    "rms_norm_eps": 1e-06,
    "rope_scaling": {
        "beta_fast": 32.0,
        "beta_slow": 1.0,
        "factor": 4.0,
        "mscale": 1.0,
        "mscale_all_dim": 1.0,
        "original_max_position_embeddings": 1024,
        "type": "yarn",
    },
    "rope_theta": 10000,
    "routed_scaling_factor": 2.5,
    "scoring_func": "sigmoid",
    "tie_word_embeddings": False,
    "topk_group": 1,
    "topk_method": "noaux_tc",
    "torch_dtype": "bfloat16",
    "use_cache": True,
    "v_head_dim": 32,
    "vocab_size": VOCABULARY_SIZE,
}

BEGIN, END = "<｜begin▁of▁sentence｜>", "<｜end▁of▁sentence｜>"
MARKERS = ["<｜User｜>", "<｜Assistant｜>", "<think>", "</think>"]
# Like R1's, it opens with a BOS and drops the reasoning from the assistant's turns.
CHAT_TEMPLATE = """\
{{- bos_token -}}
{{- messages | selectattr('role', 'eq', 'system') | map(attribute='content') | join('\\n\\n') -}}
{%- for turn in messages -%}
  {%- if turn['role'] == 'user' -%}
    {{- '<｜User｜>' ~ turn['content'] -}}
  {%- elif turn['role'] == 'assistant' -%}
    {{- '<｜Assistant｜>' ~ (turn['content'].split('</think>') | last) ~ eos_token -}}
  {%- endif -%}
{%- endfor -%}
{%- if add_generation_prompt -%}{{- '<｜Assistant｜>' -}}{%- endif -%}
"""
COMMON_WORDS = """
the of and to in is a how many much does do did has have had he she they it his her their each
every more less than then so are was were there total all altogether left now for with on at from
if what number answer boxed buys bought gives gave gets got sells sold makes needs costs pays takes
times twice half per day days week hours minutes dollars apples books boxes bags friends first
second after before that this will can into one two three four five equally holds away step The
How What If Each There She He They So Then First Please reason put your final within
"""


def write_tiny_deepseek(folder: Path) -> None:
    """The same bytes on every call and every machine."""
    _write_shards(folder)
    files.write_json(folder / "config.json", CONFIG)
    sampling = {"do_sample": True, "temperature": 0.6, "top_p": 0.95}
    files.write_json(
        folder / "generation_config.json", {"bos_token_id": 0, "eos_token_id": 1, **sampling}
    )
    files.write_text(folder / "tokenizer.json", _tokenizer().to_str())
    files.write_json(
        folder / "tokenizer_config.json",
        {
            "tokenizer_class": "PreTrainedTokenizerFast",
            "bos_token": BEGIN,
            "eos_token": END,
            "pad_token": END,
            "clean_up_tokenization_spaces": False,
            "model_max_length": CONFIG["max_position_embeddings"],
            "chat_template": CHAT_TEMPLATE,
        },
    )


def tensor_specs(config: dict[str, Any]) -> Iterator[Spec]:
    """The weights of a DeepSeek-V3 checkpoint with this config, without their scales."""
    hidden, heads = config["hidden_size"], config["num_attention_heads"]
    query, latent = config["q_lora_rank"], config["kv_lora_rank"]
    plain, rotary = config["qk_nope_head_dim"], config["qk_rope_head_dim"]
    value, experts = config["v_head_dim"], config["n_routed_experts"]
    table = (config["vocab_size"], hidden)

    def mlp(name: str, width: int) -> Iterator[Spec]:
        yield Spec(f"{name}.gate_proj.weight", FP8, (width, hidden))
        yield Spec(f"{name}.up_proj.weight", FP8, (width, hidden))
        yield Spec(f"{name}.down_proj.weight", FP8, (hidden, width))

    yield Spec("model.embed_tokens.weight", "BF16", table)
    for number in range(config["num_hidden_layers"] + config["num_nextn_predict_layers"]):
        layer = f"model.layers.{number}"
        for name, dtype, shape in [
            ("input_layernorm", "BF16", (hidden,)),
            ("self_attn.q_a_proj", FP8, (query, hidden)),
            ("self_attn.q_a_layernorm", "BF16", (query,)),
            ("self_attn.q_b_proj", FP8, (heads * (plain + rotary), query)),
            ("self_attn.kv_a_proj_with_mqa", FP8, (latent + rotary, hidden)),
            ("self_attn.kv_a_layernorm", "BF16", (latent,)),
            ("self_attn.kv_b_proj", FP8, (heads * (plain + value), latent)),
            ("self_attn.o_proj", FP8, (hidden, heads * value)),
            ("post_attention_layernorm", "BF16", (hidden,)),
        ]:
            yield Spec(f"{layer}.{name}.weight", dtype, shape)
        if number < config["first_k_dense_replace"]:
            yield from mlp(f"{layer}.mlp", config["intermediate_size"])
            continue
        yield Spec(f"{layer}.mlp.gate.weight", "BF16", (experts, hidden))
        yield Spec(f"{layer}.mlp.gate.e_score_correction_bias", "F32", (experts,))
        for expert in ["shared_experts", *(f"experts.{n}" for n in range(experts))]:
            yield from mlp(f"{layer}.mlp.{expert}", config["moe_intermediate_size"])
        if number >= config["num_hidden_layers"]:
            # The multi-token-prediction layer, which transformers does not load.
            for norm in ("enorm", "hnorm", "shared_head.norm"):
                yield Spec(f"{layer}.{norm}.weight", "BF16", (hidden,))
            yield Spec(f"{layer}.eh_proj.weight", "BF16", (hidden, 2 * hidden))
            yield Spec(f"{layer}.embed_tokens.weight", "BF16", table)
            yield Spec(f"{layer}.shared_head.head.weight", "BF16", table)
    yield Spec("model.norm.weight", "BF16", (hidden,))
    yield Spec("lm_head.weight", "BF16", table)


def _write_shards(folder: Path) -> None:
    tensors = [pair for spec in tensor_specs(CONFIG) for pair in _random_tensors(spec)]
    # Each cut falls between a weight and its scale, as some of R1's do.
    scales = [n for n, (spec, _) in enumerate(tensors) if spec.name.endswith("_scale_inv")]
    cuts = [0, *(scales[len(scales) * n // SHARDS] for n in range(1, SHARDS)), len(tensors)]
    homes = {}
    for number in range(SHARDS):
        name = f"model-{number + 1:05}-of-{SHARDS:06}.safetensors"
        shard = sorted(tensors[cuts[number] : cuts[number + 1]], key=lambda t: -t[1].itemsize)
        header = header_bytes(spec for spec, _ in shard)
        with files.replacing(folder / name) as partial:
            partial.write_bytes(header + b"".join(bits.tobytes() for _, bits in shard))
        homes.update({spec.name: name for spec, _ in shard})
    total_size = sum(spec.size for spec, _ in tensors)
    files.write_json(folder / INDEX, {"metadata": {"total_size": total_size}, "weight_map": homes})


def _random_tensors(spec: Spec) -> Iterator[tuple[Spec, np.ndarray]]:
    # numpy promises a stable stream only for raw bits. Four of them summed are near enough normal.
    source = np.random.PCG64(xxhash.xxh3_64_intdigest(spec.name.encode()))
    draws = source.random_raw(math.prod(spec.shape)).view(np.int16).reshape(*spec.shape, 4)
    values = draws.sum(axis=-1).astype(np.float32) * np.float32(0.05 / 37837)
    if "norm" in spec.name:
        values += 1
    if spec.dtype == "F32":
        yield spec, values
    elif spec.dtype == "BF16":
        yield spec, floats.narrow(values, "BF16")
    else:
        rows, columns = (np.arange(side) for side in spec.shape)
        largest = np.maximum.reduceat(np.abs(values), rows[::BLOCK], axis=0)
        grid = np.maximum.reduceat(largest, columns[::BLOCK], axis=1) / np.float32(floats.FP8_MAX)
        yield spec, floats.narrow(values / grid[np.ix_(rows // BLOCK, columns // BLOCK)], FP8)
        yield Spec(f"{spec.name}_scale_inv", "F32", grid.shape), grid


def _tokenizer() -> Tokenizer:
    """Byte-level BPE in which each common word, with the space before it, is one token."""
    space = "\N{LATIN CAPITAL LETTER G WITH DOT ABOVE}"
    words = [space + word for word in COMMON_WORDS.split()]
    merges = sorted({(word[:n], word[n]) for word in words for n in range(1, len(word))})
    alphabet = sorted(pre_tokenizers.ByteLevel.alphabet())
    tokens = [BEGIN, END, *MARKERS, *alphabet, *(start + letter for start, letter in merges)]
    # A random model can emit any id, so each needs a token.
    tokens += [f"<unused{n}>" for n in range(len(tokens), VOCABULARY_SIZE)]

    tokenizer = Tokenizer(models.BPE({token: n for n, token in enumerate(tokens)}, merges))
    tokenizer.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    tokenizer.decoder = decoders.ByteLevel()
    tokenizer.post_processor = processors.TemplateProcessing(
        single=f"{BEGIN} $A", special_tokens=[(BEGIN, 0)]
    )
    tokenizer.add_special_tokens([BEGIN, END])
    tokenizer.add_tokens([AddedToken(marker, normalized=False) for marker in MARKERS])
    return tokenizer
