"""The ways in which a reply asks for code to be run, and is shown the output."""

import re
import textwrap
from collections.abc import Callable, Sequence
from typing import NamedTuple, Protocol

from snaketune.config.code import CodeTool
from snaketune.data.native_calls import NativeCalls
from snaketune.data.row import BadRow
from snaketune.data.tool_calls import Call
from snaketune.evaluate.thinking import past_thinking

_BLOCK = re.compile(r"(?is)```(?:python3?|py)[ \t]*\r?\n(.*?)[ \t]*```")


class CodeRequest(NamedTuple):
    said: str
    """The turn, up to where it hands over."""
    blocks: list[str]
    answer: Callable[[Sequence[str]], str]
    """The text that follows, given each block's output."""


class CodeForm(Protocol):
    stop_text: str | None
    """Spares a server from writing on past the hand-over."""

    def hands_over(self, last: str, whole: Callable[[], str]) -> bool:
        """Whether a turn that has not ended, and whose `last` tokens read so, waits for output."""

    def request(self, said: str, cut_off: bool) -> CodeRequest | None: ...


class FencedBlocks:
    """As in NuminaMath-TIR: a `python` block, and then an `output` block."""

    stop_text: str | None = "\n```output"

    def hands_over(self, last: str, whole: Callable[[], str]) -> bool:
        return "```" in last and bool(_BLOCK.search(whole()))

    def request(self, said: str, cut_off: bool) -> CodeRequest | None:
        if not (found := _BLOCK.search(said)):
            return None
        code = textwrap.dedent(found[1])
        return CodeRequest(said[: found.end()], [code], lambda out: f"\n```output\n{out[0]}\n```\n")


class ToolCalls:
    """The chat template's own calls and results. A call to any other tool ends the reply."""

    stop_text: str | None = None

    def __init__(self, native: NativeCalls, tool: CodeTool) -> None:
        self._native, self._tool = native, tool

    def hands_over(self, last: str, whole: Callable[[], str]) -> bool:
        return False

    def request(self, said: str, cut_off: bool) -> CodeRequest | None:
        try:
            calls = [] if cut_off else self._native.syntax.read(past_thinking(said) or "")
        except BadRow:
            return None
        blocks = [code for call in calls if (code := self._code(call))]
        if not blocks or len(blocks) < len(calls):
            return None
        # The results follow the calls' number and names, and need nothing else of them.
        bare = [Call(call.name, {self._tool.parameter: "code"}) for call in calls]
        return CodeRequest(said, blocks, lambda out: self._native.after(said, bare, out))

    def _code(self, call: Call) -> str | None:
        values = list(call.arguments.values())
        code = values[0] if len(values) == 1 else call.arguments.get(self._tool.parameter)
        return str(code) if call.name == self._tool.name and isinstance(code, str) else None
