"""Fill the device's tensors from host memory or from files, beside the arithmetic."""

import threading
from collections import deque
from concurrent.futures import Future, ThreadPoolExecutor
from functools import cache
from typing import Any

import torch

from snaketune.errors import UserError
from snaketune.weights.tensors.tensor_file import Extent

Source = torch.Tensor | Extent
"""Bytes in host memory or in a file."""
PIECE_BYTES = 2**25
# A disk needs several requests in flight to reach its rate.
_THREADS = 8


@cache
def inward_stream(device: torch.device) -> Any:
    """One for all copies from host memory, so that they arrive in the order that we choose."""
    return torch.get_device_module(device).Stream()


class FileReader:
    """Threads that each pass a piece at a time through a pinned buffer of their own."""

    def __init__(self, device: torch.device) -> None:
        self._device, self._module = device, torch.get_device_module(device)
        self._threads, self._own = ThreadPoolExecutor(_THREADS), threading.local()

    def read(self, target: torch.Tensor, extent: Extent, is_free: Any) -> list[Future[None]]:
        """Once the event `is_free` has happened."""
        parts = enumerate(target.split(PIECE_BYTES))
        return [
            self._threads.submit(self._copy, part, extent, n * PIECE_BYTES, is_free)
            for n, part in parts
        ]

    def _copy(self, target: torch.Tensor, extent: Extent, start: int, is_free: Any) -> None:
        own, is_gpu = self._own, self._device.type == "cuda"
        if not hasattr(own, "stream"):
            self._module.set_device(self._device)
            own.stream = self._module.Stream()
            own.buffer = torch.empty(PIECE_BYTES, dtype=torch.uint8, pin_memory=is_gpu)
        piece = Extent(extent.path, extent.offset + start, len(target))
        buffer = read_into(own.buffer[: len(target)], piece)
        own.stream.wait_event(is_free)
        with self._module.stream(own.stream):
            target.copy_(buffer, non_blocking=True)
        if is_gpu:
            # Without `blocking`, each thread would spin for as long as a layer takes.
            own.stream.record_event(torch.cuda.Event(blocking=True)).synchronize()


class Transfer:
    """Of one layer. It starts when the device has done all that it was given so far."""

    def __init__(
        self, pairs: list[tuple[torch.Tensor, Source]], reader: FileReader, device: torch.device
    ) -> None:
        """Each pair has a run of the device's bytes, and where they come from."""
        self._module, self._device = torch.get_device_module(device), device
        self._is_free, self._arrived = self._module.current_stream(device).record_event(), None
        self._reads: list[Future[None]] = []
        self._unsent: deque[tuple[torch.Tensor, torch.Tensor]] = deque()
        for target, source in pairs:
            if isinstance(source, Extent):
                self._reads += reader.read(target, source, self._is_free)
            else:
                pieces = (x.split(8 * PIECE_BYTES) for x in (target, source))
                self._unsent += zip(*pieces, strict=True)
        self._bytes = sum(len(source) for _, source in self._unsent)

    def send(self, share: float) -> None:
        """Queue that much more of what is in host memory."""
        if not self._unsent:
            return
        stream, left = inward_stream(self._device), share * self._bytes
        stream.wait_event(self._is_free)
        with self._module.stream(stream):
            while self._unsent and left >= 0:
                target, source = self._unsent.popleft()
                target.copy_(source, non_blocking=True)
                left -= len(source)
        self._arrived = stream.record_event()

    def complete(self) -> None:
        """What the device is given from now on finds the bytes in place."""
        self.send(1)
        self.settle()

    def settle(self) -> None:
        """What the device is given from now on finds no copy under way."""
        while self._reads:
            self._reads.pop().result()
        if self._arrived:
            self._module.current_stream(self._device).wait_event(self._arrived)
            self._arrived = None


def read_into(buffer: torch.Tensor, extent: Extent) -> torch.Tensor:
    with extent.path.open("rb") as file:
        file.seek(extent.offset)
        if file.readinto(buffer.numpy().data) != extent.nbytes:
            raise UserError(f"{extent.path} was cut short during training. Download it again.")
    return buffer


def bytes_of(tensor: torch.Tensor) -> torch.Tensor:
    """Its whole storage, through a tensor of which autograd knows nothing."""
    return torch.empty(0, dtype=torch.uint8, device=tensor.device).set_(tensor.untyped_storage())
