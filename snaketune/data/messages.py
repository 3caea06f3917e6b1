"""A conversation, from the forms that lists of messages take."""

import json
from dataclasses import dataclass
from typing import Any

from snaketune.data.cells import is_empty, text_of
from snaketune.data.row import BadRow

THINK_OPEN, THINK_CLOSE = "<think>", "</think>"

_ROLES = {
    **dict.fromkeys(("system", "developer"), "system"),
    **dict.fromkeys(("user", "human", "prompter"), "user"),
    **dict.fromkeys(("assistant", "gpt", "chatgpt", "bot", "model"), "assistant"),
    **dict.fromkeys(("tool", "observation"), "tool"),
}


@dataclass(frozen=True)
class Message:
    role: str
    content: str
    reasoning: str = ""
    trained: bool = False


def reply(content: str, reasoning: str = "", trained: bool = True) -> Message:
    """An assistant's message, with a leading `<think>` block moved out of its content."""
    is_opened = content.lstrip().startswith(THINK_OPEN)
    thinking, closed, rest = content.partition(THINK_CLOSE)
    if is_opened and not closed:
        raise BadRow(f"the reply opens {THINK_OPEN} and never closes it, so it has no answer")
    # Where the prompt opens the block, a model's own replies hold only its end.
    if closed and (is_opened or THINK_OPEN not in thinking):
        thinking = thinking.lstrip().removeprefix(THINK_OPEN)
        if thinking.strip() and reasoning.strip() not in ("", thinking.strip()):
            raise BadRow(f"the reply has both a {THINK_OPEN} block and other reasoning. Keep one")
        content, reasoning = rest.lstrip(), reasoning or thinking
    if trained and not content.strip():
        raise BadRow("the reply is empty")
    reasoning = reasoning.strip().removeprefix(THINK_OPEN).removesuffix(THINK_CLOSE)
    return Message("assistant", content, reasoning.strip(), trained)


def is_message_list(value: Any) -> bool:
    if not (isinstance(value, list) and value and isinstance(value[0], dict)):
        return False
    return any(key.lower() in ("role", "from") for key in value[0])


def read_messages(value: Any, column: str) -> list[Message]:
    if isinstance(value, str):
        # A table holds a conversation as JSON in one cell.
        try:
            value = json.loads(value, parse_int=str, parse_float=str)
        except (ValueError, RecursionError) as error:
            raise BadRow(
                f"'{column}' holds text that is no JSON list of messages ({error})"
            ) from None
    if not isinstance(value, list) or not all(isinstance(each, dict) for each in value):
        raise BadRow(f"'{column}' must be a list of objects with 'role' and 'content'")
    return [_message(each, number) for number, each in enumerate(value, 1)]


def _message(typed: dict[str, Any], number: int) -> Message:
    fields = {key.lower(): value for key, value in typed.items() if not is_empty(value)}

    def field(*names: str) -> str:
        name = next((name for name in names if name in fields), names[0])
        return text_of(fields.get(name), f"{name} of message {number}")

    typed_role = field("role", "from")
    role = _ROLES.get(typed_role.strip().lower())
    if not role:
        raise BadRow(
            f"message {number} has the role {typed_role[:40]!r}. Use system, user or assistant"
        )
    if "tool_calls" in fields or "function_call" in fields:
        raise BadRow(f"message {number} has structured tool calls. Write them into its content")
    content = field("content", "value")
    if role == "assistant":
        reasoning = field("reasoning_content", "reasoning", "thinking")
        return reply(content, reasoning, trained=fields.get("weight") not in (0, "0", "0.0"))
    if role == "user" and not content:
        raise BadRow(f"message {number} is empty")
    return Message(role, content)
