"""Refuse a secret in a config, which is copied into results, logs, job scripts and reports."""

import itertools
import re
from collections.abc import Iterator
from typing import Any

from snaketune.config.origins import KeyPath, Origin, dotted
from snaketune.errors import UserError

_NAME = (
    r"[\w-]*(?:secret|passw(?:or)?d|passphrase|webhook)(?![\w-]*(?:path|file|dir|stdin)\b)[\w-]*"
    r"|[\w-]*(?:token|apikey)|(?:\w[\w-]*[-_])?(?:pass|pwd|pat|key|auth|credentials?|login)"
)
# A variable, a command's output, a file or a switch gives nothing away.
_LITERAL = r"""["']?(?![$`~<-]|\.?/(?![\w+/]{39}(?!\S))|(?:true|false|yes|off)\b)[^\s"']{3}"""
_TOKEN = re.compile(
    r"\b(?:hf_|gh[pousr]_|github_pat_|glpat-|sk-(?:proj-)?|nvapi-|pypi-|AKIA)[A-Za-z0-9]{16}"
    r"|PRIVATE KEY-----"
)
_IN_A_URL = re.compile(
    r"://[^\s/@:]*:(?![\"']?[$`])[^\s/]+@|https?://(?![$`])[^\s/@:]{16,}@"
    rf"|://\S+[?&](?i:{_NAME}|sig|\S*signature)={_LITERAL}"
)
_IN_A_COMMAND = re.compile(
    rf"(?<![\w-])(?:(?:--)?(?:{_NAME})(?:_\d+)?=|(?:--|set\s+)(?:{_NAME})\s+){_LITERAL}"
    rf"|\b(?:authorization|{_NAME}):\s*+(?:(?:bearer|basic|token)\s++)?+{_LITERAL}"
    rf"|\s(?:-u|--user\s)\s*[^\s:]+:{_LITERAL}|\blogin\s+(?:.*\s)?-p\s+{_LITERAL}"
    rf"|\blogin\s+[0-9a-f]{{32}}|\becho\s+{_LITERAL}.*--password-stdin",
    re.IGNORECASE,
)
_RANDOM = re.compile(r"\w*(?<!NAME)(?<!_ID)=(?=.*[a-z])(?=.*[A-Z])(?=.*\d)[A-Za-z0-9+]{24,}=*")
_SAFE_WAYS = {
    "args": "Keep it out of the build: export PIP_INDEX_URL or a proxy in your shell, or build the "
    "image yourself and name its .sqsh file.",
    "image": "Export a registry's login as SNAKETUNE_REGISTRY_LOGIN.",
    "server": "A server that snaketune starts gets its own key, and inherits what you export in "
    "your shell. For one that you run, export SNAKETUNE_API_KEY.",
}
_EXPORT_IT = (
    "Export it in the shell that runs snakemake, since jobs inherit it. A `setup` line may use "
    "that $VARIABLE, or read a file that only you can."
)


def refuse_secrets(values: Any, origins: dict[KeyPath, Origin]) -> None:
    """Before any other check, whose message might quote the value."""
    for path in _secrets(values, ()):
        words = dotted(path).split(".")
        way = next((way for word, way in _SAFE_WAYS.items() if word in words), _EXPORT_IT)
        raise UserError(
            f"{origins.get(path, '--config')}: '{dotted(path)}' seems to hold a secret, and a "
            f"config is saved and shown. {way}"
        )


def _secrets(value: Any, path: KeyPath) -> Iterator[KeyPath]:
    words = dotted(path).split(".")
    is_run = not {"cluster", "server"}.isdisjoint(words)
    if isinstance(value, dict):
        for key, item in value.items():
            yield from _secrets(item, (*path, key))
    elif isinstance(value, list):
        for index, item in enumerate(value):
            yield from _secrets(item, (*path, index))
        # A flag and its value are two items.
        for index, pair in enumerate(itertools.pairwise(value), 1):
            if is_run and _IN_A_COMMAND.search("{} {}".format(*pair)):
                yield (*path, index)
    elif value is not None:
        text = str(value)
        is_variable = words[-2:-1] in (["environment"], ["args"])
        # No shell reads a variable's value, so a `$` there is part of it.
        command = f"{words[-1]}={text.replace('$', 'S')}" if is_variable else text
        in_command = is_run and (_RANDOM.fullmatch(command) or _IN_A_COMMAND.search(command))
        is_prompt = words[-1] in ("system", "instruction")
        if in_command or _TOKEN.search(text) or (_IN_A_URL.search(text) and not is_prompt):
            yield path
