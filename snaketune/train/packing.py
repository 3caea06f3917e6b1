"""Divide a step's samples among ranks, and pack each rank's share into forward passes."""

import heapq
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import torch

from snaketune.data.samples import Samples


@dataclass(frozen=True)
class Pass:
    """Samples laid end to end in one row, without padding."""

    tokens: torch.Tensor
    positions: torch.Tensor
    """They restart at 0 with each sample."""
    lengths: tuple[int, ...]
    bounds: torch.Tensor
    """Where each sample starts, and where the last one ends."""
    longest: int
    """Of the whole data set, so that it changes no compiled graph."""
    predictors: torch.Tensor
    """The places whose next token carries loss."""
    targets: torch.Tensor

    def to(self, device: torch.device) -> "Pass":
        tensors = {name: x for name, x in vars(self).items() if isinstance(x, torch.Tensor)}
        moved: dict[str, Any] = {name: x.to(device) for name, x in tensors.items()}
        return replace(self, **moved)


def pack(
    samples: Samples,
    chosen: Sequence[int],
    tokens_per_pass: int,
    rank: int = 0,
    ranks: int = 1,
    least_passes: int = 1,
) -> list[Pass]:
    """One rank's passes. Every rank gets as many, since each pass holds collectives."""
    lengths = {index: int(samples.lengths[index]) for index in chosen}
    shares = [_fill(share, lengths, tokens_per_pass) for share in _balance(lengths, ranks)]
    count = max(least_passes, *map(len, shares))
    groups = shares[rank] + [[]] * (count - len(shares[rank]))
    longest = max(2, int(samples.lengths.max()))
    return [_join(samples, group, longest) for group in groups]


def default_tokens_per_pass(device: torch.device) -> int:
    return 512 if device.type == "cpu" else 4096


def _balance(lengths: dict[int, int], ranks: int) -> list[list[int]]:
    """Longest first, each to the rank that has the fewest tokens so far."""
    shares: list[list[int]] = [[] for _ in range(ranks)]
    loads = [(0, rank) for rank in range(ranks)]
    for index in sorted(lengths, key=lambda index: -lengths[index]):
        load, rank = loads[0]
        shares[rank].append(index)
        heapq.heapreplace(loads, (load + lengths[index], rank))
    return shares


def _fill(share: list[int], lengths: dict[int, int], capacity: int) -> list[list[int]]:
    """Each sample goes into the first pass with room. One longer than a pass goes alone."""
    groups: list[list[int]] = []
    room: list[int] = []
    for index in share:
        place = next((at for at, free in enumerate(room) if free >= lengths[index]), len(room))
        if place == len(room):
            groups.append([])
            room.append(capacity)
        groups[place].append(index)
        room[place] -= lengths[index]
    # In a nearly empty last pass the GPU would wait for Python, so it shares with the one before.
    if len(groups) > 1 and room[-1] > capacity / 2:
        halves = _balance({index: lengths[index] for index in groups[-2] + groups[-1]}, 2)
        if all(sum(lengths[index] for index in half) <= capacity for half in halves):
            groups[-2:] = halves
    return groups


def _join(samples: Samples, group: list[int], longest: int) -> Pass:
    # An idle rank runs two tokens that carry no loss.
    rows = [samples[index] for index in group] or [(np.zeros(2, np.int64), np.zeros(2, np.bool_))]
    tokens = np.concatenate([tokens for tokens, _ in rows])
    # A sample's first token is never trained, so no prediction crosses into the next sample.
    trained = np.flatnonzero(np.concatenate([trained for _, trained in rows]))
    lengths = tuple(len(tokens) for tokens, _ in rows)
    return Pass(
        tokens=torch.from_numpy(tokens)[None],
        positions=torch.from_numpy(np.concatenate([np.arange(length) for length in lengths]))[None],
        lengths=lengths,
        bounds=torch.from_numpy(np.cumsum([0, *lengths], dtype=np.int32)),
        longest=longest,
        predictors=torch.from_numpy(trained - 1),
        targets=torch.from_numpy(tokens[trained]),
    )
