"""What the model has no row for is found in `prepare`, and not once the GPUs are allocated."""

import json

import pytest
import torch
from data.chat_models import CHATML, made_up, turns
from json_lines import write_rows
from transformers import AutoConfig, AutoModelForCausalLM

from snaketune.data.encoding import Encoder
from snaketune.data.prompts import Framing, read_prompts
from snaketune.data.source import Source
from snaketune.data.tokenizer import Tokenizer
from snaketune.errors import UserError


@pytest.mark.parametrize("is_nested", [False, True])
def test_a_token_without_a_row_in_the_embedding_is_named(tmp_path, is_nested):
    rows = len(made_up(tmp_path).tokenizer.published)
    config = {"text_config": {"vocab_size": rows}} if is_nested else {"vocab_size": rows}
    (tmp_path / "config.json").write_text(json.dumps(config))
    source = Source(write_rows(tmp_path / "rows.jsonl", [turns("Q", "1")]))
    assert list(Encoder(made_up(tmp_path, plain=["<new>"]), 99).encode(source))
    chat = made_up(tmp_path, "<new>" + CHATML, plain=["<new>"])
    for reading in (Encoder(chat, 99).encode(source), read_prompts(chat, source, Framing(), None)):
        with pytest.raises(UserError, match=f"'<new>' has the id {rows}, .* only {rows} rows"):
            list(reading)


def test_a_sample_past_the_table_of_positions_is_too_long(tmp_path):
    (tmp_path / "config.json").write_text('{"model_type": "gpt2", "n_positions": 96}')
    chat = made_up(tmp_path)
    path = write_rows(tmp_path / "rows.jsonl", [turns("Q", "A"), turns("Q", "B" * 200)])

    def lengths(too_long):
        return [len(each.tokens) for each in Encoder(chat, 2048, too_long).encode(Source(path))]

    with pytest.raises(UserError, match=r"1 of 2 rows are too long.*the model's 96 positions"):
        lengths(None)
    assert len(lengths("drop")) == 1 and lengths("truncate")[1] == 96


@pytest.mark.parametrize(
    "family",
    [
        *("gpt2", "gpt_bigcode", "gpt_neo", "gptj", "codegen", "opt", "biogpt", "ctrl", "mpt"),
        *("openai-gpt", "xglm", "gpt_neox", "llama", "bloom", "falcon", "phi"),
    ],
)
def test_only_models_that_fail_past_their_positions_are_held_to_them(tmp_path, family):
    shape = {"hidden_size": 32, "num_attention_heads": 4, "num_hidden_layers": 1, "vocab_size": 9}
    shape |= {"intermediate_size": 8, "ffn_dim": 8, "dff": 8, "rotary_dim": 4, "pad_token_id": 0}
    shape |= {
        "max_position_embeddings": 16,
        "max_seq_len": 16,
        "attention_types": [[["global"], 1]],
    }
    config = AutoConfig.for_model(family, **shape)
    config.save_pretrained(tmp_path)
    model = AutoModelForCausalLM.from_config(config)
    model(torch.ones(1, 16, dtype=torch.long))
    try:
        model(torch.ones(1, 17, dtype=torch.long))
        limit = None
    except (IndexError, RuntimeError):
        limit = 16
    made_up(tmp_path)
    assert Tokenizer(tmp_path).table_of_positions() == limit
