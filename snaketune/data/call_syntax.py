"""Read tool calls out of a reply, in the notation that a made-up call shows the template to use."""

import ast
import json
import re
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass
from itertools import pairwise
from typing import Any, Self

from snaketune.data.row import BadRow
from snaketune.data.template import TOOL_NAME
from snaketune.data.tool_calls import Call, read_calls

MADE_UP_CALL = Call(TOOL_NAME, {"key_a": "value_a", "key_b": 71717})
TRIAL_CALL = Call("trial", {"code": 'if a:\n    print("b", {1: [2]})', "list": [1.5, "c"], "n": 2})

_NAME = r"([\w.-]+)"
_TAG = re.compile(r"<[^<>]*>|\[[A-Z_]+\]")
_FROM_LAST_TAG = re.compile(r"(?:<[^<]*|\[[A-Z_]+\][^\[]*)\Z")
_JSON_CONSTANTS = {"true": True, "false": False, "null": None}
# Raw line breaks in a string are common, and harm nothing.
_JSON = json.JSONDecoder(strict=False)


class Untyped(str):
    """An argument in a notation that does not show whether it is a text."""

    def as_value(self) -> Any:
        with suppress(ValueError, SyntaxError, RecursionError):
            return _literal(ast.parse(self.strip(), mode="eval").body)
        return str(self)


@dataclass(frozen=True)
class CallSyntax:
    form: str
    """`object` has name and arguments in one JSON object. In the others the name comes first, and
    the arguments follow as `json`, as in `python`, or each between `tags`."""
    opening: str
    """What stands before the name, or before the object."""
    marks: tuple[str, ...] = ()
    end: str = ""
    """The token that hands the calls over, if the template has one."""

    @classmethod
    def of(cls, written: str) -> Self:
        """From the reply that makes `MADE_UP_CALL`."""
        before, name, rest = written.partition("key_a")[0].rpartition(TOOL_NAME)
        if not name:
            raise BadRow("the chat template does not write a call's name before its arguments")
        if whole := re.search(r'\{\s*"name":\s*"\Z', before):
            return cls("object", "".join(_TAG.findall(before[: whole.start()])[-1:]))
        opening = found[0] if (found := _FROM_LAST_TAG.search(before)) else before
        tail = written[len(before) + len(name) :]
        _, to_text, after_text, to_number, _ = re.split("key_[ab]|value_a|71717", tail)
        if rest == "(":
            return cls("python", opening.removesuffix("["))
        if "{" in rest:
            # Gemma leaves keys bare, and has a token of its own for quotation marks.
            return cls("json", opening.lstrip(), tuple(_TAG.findall(to_text)))
        key_opening, closing = _FROM_LAST_TAG.search(rest), _TAG.search(after_text)
        if not (key_opening and closing):
            raise BadRow("the chat template writes calls in a notation that snaketune cannot read")
        marks = (key_opening[0], to_text, to_number, after_text[: closing.end()])
        return cls("tags", opening, marks)

    def read(self, reply: str) -> list[Call]:
        """Raises `BadRow` for a call that is begun and cannot be read."""
        if self.opening not in reply:
            return []
        readers = {"object": self._objects, "json": self._named_json}
        readers |= {"python": self._python, "tags": self._tagged}
        try:
            calls = list(readers[self.form](reply))
        except (ValueError, SyntaxError, RecursionError) as error:
            raise BadRow(f"a call cannot be read: {error}") from None
        if self.opening and len(calls) < reply.count(self.opening):
            raise BadRow("a call is begun, and cannot be read")
        return calls

    def _objects(self, reply: str) -> Iterator[Call]:
        at = reply.index(self.opening)
        while found := re.compile(r'\{\s*"').search(reply, at):
            value, at = _JSON.raw_decode(reply, found.start())
            if "name" in value:
                yield from read_calls(value, "the call")

    def _named(self, reply: str) -> Iterator[tuple[str, str]]:
        """Each call's name, with the text from there to the next call."""
        starts = list(re.finditer(re.escape(self.opening) + r"\s*" + _NAME, reply))
        for start, following in pairwise([*starts, None]):
            assert start
            yield start[1], reply[start.end() : following and following.start()]

    def _named_json(self, reply: str) -> Iterator[Call]:
        for name, text in self._named(reply):
            for quote in map(re.escape, self.marks):
                parts = rf"{quote}(.*?){quote}|(?<=[{{,])\s*([\w.-]+)(?=:)"
                text = re.sub(parts, lambda m: json.dumps(m[2] or m[1]), text, flags=re.DOTALL)
            yield Call(name, _JSON.raw_decode(text, text.index("{"))[0])

    def _python(self, reply: str) -> Iterator[Call]:
        for part in reply.split(self.opening)[1:]:
            source = part[: part.rindex(")") + 1].strip().removeprefix("[")
            try:
                tree = ast.parse(source)
            except SyntaxError:
                # Some templates leave line breaks in strings as they are.
                tree = ast.parse(source.replace("\n", "\\n"))
            for node in (each for each in ast.walk(tree) if isinstance(each, ast.Call)):
                if node.args:
                    raise ValueError("its arguments have no names")
                arguments = {str(each.arg): _literal(each.value) for each in node.keywords}
                yield Call(ast.unparse(node.func), arguments)

    def _tagged(self, reply: str) -> Iterator[Call]:
        key, to_text, to_other, closing = map(_with_any_spacing, self.marks)
        argument = re.compile(f"{key}{_NAME}(?:{to_text}|{to_other})(.*?){closing}", re.DOTALL)
        for name, text in self._named(reply):
            arguments = {found[1]: Untyped(found[2]) for found in argument.finditer(text)}
            if len(arguments) < text.count(self.marks[0]):
                raise ValueError("an argument is not closed, or is given twice")
            yield Call(name, dict(arguments))


def is_same_call(wanted: Call, made: Call) -> bool:
    return wanted.name == made.name and _is_same(wanted.arguments, made.arguments)


def _is_same(wanted: Any, made: Any) -> bool:
    if isinstance(made, Untyped) and not isinstance(wanted, str):
        made = made.as_value()
    if isinstance(wanted, dict) and isinstance(made, dict):
        # A table gives every row the arguments of all, as nulls.
        return all(_is_same(wanted.get(key), made.get(key)) for key in {*wanted, *made})
    if isinstance(wanted, list) and isinstance(made, list):
        return len(wanted) == len(made) and all(map(_is_same, wanted, made))
    return wanted == made and isinstance(wanted, bool) == isinstance(made, bool)


def _with_any_spacing(mark: str) -> str:
    return "\n?".join(map(re.escape, mark.split("\n")))


def _literal(node: ast.expr) -> Any:
    """A Python literal, in which JSON's constants may stand."""

    class Constants(ast.NodeTransformer):
        def visit_Name(self, name: ast.Name) -> ast.AST:
            return ast.Constant(_JSON_CONSTANTS[name.id]) if name.id in _JSON_CONSTANTS else name

    try:
        return json.loads(json.dumps(ast.literal_eval(Constants().visit(node))))
    except TypeError as error:
        raise ValueError(error) from None
