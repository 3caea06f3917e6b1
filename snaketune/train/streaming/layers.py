"""Keep the layer in use and the next one on the device, and no other.

A tensor that leaves keeps its shape, and only its storage shrinks to nothing. So modules, compiled
graphs and whatever autograd saved all find it again when it is back.
"""

from collections.abc import Callable
from concurrent.futures import Future
from functools import partial
from typing import Any

import torch
from torch import nn

from snaketune.train.streaming.copying import Copier, Source, bytes_of
from snaketune.train.streaming.lockstep import call_before_backward


class LayerStream:
    def __init__(self, device: torch.device) -> None:
        self._copier = Copier(device)
        self._layers: list[list[tuple[torch.Tensor, list[Source]]]] = []
        self._present: dict[int, list[Future[None]]] = {}

    def add(self, block: nn.Module, moving: list[tuple[torch.Tensor, list[Source]]]) -> None:
        """The next layer, and its tensors that now leave, each with where its bytes are."""
        block.forward = partial(self._run, len(self._layers), block.forward)
        self._layers.append(moving)
        self._shrink(len(self._layers) - 1)

    def clear(self) -> None:
        """Call it before the sources change."""
        self._keep_only()

    def _run(self, number: int, forward: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        self._use(number, number + 1)
        way_back = partial(self._use, number, number - 1)
        return call_before_backward(way_back, forward(*args, **kwargs), (args, kwargs))

    def _use(self, number: int, following: int) -> None:
        self._keep_only(number, following)
        for wanted in (number, following):
            if wanted not in self._present and 0 <= wanted < len(self._layers):
                self._fetch(wanted)
        self._wait(number)

    def _fetch(self, number: int) -> None:
        copies = self._present[number] = []
        for tensor, sources in self._layers[number]:
            tensor.untyped_storage().resize_(sum(source.nbytes for source in sources))
            copies += self._copier.fill(bytes_of(tensor), sources)

    def _keep_only(self, *wanted: int) -> None:
        for number in self._present.keys() - wanted:
            self._wait(number)
            self._shrink(number)
            del self._present[number]

    def _wait(self, number: int) -> None:
        while self._present[number]:
            self._present[number].pop().result()

    def _shrink(self, number: int) -> None:
        for tensor, _ in self._layers[number]:
            tensor.untyped_storage().resize_(0)
