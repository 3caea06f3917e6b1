"""Calls and results as a chat template wants to be given them, which made-up calls find out."""

import json
import re
from itertools import product
from typing import Any, NamedTuple

from snaketune.data.messages import Message
from snaketune.data.row import BadRow
from snaketune.data.template import QUESTION, REPLY, STAND_IN, TOOL_NAME, Template, Turn, any_of
from snaketune.data.tool_calls import Call
from snaketune.data.typed_tokens import escaped

_LAST_TAG = re.compile(r"(?:[<\[][^<\[]*|\S)\Z")


class _Spelling(NamedTuple):
    has_name_in_id: bool
    has_json_arguments: bool
    has_empty_content: bool


class ToolTurns:
    def __init__(self, template: Template) -> None:
        self._template = template
        self.prints_tools = TOOL_NAME in template.render([QUESTION], True)
        self._fault = "the chat template leaves out tool calls"
        spellings = [_Spelling(*each) for each in product((False, True), repeat=3)]
        printed = {each: text for each in spellings if (text := self._printed(each, calls=1))}

        def oddness(spelling: _Spelling) -> tuple[Any, ...]:
            # Given no content, some templates forget the end token. Given "", some print it.
            before, _, after = printed[spelling].partition("value_0")
            return spelling[:2], -len(after), len(before)

        self._spelling = min(printed, key=oddness, default=spellings[0])
        self._most_calls = bool(printed) + bool(self._printed(self._spelling, calls=2))
        self.call_end = self._learn_call_end() if printed else template.end
        """What the model writes to hand a call over."""
        closing = template.render([QUESTION, STAND_IN, QUESTION], True).partition(REPLY)[2]
        earlier_end = template.special.match(closing)
        others = [template.end.strip(), *template.ends, *([earlier_end[0]] if earlier_end else [])]
        self.call_ends = any_of([self.call_end, *others])

    def hands_over_in_a_token(self) -> bool:
        """Whether `call_end` is one control token, which no call of the same reply can follow."""
        before, _, after = (self._printed(self._spelling, calls=2) or "").partition("value_1")
        is_last = not after or self.call_end not in before
        return is_last and bool(self._template.control.fullmatch(self.call_end))

    def check(self, messages: list[Message], has_tools: bool) -> None:
        for message in messages:
            if message.calls and not self._most_calls:
                raise BadRow(f"{self._fault}. Write the calls into the replies' content")
            if len(message.calls) > 1 and self._most_calls == 1:
                raise BadRow(
                    f"a reply has {len(message.calls)} tool calls, and the chat template takes "
                    "one at a time"
                )
        if has_tools and not self.prints_tools:
            raise BadRow(
                "the chat template leaves out the tools. Describe them in the system prompt, and "
                "set ignore: [tools] on this source"
            )

    def turns(self, messages: list[Message], spelling: _Spelling | None = None) -> list[Turn]:
        """A result that names no call answers the next unanswered one."""
        spelling = spelling or self._spelling
        turns: list[Turn] = []
        waiting: list[tuple[Call, Turn]] = []
        count = 0
        for message in messages:
            turn: Turn = {"role": message.role, "content": message.content}
            if message.calls:
                calls = [self._spelled(c, n, spelling) for n, c in enumerate(message.calls, count)]
                waiting, count = list(zip(message.calls, calls, strict=True)), count + len(calls)
                turn["tool_calls"] = calls
                if not message.content.strip():
                    turn["content"] = "" if spelling.has_empty_content else None
            if message.role == "tool" and waiting:
                named = message.answers or None
                misfits = [(call.id != named, call.name != named) for call, _ in waiting]
                _, call = waiting.pop(misfits.index(min(misfits))) if waiting[1:] else waiting[0]
                turn |= {"tool_call_id": call["id"], "name": call["function"]["name"]}
            turns.append(turn)
        return turns

    def _spelled(self, call: Call, number: int, spelling: _Spelling) -> Turn:
        typed = [call.name, call.arguments, call.id]
        name, arguments, call_id = escaped(typed, self._template.control)
        if spelling.has_json_arguments:
            arguments = json.dumps(arguments, ensure_ascii=False)
        # Kimi's templates print the id for the name, and Mistral's want nine letters or digits.
        if spelling.has_name_in_id and name not in call_id:
            call_id = f"functions.{name}:{number}"
        function = {"name": name, "arguments": arguments}
        return {"id": call_id or f"call{number:05}", "type": "function", "function": function}

    def _made_up(self, spelling: _Spelling, calls: int) -> list[Turn]:
        made = tuple(Call(TOOL_NAME, {"x": f"value_{number}"}) for number in range(calls))
        asked, called = Message("user", REPLY), Message("assistant", "", calls=made)
        return self.turns([asked, called, *[Message("tool", "Result")] * calls], spelling)

    def _printed(self, spelling: _Spelling, calls: int) -> str | None:
        """Made-up calls and their results as text, unless the template garbles them."""
        try:
            text = self._template.render(self._made_up(spelling, calls), True).partition(REPLY)[2]
        except BadRow as error:
            if calls == 1 and spelling.has_empty_content:
                self._fault = str(error).rstrip(".")
            return None
        # Python's own notation shows that the template expected text.
        is_garbled = "None" in text or "{'x'" in text or '\\"x' in text
        values = [f"value_{number}" for number in range(calls)]
        is_whole = all(value in text for value in values)
        return (
            text if is_whole and TOOL_NAME in text.split("Result")[0] and not is_garbled else None
        )

    def _learn_call_end(self) -> str:
        template, turns = self._template, self._made_up(self._spelling, calls=1)
        tail = template.render(turns[:2], False).rpartition("value_0")[2].rstrip()
        if template.ends_replies:
            end = any_of([template.end, *template.ends]).search(tail) or _LAST_TAG.search(tail)
        else:
            # Then a call ends in the token that starts its result.
            following = template.render(turns, False).rpartition("value_0")[2].removeprefix(tail)
            end = template.special.match(following.lstrip()) or _LAST_TAG.search(tail)
        return end[0] if end else template.end
