"""Where a reply's thinking ends, by the markers of each model family."""

import re

from snaketune.data.messages import THINK_CLOSE, THINK_OPEN

_MARKERS = {
    THINK_OPEN: THINK_CLOSE,
    "[THINK]": "[/THINK]",
    "<thinking>": "</thinking>",
    "<thought>": "</thought>",
    "<seed:think>": "</seed:think>",
    "<mm:think>": "</mm:think>",
    "<think:opensource>": "</think:opensource>",
    "◁think▷": "◁/think▷",
    "<|begin_of_thought|>": "<|end_of_thought|>",
    "<|START_THINKING|>": "<|END_THINKING|>",
    "<|channel>thought": "<channel|>",
    "<|channel|>analysis<|message|>": "<|channel|>final<|message|>",
}
# Decoded without its special tokens, a gpt-oss reply keeps only the names of its channels.
_OPENS = re.compile(
    "|".join(map(re.escape, _MARKERS))
    + r"|<\|channel\|>(?:analysis|commentary)|\A(?:assistant)?analysis(?=[A-Z\d])"
)
_CLOSES = re.compile("|".join(map(re.escape, _MARKERS.values())) + "|assistantfinal")
_SPECIAL_TOKEN = re.compile(r"<[|｜][\w▁]+[|｜]>|</s>|<end_of_turn>")


def opens_thinking(prompt: str) -> bool:
    return prompt.rstrip().endswith(tuple(_MARKERS))


def past_thinking(reply: str, prompt_opens_thinking: bool = False) -> str | None:
    """As `after_thinking`, with the special tokens. gpt-oss calls a tool with no final channel."""
    *thoughts, said = _CLOSES.split(reply)
    is_open = any(mark in said for mark in _MARKERS) and "to=" not in said
    return None if is_open or (prompt_opens_thinking and not thoughts) else said


def after_thinking(reply: str, prompt_opens_thinking: bool = False) -> str | None:
    """What a reply says once it has finished thinking, or None if it never does."""
    *thoughts, said = _CLOSES.split(reply)
    if _OPENS.search(said) or (prompt_opens_thinking and not thoughts):
        return None
    return _SPECIAL_TOKEN.sub(" ", said)
