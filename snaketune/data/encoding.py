"""From a source's rows to tokens with a loss mask, a batch at a time."""

from collections.abc import Iterator
from dataclasses import dataclass
from itertools import chain
from typing import Any

import numpy as np
from numpy.typing import NDArray

from snaketune.data.chat import ChatFormat, Piece
from snaketune.data.messages import Message
from snaketune.data.overlap import ProblemIndex
from snaketune.data.row import Row
from snaketune.data.shapes import Sample
from snaketune.data.source import Source

_BATCH_CHARACTERS = 500_000


@dataclass(frozen=True)
class Encoded:
    row: Row
    tokens: NDArray[np.int32]
    trained: NDArray[np.bool_]


class Encoder:
    def __init__(self, chat: ChatFormat, max_length: int | None, truncate: bool = False) -> None:
        self._chat, self._max_length, self._truncate = chat, max_length, truncate
        longest_token = max(map(len, chat.tokenizer.published.get_vocab()))
        # More text than this cannot fit, so it is not worth tokenising.
        self._max_characters = (max_length + 1) * longest_token if max_length else None

    def encode(self, source: Source, problems: ProblemIndex | None = None) -> Iterator[Encoded]:
        """The source's samples, less those that are too long or hold one of `problems`."""

        def render(value: Any) -> tuple[Sample, list[Piece]]:
            sample = source.shapes.sample(value)
            # Each message takes a token at least, and rendering is quadratic in their number.
            fitting = Sample(_first_turns(sample, self._max_length), sample.text)
            return sample, self._clipped(self._chat.pieces(fitting))

        batch: list[tuple[Row, list[Piece]]] = []
        characters = 0
        for row, (sample, pieces) in source.read(render):
            if problems and (found := problems.problems_in(sample)):
                source.drop(row, "overlap", ", ".join(found[0]))
                continue
            if special := self._chat.special_token_in(sample.texts()):
                source.note(row, "special_token", special)
            batch.append((row, pieces))
            characters += sum(len(piece.text) for piece in pieces)
            if characters >= _BATCH_CHARACTERS:
                yield from self._encode_batch(source, batch)
                batch, characters = [], 0
        yield from self._encode_batch(source, batch)
        source.refuse_losing_most("bad_row", "Mend them, or check the source's columns.")
        source.refuse_losing_most("too_long", f"Raise train.max_length, now {self._max_length}.")

    def _encode_batch(
        self, source: Source, batch: list[tuple[Row, list[Piece]]]
    ) -> Iterator[Encoded]:
        texts = [[piece.text for piece in pieces] for _, pieces in batch]
        encoded = self._chat.tokenizer.encode_pieces(texts)
        for (row, pieces), parts in zip(batch, encoded, strict=True):
            tokens = np.fromiter(chain.from_iterable(parts), np.int32)
            trained = np.repeat([piece.trained for piece in pieces], list(map(len, parts)))
            trained[0] = False
            if self._max_length and len(tokens) > self._max_length:
                if not (self._truncate and trained[: self._max_length].any()):
                    source.drop(row, "too_long", f"{len(tokens):,} tokens or more")
                    continue
                source.note(row, "truncated")
            yield Encoded(row, tokens[: self._max_length], trained[: self._max_length])

    def _clipped(self, pieces: list[Piece]) -> list[Piece]:
        if self._max_characters is None:
            return pieces
        clipped, room = [], self._max_characters
        for text, trained in pieces:
            if room > 0:
                clipped.append(Piece(text[:room], trained))
            room -= len(text)
        return clipped


def _first_turns(sample: Sample, max_length: int | None) -> tuple[Message, ...]:
    """The messages up to the first reply that is sure to end past `max_length`."""
    if max_length:
        for index in range(max_length, len(sample.messages)):
            if sample.messages[index].role == "assistant":
                return sample.messages[: index + 1]
    return sample.messages
