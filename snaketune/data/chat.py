"""A conversation as the model's text, cut into pieces that are trained or not.

The chat template never sees a reply. It is given a marker in its place and so supplies only the
text around it. That works without `{% generation %}` blocks, and no template can delete reasoning.
"""

import re
from collections.abc import Mapping, Sequence
from dataclasses import replace
from datetime import date
from typing import Any, NamedTuple

from jinja2 import TemplateError

from snaketune.data.messages import THINK_CLOSE, THINK_OPEN, Message
from snaketune.data.row import BadRow
from snaketune.data.shapes import Sample
from snaketune.data.tokenizer import Tokenizer
from snaketune.data.typed_tokens import BREAK, escaped
from snaketune.errors import UserError

# Unicode's noncharacters, which are set aside for such use.
_REPLY, _REASONING, _SYSTEM = "\ufdd0", "\ufdd1", "\ufdd2"
_QUESTION = {"role": "user", "content": "Question"}
_TODAY = re.compile(r"""strftime_now\(\s*(["'])(.*?)\1\s*\)""")
_PLAIN_TEMPLATE = (
    "{% for m in messages %}{{ m.role | capitalize }}: {{ m.content }}"
    "{{ eos_token if m.role == 'assistant' else '' }}{{ '\\n\\n' }}{% endfor %}"
    "{% if add_generation_prompt %}Assistant:{% endif %}"
)


class Piece(NamedTuple):
    text: str
    trained: bool


class ChatFormat:
    def __init__(
        self,
        tokenizer: Tokenizer,
        system: str | None = None,
        variables: Mapping[str, Any] | None = None,
    ) -> None:
        self.tokenizer = tokenizer
        self._system = system
        self.has_template = bool(tokenizer.published.chat_template)
        self._template = _dateless_template(tokenizer) if self.has_template else _PLAIN_TEMPLATE
        self._bos: str = tokenizer.published.bos_token if tokenizer.adds_bos() else ""
        ends = [text for token in tokenizer.end_tokens() if (text := tokenizer.decode([token]))]
        if not ends:
            raise UserError(
                f"The model in {tokenizer.folder} names no end token. Set eos_token in its "
                "tokenizer_config.json."
            )
        self._eos = ends[0]
        self._variables = {"eos_token": self._eos} | dict(variables or {})
        self._special = _any_of(self._special_tokens())
        try:
            self._learn_template(_any_of(ends))
            self._learn_control_tokens(ends)
        except BadRow as error:
            raise UserError(f"The model in {tokenizer.folder} cannot be used: {error}.") from None

    def pieces(self, sample: Sample) -> list[Piece]:
        if not sample.messages:
            text = sample.text.removeprefix(self._bos).removesuffix(self._eos)
            return [Piece(self._bos + text + self._eos, True)]
        return self._conversation(sample.messages)

    def prompt(self, messages: Sequence[Message]) -> list[str]:
        """The pieces that precede the reply to `messages`, just as they do in training."""
        pieces = self._conversation([*messages, Message("assistant", "")])
        return [piece.text for piece in pieces[:-1]]

    def trained_ends(self) -> list[int]:
        """The tokens that end a reply and a plain text."""
        ends = self.tokenizer.encode([self._end, self._eos])
        return list(dict.fromkeys(tokens[-1] for tokens in ends))

    def stop_tokens(self) -> list[int]:
        return sorted({*self.tokenizer.end_tokens(), self.trained_ends()[0]})

    def stop_text(self) -> str | None:
        """A model that knows no chat does not end its reply, but makes up the next question."""
        return None if self.has_template else "\nUser:"

    def _conversation(self, messages: Sequence[Message]) -> list[Piece]:
        pieces: list[Piece] = []
        shown: list[dict[str, str]] = []
        for message in map(self._as_text, self._with_system(messages)):
            if message.role != "assistant":
                shown.append({"role": message.role, "content": message.content})
                continue
            prompt = self._render(shown, True).rpartition(_REPLY)[2]
            if pieces:
                prompt = self._close_reply(pieces, prompt)
            pieces += [Piece(prompt, False), Piece(self._reply(message), message.trained)]
            shown.append({"role": "assistant", "content": _REPLY})
        pieces[-1] = Piece(pieces[-1].text + self._end, pieces[-1].trained)
        return pieces

    def _as_text(self, message: Message) -> Message:
        """A message cannot end its turn, or start another."""
        content, reasoning, control = message.content, message.reasoning, self._control
        for mark in (_REPLY, BREAK):
            if mark in content or mark in reasoning:
                raise BadRow(f"it holds the noncharacter U+{ord(mark):X}")
        if self._special.match(content) and content.rstrip().endswith(self._reply_opening):
            raise BadRow(
                "a message is a prompt that the chat template has rendered already. Give the plain "
                "messages, or put prompt and reply together in a `text` column"
            )
        if message.role == "assistant":
            # Some sets end each reply in the token that we add.
            content, control = self._typed_end.sub("", content), self._control_in_replies
        return replace(
            message, content=escaped(content, control), reasoning=escaped(reasoning, control)
        )

    def _close_reply(self, pieces: list[Piece], following: str) -> str:
        """Move the end token from the text that follows a reply to the reply itself."""
        special = self._special.match(following)
        end = self._end if following.startswith(self._end) else special[0] if special else ""
        pieces[-1] = Piece(pieces[-1].text + end, pieces[-1].trained)
        return following[len(end) :]

    def _reply(self, message: Message) -> str:
        content = message.content.strip() if self._trims else message.content
        if message.reasoning and self._closes_thinking:
            raise BadRow(
                "it has reasoning, but the chat template's prompt closes the thinking block. Turn "
                "thinking on with data.template_variables, such as {thinking: true}"
            )
        if message.reasoning or self.opens_thinking:
            return f"{self._before_reasoning}{message.reasoning}{self._after_reasoning}{content}"
        return self._lead + content

    def _with_system(self, messages: Sequence[Message]) -> Sequence[Message]:
        if self._system and messages[0].role != "system":
            messages = [Message("system", self._system), *messages]
        if messages[0].role == "system" and not self._takes_system:
            system, first, *rest = messages
            return [Message(first.role, f"{system.content}\n\n{first.content}"), *rest]
        return messages

    def _learn_template(self, ends: re.Pattern[str]) -> None:
        """Find out, from made-up conversations, what the template puts around a reply."""
        prompt = self._render([_QUESTION], True)

        def around(**reply: str) -> tuple[str, str]:
            text = self._render([_QUESTION, {"role": "assistant", **reply}], False)
            before, found, after = text.partition(_REPLY)
            if not found or _QUESTION["content"] not in prompt:
                raise BadRow("its chat template does not print the messages that it is given")
            return before[len(prompt) :] if before.startswith(prompt) else "", after

        self._lead, after = around(content=_REPLY)
        end = ends.search(after) or self._special.search(after)
        self._end = after[: end.end()] if end else self._eos
        self._trims = around(content=f"{_REPLY} ")[1] == after
        self.opens_thinking = prompt.rstrip().endswith(THINK_OPEN)
        self._closes_thinking = prompt.rstrip().endswith(THINK_CLOSE)
        # A template that knows of reasoning shows its own frame. Others get DeepSeek's.
        frame = around(content=_REPLY, reasoning_content=_REASONING, thinking=_REASONING)[0]
        self._before_reasoning, is_known, self._after_reasoning = frame.partition(_REASONING)
        if not is_known:
            lead = "" if THINK_CLOSE in self._lead else self._lead
            self._before_reasoning = "" if self.opens_thinking else f"{lead}{THINK_OPEN}\n"
            self._after_reasoning = f"\n{THINK_CLOSE}\n\n"
        try:
            system = {"role": "system", "content": _SYSTEM}
            self._takes_system = _SYSTEM in self._render([system, _QUESTION], True)
        except BadRow:
            self._takes_system = False

    def _learn_control_tokens(self, ends: list[str]) -> None:
        reply = {"role": "assistant", "content": _REPLY}
        system = [{"role": "system", "content": _SYSTEM}] * self._takes_system
        plain = self._render([*system, _QUESTION, reply, _QUESTION], True)
        self._reply_opening = plain.rpartition(_QUESTION["content"])[2].rstrip() or _REPLY
        of_turns = {*self._special.findall(plain), *ends}
        added = self.tokenizer.published.added_tokens_decoder.values()
        marked = {token.content for token in added if token.special} & {*self._special_tokens()}
        self._control = _any_of([*of_turns | marked])
        # What the template writes for a tool call is the model's to say.
        unknown = {token for token in marked if token not in self._template}
        self._control_in_replies = _any_of([*of_turns | unknown])
        self._typed_end = re.compile(rf"(?:{_any_of([self._end, *ends]).pattern})\s*\Z")

    def _render(self, messages: list[dict[str, str]], add_generation_prompt: bool) -> str:
        try:
            text = self.tokenizer.published.apply_chat_template(
                messages,
                tokenize=False,
                add_generation_prompt=add_generation_prompt,
                chat_template=self._template,
                **self._variables,
            )
        except (TemplateError, TypeError, ValueError) as error:
            raise BadRow(f"the chat template refuses the conversation: {error}") from None
        # A template writes its own BOS, and the tokenizer is never asked to add one.
        return text if self.has_template else self._bos + text

    def _special_tokens(self) -> list[str]:
        """Those marked special, and added ones that the template writes, such as `<｜User｜>`."""
        return [
            token.content
            for token in self.tokenizer.published.added_tokens_decoder.values()
            if (token.special or token.content in self._template)
            and token.content.strip() not in ("", THINK_OPEN, THINK_CLOSE)
        ] or [self._eos]


def _dateless_template(tokenizer: Tokenizer) -> str:
    """Some templates print today's date, which would change the samples overnight."""
    try:
        template = tokenizer.published.get_chat_template()
    except ValueError:
        raise UserError(
            f"The model in {tokenizer.folder} has named chat templates, and none is the default. "
            "Save the one to use as its chat_template.jinja."
        ) from None
    return _TODAY.sub(lambda call: repr(date(2025, 1, 1).strftime(call[2])), template)


def _any_of(texts: list[str]) -> re.Pattern[str]:
    return re.compile("|".join(map(re.escape, sorted(texts, key=len, reverse=True))))
