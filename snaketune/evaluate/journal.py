"""Replies saved as they come, so that a killed generation job loses little."""

import json
import os
from collections.abc import Iterable
from pathlib import Path

from snaketune.evaluate.records import Reply, as_line


class Journal:
    """Each writer has a file of its own, so no line follows one that a kill cut short."""

    def __init__(self, folder: Path) -> None:
        folder.mkdir(parents=True, exist_ok=True)
        self._path = folder / f"{os.urandom(8).hex()}.jsonl"

    def add(self, replies: Iterable[Reply]) -> None:
        with self._path.open("a", encoding="utf-8") as file:
            file.write("".join(map(as_line, replies)))


def saved_replies(folder: Path) -> dict[tuple[int, int], Reply]:
    """By problem and sample."""
    replies = {}
    for path in sorted(folder.glob("*.jsonl")):
        for line in path.read_bytes().splitlines():
            try:
                reply = Reply(**json.loads(line))
            except (ValueError, TypeError):
                continue  # Cut short. It will be generated again.
            replies[reply.problem, reply.sample] = reply
    return replies
