"""The examples step: held-out samples as prompts, for replies that a person compares."""

from itertools import groupby, islice
from pathlib import Path

from snaketune.data.chat import ChatFormat
from snaketune.data.pieces import Piece
from snaketune.data.samples import Samples
from snaketune.data.transcript import Transcriber
from snaketune.evaluate.records import Problem, ProblemSet
from snaketune.files import read_json


def build_examples(chat: ChatFormat, prepared: Path, count: int) -> ProblemSet:
    """Each prompt leads up to its sample's last reply, which stands in the gold answer's place."""
    samples, transcriber = Samples(prepared / "validation"), Transcriber(chat)
    is_held_out = read_json(prepared / "summary.json").get("validation_is_held_out", True)
    context = chat.tokenizer.context_length()
    every = (_example(chat, transcriber, samples, n) for n in range(len(samples) * is_held_out))
    fitting = (each for each in every if not context or len(each.tokens) < context)
    return ProblemSet.under(chat, list(islice(fitting, count)), {})


def _example(chat: ChatFormat, transcriber: Transcriber, samples: Samples, index: int) -> Problem:
    tokens, trained = (each.tolist() for each in samples[index])
    pairs = groupby(zip(tokens, trained, strict=True), lambda pair: pair[1])
    runs = [([token for token, _ in run], is_trained) for is_trained, run in pairs]
    *before, (reply, _) = runs if runs[-1][1] else runs[:-1]
    decode, prompt = chat.tokenizer.decode, [token for run, _ in before for token in run]
    question = transcriber.conversation([Piece(decode(run), flag) for run, flag in before])
    if len(prompt) == 1:
        # Plain text has no prompt, so its first half serves as one.
        prompt, reply = tokens[: (len(tokens) + 1) // 2], tokens[(len(tokens) + 1) // 2 :]
        question = decode(prompt, skip_special_tokens=True)
    gold = transcriber.reply(decode(reply))
    return Problem(f"held-out sample {index + 1}", question, gold, decode(prompt), prompt)
