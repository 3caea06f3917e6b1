"""The problems step: prompts with checked gold answers, before any model runs."""

import re
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from snaketune.data.chat import ChatFormat
from snaketune.data.prompts import read_prompts
from snaketune.data.source import Source
from snaketune.evaluate.answers import gold_answer
from snaketune.evaluate.capped import run_capped
from snaketune.evaluate.judge import is_parsable
from snaketune.evaluate.records import Problem, ProblemSet

_SECONDS_TO_PARSE = 10
_DECIMAL_COMMA = re.compile(r"[\d.]+,\d\d?|0,\d+")


def build_problems(
    chat: ChatFormat, path: Path, settings: Mapping[str, Any], workers: int = 1
) -> ProblemSet:
    source = Source(path, settings["source"])
    prompts = list(read_prompts(chat, source, settings["instruction"]))
    golds = [gold_answer(each.question.answer, each.question.solution) for each in prompts]
    distinct = sorted({gold for gold in golds if gold})
    calls = [(gold,) for gold in distinct]
    verdicts = run_capped(is_parsable, calls, "check gold", workers, _SECONDS_TO_PARSE)
    parsable = dict(zip(distinct, verdicts, strict=True))
    problems, seen = [], set()
    for prompt, gold in zip(prompts, golds, strict=True):
        if gold is None or parsable[gold] is None:
            typed = prompt.question.answer or prompt.question.solution
            source.drop(prompt.row, "no_gold", f"no final answer in {typed[-60:]!r}")
            continue
        if not parsable[gold]:
            source.note(prompt.row, "gold_compared_as_text", repr(gold[:60]))
        if _DECIMAL_COMMA.fullmatch(gold):
            source.note(prompt.row, "gold_read_as_two_numbers", f"{gold!r}; decimals take a point")
        if prompt.text in seen:
            source.note(prompt.row, "duplicate")
        seen.add(prompt.text)
        question = prompt.question.messages[-1].content
        problems.append(
            Problem(source.label(prompt.row), question, gold, prompt.text, prompt.tokens)
        )
    source.refuse_losing_most("bad_row", "Mend them, or check the set's columns.")
    source.refuse_losing_most(
        "no_gold", "Give an 'answer' column, or end each solution in #### or \\boxed{}."
    )
    source.log_findings()
    tokenizer = chat.tokenizer
    return ProblemSet(
        problems,
        chat.stop_tokens(),
        chat.stop_text(),
        chat.opens_thinking,
        tokenizer.published.bos_token,
        tokenizer.context_length(),
        source.summary(),
    )
